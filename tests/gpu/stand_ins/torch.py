"""Stands in for as much of PyTorch as program.py and the probe use."""

import sys
import time
from types import SimpleNamespace as Object
from typing import Any

import sim_pool
from sim_pool import counters

__version__ = "stand-in"
float32 = "float32"


def init() -> None:
    # The real package takes seconds to load and start, and the probe wraps its reset meanwhile.
    time.sleep(1)
    sim_pool.start()


core: Any = Object(_cuda_resetPeakMemoryStats=lambda: counters.update(peak=counters["live"]))
cuda: Any = Object(
    init=init,
    is_initialized=lambda: counters["pool"] > 0,
    device_count=lambda: 1,
    memory_reserved=lambda: counters["pool"],
    memory_stats=lambda index: {
        "allocated_bytes.all.peak": counters["peak"],
        "reserved_bytes.all.peak": counters["pool"],
    },
    # Looked up at each call, as PyTorch does, since the probe wraps it.
    reset_peak_memory_stats=lambda: vars(core)["_cuda_resetPeakMemoryStats"](),
)
sys.modules.update({"torch._C": core, "torch.cuda": cuda})


def ones(shape: tuple[int, ...], dtype: str, device: str) -> sim_pool.Array:
    return sim_pool.Array(shape, "CUDA out of memory. Tried to allocate 1.00 GiB.")
