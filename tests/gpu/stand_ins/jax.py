"""Stands in for as much of JAX as program.py and the probe use."""

import sys
from types import SimpleNamespace as Object
from typing import Any

import sim_pool

__version__ = "stand-in"
ERROR = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."
NAMES = {"peak_bytes_in_use": "peak", "pool_bytes": "pool"}

numpy = Object(ones=lambda shape, dtype: sim_pool.Array(shape, ERROR))
device = Object(memory_stats=lambda: {name: sim_pool.counters[own] for name, own in NAMES.items()})


def devices(platform: str) -> list[Object]:
    sim_pool.start()
    bridge: Any = Object(_backends={"cuda": Object(local_devices=lambda: [device])})
    sys.modules["jax._src.xla_bridge"] = bridge
    return [device]
