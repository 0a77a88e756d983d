"""program.py with real CPU builds of JAX and PyTorch, where the kernel counts the peak."""

import os
import subprocess
import unittest
from pathlib import Path

from program import OUTPUT_MIB, PEAK_MIB, WEIGHTS_MIB

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parents[1] / ".tools/frameworks/current/bin/python"

# The first allocation loads the compiler, which is no part of the program's data.
COUNT = """
import re, sys, program
def mib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
getattr(program, "start_" + sys.argv[1])("cpu").allocate(1)
before = mib("VmRSS")
program.say = lambda **facts: print(mib("VmHWM") - before, mib("VmRSS") - before, flush=True)
program.main(sys.argv[1], "cpu", str(1 << 30))
"""


class Program(unittest.TestCase):
    def test_it_takes_its_stated_peak_frees_it_and_then_fails_on_too_much(self) -> None:
        for framework, error in [("jax", "Out of memory"), ("pytorch", "can't allocate memory")]:
            done = subprocess.run(
                [str(PYTHON), "-c", COUNT, framework],
                env={"PATH": os.environ["PATH"], "PYTHONPATH": str(HERE)},
                input="",
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual((done.returncode, error in done.stderr), (1, True), done.stderr)
            peak, at_the_end = map(int, done.stdout.split())
            self.assertAlmostEqual(peak, PEAK_MIB, delta=40)
            self.assertAlmostEqual(at_the_end, sum(WEIGHTS_MIB) + OUTPUT_MIB, delta=40)
