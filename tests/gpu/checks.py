"""Compares what migfit said with nvidia-smi and with what the program is known to take. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from measuring import Run
from nvidia_smi import Device, Reading
from program import PEAK_MIB

PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"
PREALLOCATED_MIB = 3072
# For scalars and a kernel's scratch space.
LIVE_SLACK_MIB = 16
# Above 1 GiB the report is rounded to a tenth of one.
ROUNDING_MIB = 54
# The rounding, and what the driver takes or gives back between two readings.
DRIVER_SLACK_MIB = 128
# Patterns, in any case. Each is in tests/data/oom-texts.txt, so the agent would find it in a log.
OOM_TEXTS = [
    "Out of memory while trying to allocate",
    "RESOURCE.EXHAUSTED: Failed to allocate request for",
    "CUDA out of memory",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
]


class Row(NamedTuple):
    check: str
    result: str
    found: str = ""
    expected: str = ""


def judged(check: str, holds: bool, found: object, expected: object) -> Row:
    return Row(check, PASSED if holds else FAILED, str(found or "nothing"), str(expected))


def same(check: str, found: str, expected: str) -> Row:
    return judged(check, found == expected, found, expected)


def within(check: str, found: int | None, low: int, high: int) -> Row:
    holds = found is not None and low <= found <= high
    return judged(check, holds, found is not None and f"{found} MiB", f"{low} to {high} MiB")


def skipped(check: str, reason: str) -> Row:
    return Row(check, SKIPPED, reason)


def cards(findings: list[dict[str, Any]], reading: Reading) -> Iterator[Row]:
    """The findings are those of `migfit doctor --local -o json`."""
    driver = next((each["message"] for each in findings if each["check"] == "driver"), "")
    found = re.match(r"version (\S+), with (\d+) card", driver)
    yield same("driver", found[1] if found else driver, reading.driver)
    yield same("cards", found[2] if found else "", str(len(reading.cards)))
    by_index = {each["card"]["index"]: each["card"] for each in findings if "card" in each}
    modes = {True: "MIG on", False: "MIG off", None: "no MIG"}
    for index, card in enumerate(reading.cards):
        own = by_index.get(index, {})
        described = f"{own['name']}, {modes[own.get('mig')]}" if own else ""
        yield same(f"gpu{index}", described, f"{card.name}, {modes[card.mig]}")
        memory = {each.get("uuid"): each.get("memoryMib") for each in own.get("devices", [])}
        # A slice with no compute instance has no UUID, and nvidia-smi does not list it.
        uuids, listed = set(filter(None, memory)), {device.uuid for device in card.devices}
        yield judged(f"gpu{index} UUIDs", uuids == listed, shortened(uuids), shortened(listed) or "nothing")
        for device in card.devices:
            yield capacity(f"{shortened({device.uuid})} memory", memory.get(device.uuid), device)


def shortened(uuids: set[str]) -> str:
    return " ".join(sorted(uuid[:8] for uuid in uuids))


def capacity(check: str, found: int | None, device: Device) -> Row:
    if device.total_mib is None:
        return skipped(check, "nvidia-smi does not give it")
    # Each figure is rounded on its own.
    usable = device.total_mib - device.reserved_mib
    return within(check, found, usable - 2, usable + 2)


def live_peak(run: Run) -> Row:
    return within("live peak", run.mib("Live peak"), PEAK_MIB, PEAK_MIB + LIVE_SLACK_MIB)


def peak(run: Run) -> Row:
    """migfit takes the driver's figure for the process, or the rise on its device, or the larger of them."""
    figures = [each for each in [run.listed_mib, run.rise_mib] if each is not None]
    if not figures:
        return skipped("peak", "nvidia-smi gives the memory of neither the process nor its device")
    low, high = figures[0] - DRIVER_SLACK_MIB, max(figures) + DRIVER_SLACK_MIB
    return within("peak, by nvidia-smi", run.mib("Peak"), low, high)


def success(run: Run, framework: str, device: Device) -> Iterator[Row]:
    yield same("exit code", str(run.exit_code), "0")
    yield same("framework", run.line("Framework"), framework)
    label = run.line("Peak").partition(" on ")[2]
    card = f"gpu{device.card}"
    yield judged("device", re.fullmatch(rf"{card}(/[^,]+)?", label) is not None, label, card)
    yield peak(run)
    yield live_peak(run)
    pool = run.said.get("pool_mib", 0)
    yield within("pool", run.mib("Pool"), pool - ROUNDING_MIB, pool + ROUNDING_MIB)
    # The data and what lies outside the pool must fit. The upper bound is below a preallocated pool.
    used = PEAK_MIB + max((run.listed_mib or run.rise_mib or 0) - pool, 0)
    yield within("need", run.mib("migfit.io/memory"), used, 2 * used + 1024)


def without_preallocation(run: Run) -> Iterator[Row]:
    yield within("the pool only grew", run.said.get("pool_mib"), PEAK_MIB, PREALLOCATED_MIB * 3 // 4)


def with_preallocation(run: Run, grown: Run) -> Iterator[Row]:
    # JAX takes its fraction of CUDA's total, which is a little less than nvidia-smi's.
    yield within(
        "the pool was taken whole", run.said.get("pool_mib"), PREALLOCATED_MIB * 9 // 10, PREALLOCATED_MIB + 2
    )
    need = grown.mib("migfit.io/memory") or 0
    slack = 2 * DRIVER_SLACK_MIB
    yield within("need, as without it", run.mib("migfit.io/memory"), need - slack, need + slack)


def out_of_memory(run: Run) -> Iterator[Row]:
    yield same("exit code", str(run.exit_code), "1")
    # The last, since a failed attempt that is retried is logged too.
    error = (re.findall(r"(?m)^[\w.]*Error: .*$", run.stderr) or [""])[-1]
    known = next((text for text in OOM_TEXTS if re.search(text, error, re.IGNORECASE)), "")
    yield judged("error text", bool(known), known or error[:80], "one that migfit knows")
    yield live_peak(run)
    need = run.line("Need")
    is_withheld = need.startswith("unknown") and not run.line("migfit.io/memory")
    yield judged("need", is_withheld, need.split(":")[0], "unknown")
