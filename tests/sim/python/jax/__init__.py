"""Stands in for JAX on the simulated driver, with the counters and the exit hook that the probe must cope with.

The simulated driver's library must lie at jaxlib/backend.so, beside this package.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import types

library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "..", "jaxlib", "backend.so"))
library.sim_backend_start.restype = ctypes.c_bool
library.sim_backend_allocate.restype = ctypes.c_uint64

bridge = sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(_backends={})
atexit.register(bridge._backends.clear)
stats = {"peak_bytes_in_use": 0, "peak_pool_bytes": 0}


def start():
    # The real package loads more of itself after it has registered its exit hook.
    with contextlib.suppress(ImportError):
        import jax.numpy  # noqa: F401
    if library.sim_backend_start():
        device = types.SimpleNamespace(memory_stats=stats.copy)
        bridge._backends["cuda"] = types.SimpleNamespace(local_devices=lambda: [device])


def allocate(mib):
    if bridge._backends:
        pool = library.sim_backend_allocate(ctypes.c_uint64(mib << 20))
        if not pool:
            raise RuntimeError(
                f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {mib << 20} bytes."
            )
        stats.update(peak_bytes_in_use=stats["peak_bytes_in_use"] + (mib << 20), peak_pool_bytes=pool)
