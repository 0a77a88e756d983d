"""Checks migfit on a real GPU, against nvidia-smi and against programs whose peaks are known.

It needs no root, and changes no mode or setting. It fails if a check does, or if none could be made.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import checks
import measuring
import nvidia_smi
from checks import FAILED, PASSED, SKIPPED, Row
from measuring import Run
from nvidia_smi import Device, Reading

HERE = Path(__file__).resolve().parent
FRAMEWORKS = ["jax", "pytorch"]
# The preallocated pool and a CUDA context.
LEAST_FREE_MIB = checks.PREALLOCATED_MIB + 1024
SECONDS_IN_ALL = 280
SECONDS_FOR_A_RUN = 90


@dataclass
class Part:
    name: str
    rows: list[Row]
    # Shown if a row has failed.
    output: str = ""


@dataclass(frozen=True)
class Bench:
    migfit: str
    nvidia_smi: str
    # One with no packages. Those installed here could mix another CUDA's libraries with the prepared ones.
    bare_python: str
    device: Device
    deadline: float

    def measure(self, framework: str, settings: Iterable[str] = (), arguments: Iterable[str] = ()) -> Run:
        # `measure` turns preallocation off, so settings are made after it.
        return self.run([self.migfit, "measure", "--", "env", *settings], framework, arguments)

    def works_without_migfit(self, framework: str) -> bool:
        return "pid" in self.run(["env", "XLA_PYTHON_CLIENT_PREALLOCATE=false"], framework, []).said

    def run(self, prefix: list[str], framework: str, arguments: Iterable[str]) -> Run:
        env = measuring.environment(os.environ, self.device)
        packages = HERE / sys.implementation.cache_tag / framework
        python = sys.executable
        if packages.is_dir():
            python, env["PYTHONPATH"] = self.bare_python, str(packages)
        return measuring.measure(
            [*prefix, python, str(HERE / "program.py"), framework, "cuda", *arguments],
            env,
            self.device,
            lambda: nvidia_smi.read(self.nvidia_smi),
            min(SECONDS_FOR_A_RUN, self.deadline - time.monotonic()),
        )


def check_cards(migfit: str, reading: Reading) -> Part:
    command = [migfit, "doctor", "--local", "-o", "json"]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Part("doctor", [Row("runs", FAILED, str(error))])
    try:
        findings = json.loads(done.stdout)
    except ValueError:
        findings = []
    notes = "".join(f"{each['level']}: {each['message']}\n" for each in findings)
    return Part("doctor", list(checks.cards(findings, reading)), notes + done.stderr)


def check_framework(bench: Bench, framework: str) -> Iterator[Part]:
    device, total = bench.device, bench.device.total_mib or 0
    grown = bench.measure(framework)
    if "unusable" in grown.said and not bench.works_without_migfit(framework):
        reason = " ".join(grown.said["unusable"].split())[:300]
        yield Part(framework, [checks.skipped("all", f"it cannot use the GPU here: {reason}")])
        return
    name = f"{framework} {grown.said.get('version', '')}".strip()
    rows = [*checks.success(grown, framework, device), *checks.without_preallocation(grown)]
    yield Part(name, rows, grown.stderr)

    if framework == "jax":
        fraction = checks.PREALLOCATED_MIB / total
        run = bench.measure(
            framework,
            ["XLA_PYTHON_CLIENT_PREALLOCATE=true", f"XLA_PYTHON_CLIENT_MEM_FRACTION={fraction:.6f}"],
        )
        rows = [*checks.success(run, framework, device), *checks.with_preallocation(run, grown)]
        yield Part(f"{name}, preallocating", rows, run.stderr)

    # One request for more than there is fails without filling the device.
    run = bench.measure(framework, arguments=[str(total + 1024)])
    yield Part(f"{name}, out of memory", list(checks.out_of_memory(run)), run.stderr)


def choose(devices: list[Device], visible: str | None) -> Device | None:
    """The first that CUDA_VISIBLE_DEVICES names, as a scheduler may have set it, or else the freest."""
    if visible is None:
        return max(devices, key=lambda device: device.free_mib, default=None)
    first = visible.split(",")[0].strip()
    named = (
        device for index, device in enumerate(devices) if first == str(index) or device.uuid.startswith(first)
    )
    return next(named, None) if first else None


def why_unfit(device: Device) -> str | None:
    if device.total_mib is None:
        return "nvidia-smi does not give the device's memory"
    if device.free_mib < LEAST_FREE_MIB:
        return f"the device has {device.free_mib} MiB free, and they take {LEAST_FREE_MIB}"
    return None


def check_all(options: argparse.Namespace) -> Iterator[Part]:
    deadline = time.monotonic() + SECONDS_IN_ALL
    reading = nvidia_smi.read(options.nvidia_smi)
    yield check_cards(options.migfit, reading)
    device = choose(reading.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    reason = why_unfit(device) if device else "no whole card or slice is visible"
    if reason or not device:
        yield Part("programs", [checks.skipped("all", str(reason))])
        return
    print(f"The programs run on gpu{device.card}: {device.name}\n")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        bench = Bench(options.migfit, options.nvidia_smi, f"{folder}/bin/python", device, deadline)
        for framework in FRAMEWORKS:
            yield from check_framework(bench, framework)


def table(part: Part) -> str:
    lines = [f"  {row.result:8} {row.check:25} {row.found:40} {row.expected}".rstrip() for row in part.rows]
    if any(row.result == FAILED for row in part.rows):
        lines += [f"    | {line}" for line in part.output.splitlines()[-60:]]
    return "\n".join([part.name, *lines, ""])


def program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise argparse.ArgumentTypeError(f"cannot find or run {name}, so nothing can be checked")
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    migfit = str(HERE / "migfit") if (HERE / "migfit").exists() else "migfit"
    parser.add_argument("--migfit", type=program, default=migfit, help="default: %(default)s")
    parser.add_argument("--nvidia-smi", type=program, default="nvidia-smi", help="default: %(default)s")
    options = parser.parse_args()
    started = time.monotonic()
    print(f"Comparing {options.migfit} with {options.nvidia_smi}\n")
    print(f"  {'RESULT':8} {'CHECK':25} {'FOUND':40} EXPECTED")
    counts: Counter[str] = Counter()
    try:
        for part in check_all(options):
            print(table(part), flush=True)
            counts.update(row.result for row in part.rows)
    except (nvidia_smi.Unreadable, OSError) as error:
        print(table(Part("stopped", [Row("the rest", FAILED, str(error))])))
        counts[FAILED] += 1
    seconds = time.monotonic() - started
    print(f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[SKIPPED]} skipped, in {seconds:.0f} s")
    return 0 if counts[PASSED] and not counts[FAILED] else 1


if __name__ == "__main__":
    sys.exit(main())
