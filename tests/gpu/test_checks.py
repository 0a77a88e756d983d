"""Each check passes on a right answer, and fails on a wrong one."""

from __future__ import annotations

import copy
import re
import unittest
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import checks
import measuring
import nvidia_smi
from measuring import Run
from run import choose, why_unfit

XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log><driver_version>580.1</driver_version>
<gpu><product_name>T4</product_name><mig_mode><current_mig>N/A</current_mig></mig_mode><uuid>GPU-a</uuid>
  <fb_memory_usage><total>15360 MiB</total><reserved>400 MiB</reserved><used>12000 MiB</used></fb_memory_usage>
  <processes><process_info><pid>7</pid><used_memory>N/A</used_memory></process_info></processes></gpu>
<gpu><product_name>A100</product_name><mig_mode><current_mig>Enabled</current_mig></mig_mode><uuid>GPU-b</uuid>
  <mig_devices><mig_device><index>0</index>
    <fb_memory_usage><total>9728 MiB</total><used>12 MiB</used></fb_memory_usage></mig_device></mig_devices>
  <fb_memory_usage><total>Insufficient Permissions</total></fb_memory_usage></gpu>
</nvidia_smi_log>"""
LISTING = "GPU 0: T4 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n  MIG 1g.10gb     Device  0: (UUID: MIG-c)\n"
READING = nvidia_smi.parse(XML, LISTING)
WHOLE, SLICE = READING.devices

CARDS = [
    {"index": 0, "name": "T4", "mig": None, "devices": [{"uuid": "GPU-a", "memoryMib": 14960}]},
    {"index": 1, "name": "A100", "mig": True, "devices": [{"uuid": "MIG-c", "memoryMib": 9728}]},
]
REPORT = """
Peak:          1.9 GiB on gpu1/1g.10gb@0
Framework:     jax
Live peak:     856 MiB
Pool:          1.5 GiB, and 400 MiB outside it
Need:          1.6 GiB, with a margin
  migfit.io/memory: 1650Mi
"""
GROWN = Run(0, REPORT, {"pool_mib": 1536}, 1936, 1950)
OOM = Run(
    1, "torch.OutOfMemoryError: CUDA out of memory.\nLive peak: 856 MiB\nNeed: unknown: ", {}, None, None
)


def failed(rows: Iterable[checks.Row]) -> list[str]:
    return [row.check for row in rows if row.result == checks.FAILED]


def printing(run: Run, right: str, wrong: str) -> Run:
    return replace(run, stderr=run.stderr.replace(right, wrong))


class Checks(unittest.TestCase):
    def test_cards(self) -> None:
        cases: list[tuple[str, dict[str, Any], list[str]]] = [
            ("version 580.1, with 2 cards", {}, []),
            ("version 580.2, with 1 card", {}, ["driver", "cards"]),
            ("cannot load the library", {}, ["driver", "cards"]),
            ("version 580.1, with 2 cards", {"mig": False}, ["gpu0"]),
            ("version 580.1, with 2 cards", {"name": "L4"}, ["gpu0"]),
            ("version 580.1, with 2 cards", {"index": 2}, ["gpu0", "gpu0 UUIDs", "GPU-a memory"]),
            (
                "version 580.1, with 2 cards",
                {"devices": [{"uuid": "GPU-a", "memoryMib": 15360}]},
                ["GPU-a memory"],
            ),
        ]
        for driver, change, expected in cases:
            cards = copy.deepcopy(CARDS)
            cards[0].update(change)
            findings: list[dict[str, Any]] = [
                {"check": "driver", "message": driver},
                *({"check": "mig", "card": each} for each in cards),
            ]
            self.assertEqual(failed(checks.cards(findings, READING)), expected, change)

    def test_a_success(self) -> None:
        for run, expected in [
            (GROWN, []),
            (replace(GROWN, listed_mib=None), []),
            (replace(GROWN, exit_code=-9), ["exit code"]),
            (printing(GROWN, "jax", "pytorch"), ["framework"]),
            (printing(GROWN, "gpu1/", "gpu10/"), ["device"]),
            (printing(GROWN, "@0", "@0, gpu0"), ["device"]),
            (printing(GROWN, "1.9 GiB", "1.5 GiB"), ["peak, by nvidia-smi"]),
            (printing(GROWN, "1.9 GiB", "2.3 GiB"), ["peak, by nvidia-smi"]),
            # What the program holds at its end, and all that it ever took.
            (printing(GROWN, "856", "384"), ["live peak"]),
            (printing(GROWN, "856", "984"), ["live peak"]),
            (printing(GROWN, "Live peak", "Note"), ["live peak"]),
            (printing(GROWN, "1.5 GiB", "1.6 GiB"), ["pool"]),
            (printing(GROWN, "1650Mi", "1Gi"), ["need"]),
            (printing(GROWN, "1650Mi", "4Gi"), ["need"]),
        ]:
            self.assertEqual(failed(checks.success(run, "jax", SLICE)), expected, run)

    def test_preallocation(self) -> None:
        whole = replace(GROWN, said={"pool_mib": 3050})
        self.assertEqual(failed(checks.without_preallocation(GROWN)), [])
        self.assertEqual(failed(checks.without_preallocation(whole)), ["the pool only grew"])
        for run, expected in [
            (whole, []),
            (GROWN, ["the pool was taken whole"]),
            (printing(whole, "1650Mi", "2000Mi"), ["need, as without it"]),
        ]:
            self.assertEqual(failed(checks.with_preallocation(run, GROWN)), expected)

    def test_out_of_memory(self) -> None:
        for run, expected in [
            (OOM, []),
            (replace(OOM, exit_code=0), ["exit code"]),
            (printing(OOM, "\nLive", "\nValueError: another\nLive"), ["error text"]),
            (printing(OOM, "856", "0"), ["live peak"]),
            (printing(OOM, "unknown", "1.6 GiB"), ["need"]),
        ]:
            self.assertEqual(failed(checks.out_of_memory(run)), expected, run)

    def test_each_error_text_is_among_those_that_migfit_is_tested_to_find(self) -> None:
        texts = (Path(__file__).parents[1] / "data/oom-texts.txt").read_text()
        found = "".join(part for part in re.split("(?m)^== ", texts) if part.startswith("oom"))
        self.assertEqual([text for text in checks.OOM_TEXTS if not re.search(text, found, re.IGNORECASE)], [])

    def test_the_programs_keep_to_a_visible_device_with_room_and_use_no_unified_memory(self) -> None:
        for visible, expected in [(None, SLICE), ("0,1", WHOLE), ("MIG-c", SLICE), ("", None), ("-1", None)]:
            self.assertEqual(choose(READING.devices, visible), expected, visible)
        self.assertEqual([bool(why_unfit(device)) for device in READING.devices], [True, False])
        own = {"TF_FORCE_UNIFIED_MEMORY": "1", "PYTORCH_CUDA_ALLOC_CONF": "a", "XLA_FLAGS": "b"}
        self.assertEqual(
            measuring.environment(own, SLICE), {"XLA_FLAGS": "b", "CUDA_VISIBLE_DEVICES": "MIG-c"}
        )
