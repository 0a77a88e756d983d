"""The probe, inside real Pythons with real CPU builds of JAX and PyTorch.

A CPU build has no memory counters. Where a test needs them, it supplies them below the framework's own API.
"""

import socket

from support import CURRENT, JAXES, OLDEST, WithProbe, run

JAX_COUNTS = """
import os, types, jax
from jax._src import xla_bridge
os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.5"
print(jax.numpy.arange(4).sum())
device = types.SimpleNamespace(memory_stats=lambda: {"peak_bytes_in_use": 5, "peak_pool_bytes": 8})
xla_bridge._backends["cuda"] = types.SimpleNamespace(local_devices=lambda: [device])
raise SystemExit(3)
"""

TORCH_COUNTS = """
import multiprocessing, os, signal, time, torch
def count(live):
    stats = {"allocated_bytes": {"all": {"peak": live}}, "reserved_bytes": {"all": {"peak": 8}}}
    torch._C._cuda_memoryStats = lambda index: stats
    torch.cuda.device_count = lambda: 1
    torch.cuda._initialized, torch.cuda._is_in_bad_fork = True, lambda: False
def until_reported():
    while not os.path.exists(os.environ["REPORTED"]):
        time.sleep(0.05)
"""

FORKS = """
import os, sys
sys.stdout.flush()
if os.fork() == 0:
    print("child")
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]) if sys.version_info >= (3, 9) else os.wait()[1] >> 8)
"""


class Harmless(WithProbe):
    def test_jax_gives_the_same_output_and_exit_code_with_no_agent(self):
        code = "import jax; print(jax.jit(lambda x: x @ x)(jax.numpy.eye(2))); raise ValueError('own')"
        for path in JAXES.values():
            status, out, err = self.unchanged(CURRENT, code, path)
            self.assertEqual((status, out), (1, "[[1. 0.]\n [0. 1.]]\n"), err)
            self.assertEqual(self.unchanged(CURRENT, JAX_COUNTS, path), (3, "6\n", ""))

    def test_pytorch_forks_and_loads_data_as_before_and_on_the_cpu_nothing_is_reported(self):
        reports = self.listen()
        code = "import torch\n" + FORKS + "print(sum(torch.utils.data.DataLoader(range(5), num_workers=1)))"
        self.assertEqual(self.unchanged(CURRENT, code), (0, "child\n7\ntensor([10])\n", ""))
        self.assertEqual(reports, [])

    def test_a_signal_that_the_program_blocks_stays_blocked(self):
        packages = self.folder()
        (packages / "torch.py").touch()
        code = """import os, signal, time, torch
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.2); print("saved")"""
        self.assertEqual(self.unchanged(OLDEST, code, packages), (0, "saved\n", ""))

    def test_an_agent_that_never_answers_holds_nothing_up(self):
        with socket.socket(socket.AF_UNIX) as silent:
            silent.bind(str(self.probe / "agent.sock"))
            silent.listen()
            self.assertEqual(run(CURRENT, JAX_COUNTS, self.probe), (3, "6\n", ""))

    def test_at_start_it_loads_no_library_starts_no_thread_and_leaves_the_path(self):
        code = """import os, sys
print(sys.path, len(os.listdir("/proc/self/task")), sorted(set(sys.modules) - {"__future__", "atexit", "sitecustomize"}))"""
        for python in [OLDEST, CURRENT]:
            self.assertEqual(self.unchanged(python, code)[0], 0)

    def test_another_sitecustomize_runs_and_fails_as_it_would_have(self):
        other = self.folder()
        for python in [OLDEST, CURRENT]:
            (other / "sitecustomize.py").write_text("print('other'); NAME = 'its own'")
            code = "import sitecustomize; print(sitecustomize.NAME)"
            self.assertEqual(self.unchanged(python, code, other), (0, "other\nits own\n", ""))
            (other / "sitecustomize.py").write_text("import no_such_module")
            self.assertIn("no_such_module", self.unchanged(python, "pass", other)[2])


