"""How much the probe adds to the start of each Python that is named."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROBE = Path(__file__).resolve().parent.parent / "src/agent/metering/probe"
STARTS = 300


def start_ms(python: str, path: str) -> float:
    # A container has the folder read-only, so the script is compiled at every start.
    env = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    before = time.perf_counter()
    subprocess.run([python, "-c", "pass"], env=env, check=True)
    return (time.perf_counter() - before) * 1000


for python in sys.argv[1:]:
    pairs = [(start_ms(python, ""), start_ms(python, str(PROBE))) for _ in range(STARTS)]
    version = subprocess.run([python, "-V"], capture_output=True, text=True, check=True).stdout.strip()
    plain = statistics.median(without for without, _ in pairs)
    added = statistics.median(probed - without for without, probed in pairs)
    print(f"{version}: starts in {plain:.1f} ms, and the probe adds {added:.1f} ms")
