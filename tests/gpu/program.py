"""A JAX or PyTorch program whose peak is known: program.py FRAMEWORK DEVICE [MIB_TOO_MANY]

At its end it prints a line of JSON and waits for its input to close, so that nvidia-smi can look at it. Then it asks
for MIB_TOO_MANY, if that is given.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

WEIGHTS_MIB = [64] * 4
# Just above a power of two, so that a pool which doubles is far larger than the data.
ACTIVATIONS_MIB = 600
OUTPUT_MIB = 128
# Below 1 GiB, where `migfit measure` prints whole MiB.
PEAK_MIB = sum(WEIGHTS_MIB) + ACTIVATIONS_MIB
MARKER = "program.py: "


class Framework(NamedTuple):
    version: str
    allocate: Callable[[int], Any]
    end_step: Callable[[], None]
    pool_bytes: Callable[[], int]


def shape(mib: int) -> tuple[int, int, int]:
    return (mib, 256, 1024)


def start_jax(platform: str) -> Framework:
    os.environ.pop("JAX_PLATFORMS", None)
    import jax

    # Unless it is asked for the platform, JAX falls back to the CPU.
    device = jax.devices(platform)[0]
    return Framework(
        jax.__version__,
        lambda mib: jax.numpy.ones(shape(mib), dtype="float32").block_until_ready(),
        lambda: None,
        lambda: (device.memory_stats() or {}).get("pool_bytes", 0),
    )


def start_pytorch(device: str) -> Framework:
    import torch

    on_gpu = device == "cuda"
    if on_gpu:
        torch.cuda.init()
    return Framework(
        torch.__version__,
        lambda mib: torch.ones(shape(mib), dtype=torch.float32, device=device),
        # Many training loops do this, and it wipes the counter that the probe reads.
        torch.cuda.reset_peak_memory_stats if on_gpu else lambda: None,
        torch.cuda.memory_reserved if on_gpu else lambda: 0,
    )


def say(**facts: object) -> None:
    print(MARKER + json.dumps(facts), flush=True)


def main(name: str, device: str, too_many_mib: str = "") -> None:
    try:
        framework = {"jax": start_jax, "pytorch": start_pytorch}[name](device)
    except Exception as error:
        say(unusable=f"{type(error).__name__}: {error}")
        raise
    held = [framework.allocate(mib) for mib in WEIGHTS_MIB]
    # Freed at once, so only a counter can show the peak.
    framework.allocate(ACTIVATIONS_MIB)
    framework.end_step()
    held.append(framework.allocate(OUTPUT_MIB))
    say(pid=os.getpid(), version=framework.version, pool_mib=framework.pool_bytes() >> 20)
    sys.stdin.read()
    if too_many_mib:
        framework.allocate(int(too_many_mib))


if __name__ == "__main__":
    main(*sys.argv[1:])