class Reports(WithProbe):
    def last(self, reports):
        return [
            (each["framework"], each["live"], each["pool"], each["exact"]) for each in reports if each["last"]
        ]

    def test_jax_is_read_before_it_clears_its_backends(self):
        reports = self.listen()
        for path in JAXES.values():
            self.assertEqual(run(CURRENT, JAX_COUNTS, self.probe, path), (3, "6\n", ""))
        self.assertEqual(self.last(reports), [("jax", 5, 8, True)] * 2)
        self.assertEqual(reports[-1]["env"], {"XLA_CLIENT_MEM_FRACTION": "0.5"})

    def test_a_forked_child_reports_its_own_use_and_never_its_parents(self):
        reports = self.listen()
        code = """
fork = multiprocessing.get_context("fork")
for work in [lambda: count(2), lambda: None]:
    child = fork.Process(target=work)
    child.start()
    child.join()
    count(5)
"""
        self.assertEqual(run(CURRENT, TORCH_COUNTS + code, self.probe), (0, "", ""))
        self.assertEqual(self.last(reports), [("pytorch", 2, 8, True), ("pytorch", 5, 8, True)])

    def test_a_program_that_is_killed_has_reported_and_one_that_resets_its_peak_is_not_exact(self):
        marker = self.probe / "reported"
        reports = self.listen(marker.touch)
        for ending, status in [("os.kill(os.getpid(), signal.SIGKILL)", -9), ("count(3)", 0)]:
            marker.unlink(missing_ok=True)
            code = f"{TORCH_COUNTS}count(5); until_reported(); {ending}"
            self.assertEqual(run(CURRENT, code, self.probe, env={"REPORTED": str(marker)}), (status, "", ""))
        self.assertEqual([each["live"] for each in reports], [5, 5, 5])
        self.assertEqual(self.last(reports), [("pytorch", 5, 8, False)])

    def test_a_pytorch_peak_is_read_before_either_reset_and_a_fall_without_one_is_not_exact(self):
        marker = self.probe / "reported"
        reports = self.listen(marker.touch)
        for reset in ["torch.cuda.reset_peak_memory_stats(0)", "torch._C._accelerator_resetPeakStats(0)", ""]:
            marker.unlink(missing_ok=True)
            code = f"""{TORCH_COUNTS}
torch._C._cuda_resetPeakMemoryStats = torch._C._accelerator_resetPeakStats = lambda index: count(1)
count(4); until_reported(); count(7)
{reset}
count(3)
"""
            self.assertEqual(run(CURRENT, code, self.probe, env={"REPORTED": str(marker)}), (0, "", ""))
        self.assertEqual(self.last(reports), [("pytorch", 7, 8, True)] * 2 + [("pytorch", 4, 8, False)])

    def test_paddle_and_tensorflow_are_read_on_python_3_8(self):
        """Both are stand-ins, with the names that the real packages have."""
        reports, packages = self.listen(), self.folder()
        (packages / "paddle.py").write_text("""
import sys, types
peaks = {("Allocated", 0): 5, ("Reserved", 0): 8}
sys.modules["paddle.base.core"] = types.SimpleNamespace(device_memory_stat_peak_value=lambda *key: peaks.get(key, 0))
""")
        (packages / "tensorflow.py").write_text("""
import sys
from types import SimpleNamespace as Object
context = Object(_initialized=True, list_logical_devices=lambda kind: [Object(name="GPU:0")])
context.get_memory_info = lambda name: {"current": 1, "peak": 6}
sys.modules["tensorflow.python.eager.context"] = Object(_context=context)
""")
        for name in ["paddle", "tensorflow"]:
            self.assertEqual(
                self.unchanged(OLDEST, f"import {name}" + FORKS, packages), (0, "child\n7\n", "")
            )
        self.assertEqual(self.last(reports), [("paddle", 5, 8, True), ("tensorflow", 6, None, True)])
