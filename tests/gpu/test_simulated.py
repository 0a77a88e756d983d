"""The GPU test from a prepared folder, as a user without root, on the simulated driver with stand-ins."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPO = HERE.parents[1]
# Root's own Python may lie in its home, where no one else can run it.
PYTHON, USER = sys.executable, None
if os.getuid() == 0 and Path("/usr/bin/python3").exists():
    PYTHON, USER = "/usr/bin/python3", 65534


class Simulated(unittest.TestCase):
    kit: Path
    built: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.kit, migfit = Path(tempfile.mkdtemp()), REPO / os.environ["MIGFIT"]
        cls.addClassCleanup(shutil.rmtree, cls.kit)
        cls.kit.chmod(0o755)
        cls.built = migfit.parent
        env = {**os.environ, "JAX": "", "PYTORCH": ""}
        subprocess.run([HERE / "prepare", migfit, cls.kit], env=env, check=True, stdout=subprocess.DEVNULL)
        stand_ins = shutil.copytree(HERE / "stand_ins", cls.kit / "stand_ins")
        shutil.copy(cls.built / "libnvidia_ml.so", stand_ins / "libnvidia-ml.so.1")
        shutil.copy(REPO / ".tools/python/pynvml.py", stand_ins)
        subprocess.run([PYTHON, "-m", "compileall", "-q", stand_ins], check=True)

    def setUp(self) -> None:
        self.state = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.state)
        self.nvidia_smi = self.kit / "stand_ins/stand-in-nvidia-smi.py"
        self.env = {
            "PATH": f"{Path(PYTHON).parent}:/usr/bin:/bin",
            "NVIDIA_SIM_DIR": str(self.state),
            "NVIDIA_SIM_CALLER": "user",
            "LD_LIBRARY_PATH": str(self.kit / "stand_ins"),
            "PYTHONPATH": str(self.kit / "stand_ins"),
        }

    def control(self, arguments: str) -> str:
        command = [str(self.built / "sim-control"), *arguments.split()]
        return subprocess.check_output(command, env={"NVIDIA_SIM_DIR": str(self.state)}, text=True)

    def install(self, cards: str, *slices: str) -> None:
        """The programs may use the first slice, or else the first card."""
        self.control(f"init machine {cards}")
        for each in slices:
            self.control(f"carve {each} --compute 0")
        uuids = re.findall('"(MIG-[^"]+)"' if slices else '"(GPU-[^"]+)"', self.control("show"))
        self.env["NVIDIA_VISIBLE_DEVICES"] = uuids[0]

    def without(self, *frameworks: str) -> None:
        for name in frameworks:
            (self.state / f"{name}.py").write_text("raise ImportError('not installed')")
        self.env["PYTHONPATH"] = f"{self.state}:{self.env['PYTHONPATH']}"

    def check(self, exit_code: int, *lines: str) -> None:
        cards = json.loads(self.control("show"))["cards"]
        done = subprocess.run(
            [PYTHON, self.kit / "run.py", "--nvidia-smi", self.nvidia_smi],
            env=self.env,
            cwd="/",
            user=USER,
            capture_output=True,
            text=True,
            check=False,
        )
        printed = done.stdout + done.stderr
        self.assertEqual(done.returncode, exit_code, printed)
        for line in lines:
            self.assertTrue(line in " ".join(printed.split()), f"{line!r} is not in:\n{printed}")
        self.assertEqual(json.loads(self.control("show"))["cards"], cards)

    def test_a_whole_card_with_prepared_frameworks_whatever_the_users_allocator_settings(self) -> None:
        self.install("h100-80gb,a100-80gb:mig,t4")
        self.without("jax", "torch")
        tag = subprocess.check_output([PYTHON, "-c", "import sys; print(sys.implementation.cache_tag)"])
        packages = self.kit / tag.decode().strip()
        packages.mkdir()
        self.addCleanup(shutil.rmtree, packages)
        for name in ["jax", "pytorch"]:
            (packages / name).symlink_to(self.kit / "stand_ins")
        self.env.update(TF_FORCE_UNIFIED_MEMORY="true", XLA_CLIENT_MEM_FRACTION="3.2")
        self.check(0, "run on gpu0", "43 passed, 0 failed, 0 skipped")

    def test_inside_the_smallest_slice_with_one_framework(self) -> None:
        self.install("a100-40gb:mig", "0 1g.5gb 0", "0 1g.5gb 1")
        self.without("torch")
        skip = "pytorch skipped all it cannot use the GPU here: ImportError: not installed"
        self.check(0, skip, "26 passed, 0 failed, 1 skipped")

    def test_it_fails_where_nvidia_smi_disagrees(self) -> None:
        self.install("t4")
        self.without("jax")
        honest, self.nvidia_smi = self.nvidia_smi, self.state / "stand-in-nvidia-smi"
        # Ten times the memory in use, and another driver.
        change = r"s/ MiB<\/used/0&/g; s/<driver_version>/&9/"
        self.nvidia_smi.write_text(f"#!/bin/sh\n{honest} \"$@\" | sed '{change}'\n")
        self.nvidia_smi.chmod(0o755)
        self.check(1, "FAILED driver", "FAILED peak, by nvidia-smi", "FAILED need", "3 failed")

    def test_it_fails_where_a_framework_works_only_without_migfit(self) -> None:
        self.install("t4")
        self.without("jax", "torch")
        # Only `migfit measure` sets that variable.
        source = "import os\nassert 'TF_FORCE_GPU_ALLOW_GROWTH' not in os.environ\n"
        (self.state / "torch.py").write_text(source + (HERE / "stand_ins/torch.py").read_text())
        self.check(1, "pytorch FAILED exit code 1 0")

    def test_it_fails_where_nothing_can_be_checked(self) -> None:
        self.install("t4")
        self.control("fault nvmlDeviceGetCount_v2 --code 15")
        self.check(1, "stand-in-nvidia-smi.py failed", "0 passed")
        self.nvidia_smi = self.state / "missing"
        self.check(2, "nothing can be checked")

    def test_a_device_that_is_hidden_is_left_alone(self) -> None:
        self.install("t4")
        self.env["CUDA_VISIBLE_DEVICES"] = ""
        self.check(0, "programs skipped all no whole card or slice is visible")
