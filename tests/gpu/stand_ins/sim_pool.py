"""Arrays on the simulated driver, for the stand-ins of JAX and PyTorch. Both get its pool, which is JAX's."""

from __future__ import annotations

import ctypes
import math

library = ctypes.CDLL("libnvidia-ml.so.1")
library.sim_backend_start.restype = ctypes.c_bool
library.sim_backend_allocate.restype = ctypes.c_uint64

counters = {"live": 0, "peak": 0, "pool": 0}


def start() -> None:
    if not library.sim_backend_start():
        raise RuntimeError("no simulated device is visible")


class Array:
    def __init__(self, shape: tuple[int, ...], error_text: str) -> None:
        self.size = 0
        size = 4 * math.prod(shape)
        pool = library.sim_backend_allocate(ctypes.c_uint64(size))
        if not pool:
            raise RuntimeError(error_text)
        self.size, live = size, counters["live"] + size
        counters.update(live=live, peak=max(counters["peak"], live), pool=pool)

    def __del__(self) -> None:
        counters["live"] -= self.size

    def block_until_ready(self) -> Array:
        return self
