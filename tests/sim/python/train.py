"""Holds 5.4 GiB of live data, around which a growing pool doubles to 10 GiB. It exits with its argument."""

import sys
import time

import jax

jax.start()
for mib in [16] * 80 + [4250]:
    jax.allocate(mib)
time.sleep(1)
print("done")
sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
