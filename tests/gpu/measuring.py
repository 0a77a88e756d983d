"""Runs program.py under `migfit measure`, and has nvidia-smi look at it meanwhile."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nvidia_smi import Device, Reading
from program import MARKER

# They change what an allocator takes, and TF_FORCE_UNIFIED_MEMORY would let the OOM spill to the host.
ALLOCATOR_VARIABLES = re.compile(r"XLA_(PYTHON_)?CLIENT_|TF_FORCE_|TF_GPU_|PYTORCH_\w*(ALLOC_CONF|CACHING)")
# Long enough for a few of migfit's samples.
SETTLE_SECONDS = 0.3


@dataclass(frozen=True)
class Run:
    exit_code: int
    # The program's, with migfit's report at the end.
    stderr: str
    # What the program said of itself.
    said: dict[str, Any]
    # By nvidia-smi: the memory that it lists for the process, and the rise on its device.
    listed_mib: int | None
    rise_mib: int | None

    def line(self, label: str) -> str:
        """Of migfit's report."""
        return str((re.findall(rf"(?m)^ *{re.escape(label)}: +(.*)$", self.stderr) or [""])[-1])

    def mib(self, label: str) -> int | None:
        found = re.match(r"([\d.]+) ?(Mi|Gi)", self.line(label))
        return round(float(found[1]) * (1024 if found[2] == "Gi" else 1)) if found else None


def environment(own: Mapping[str, str], device: Device) -> dict[str, str]:
    kept = {name: value for name, value in own.items() if not ALLOCATOR_VARIABLES.match(name)}
    return {**kept, "CUDA_VISIBLE_DEVICES": device.uuid}


def hear(lines: Iterable[str]) -> dict[str, Any]:
    said = next((line for line in lines if line.startswith(MARKER)), MARKER + "{}")
    return dict(json.loads(said[len(MARKER) :]))


def measure(
    command: list[str], env: Mapping[str, str], device: Device, look: Callable[[], Reading], seconds: float
) -> Run:
    used_before = look().used_mib(device.uuid)
    listed = rise = None
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            errors="replace",
            start_new_session=True,
        )

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            said = hear(child.stdout or [])
            if "pid" in said:
                time.sleep(SETTLE_SECONDS)
                reading = look()
                listed, used = reading.mib_by_pid.get(said["pid"]), reading.used_mib(device.uuid)
                rise = None if used is None or used_before is None else used - used_before
            child.communicate()
        finally:
            timer.cancel()
            if child.returncode is None:
                stop()
                child.wait()
        stderr.seek(0)
        return Run(child.returncode, stderr.read(), said, listed, rise)
