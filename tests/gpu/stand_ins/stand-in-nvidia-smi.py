#!/usr/bin/env python3
"""Stands in for `nvidia-smi -L` and `nvidia-smi -q -x`. It reads the simulated driver through NVIDIA's own client."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import pynvml as nvml


def tag(name: str, *parts: object) -> str:
    return f"<{name}>{''.join(map(str, parts))}</{name}>"


def memory(device: Any) -> str:
    names = ["total", "reserved", "used"]
    try:
        info = nvml.nvmlDeviceGetMemoryInfo(device, nvml.nvmlMemory_v2)
        texts = [f"{getattr(info, name) >> 20} MiB" for name in names]
    except nvml.NVMLError:
        texts = ["Insufficient Permissions"] * 3
    return tag("fb_memory_usage", *map(tag, names, texts))


def mig_mode(card: Any) -> str:
    try:
        return "Enabled" if nvml.nvmlDeviceGetMigMode(card)[0] else "Disabled"
    except nvml.NVMLError_NotSupported:
        return "N/A"


def slices(card: Any) -> Iterator[tuple[int, Any]]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card) if mig_mode(card) == "Enabled" else 0):
        with contextlib.suppress(nvml.NVMLError_NotFound):
            yield index, nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def processes(card: Any) -> Iterator[str]:
    for device in [device for _, device in slices(card)] or [card]:
        with contextlib.suppress(nvml.NVMLError_NoPermission):
            for each in nvml.nvmlDeviceGetComputeRunningProcesses(device):
                used = tag("used_memory", each.usedGpuMemory >> 20, " MiB")
                yield tag("process_info", tag("pid", each.pid), used)


def describe(card: Any) -> str:
    return tag(
        "gpu",
        tag("product_name", nvml.nvmlDeviceGetName(card)),
        tag("mig_mode", tag("current_mig", mig_mode(card))),
        tag("mig_devices", *(tag("mig_device", tag("index", n), memory(each)) for n, each in slices(card))),
        tag("uuid", nvml.nvmlDeviceGetUUID(card)),
        memory(card),
        tag("processes", *processes(card)),
    )


nvml.nvmlInit()
cards = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
if sys.argv[1:] == ["-L"]:
    for index, card in enumerate(cards):
        print(f"GPU {index}: {nvml.nvmlDeviceGetName(card)} (UUID: {nvml.nvmlDeviceGetUUID(card)})")
        for number, device in slices(card):
            print(f"  MIG slice       Device  {number}: (UUID: {nvml.nvmlDeviceGetUUID(device)})")
else:
    print(
        tag("nvidia_smi_log", tag("driver_version", nvml.nvmlSystemGetDriverVersion()), *map(describe, cards))
    )
