"""What nvidia-smi says of the cards. Only `-L` has the slices' UUIDs, and only `-q -x` their memory."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass
from xml.etree import ElementTree


@dataclass(frozen=True)
class Device:
    """A whole card or a slice. A figure that nvidia-smi does not give is None."""

    card: int
    uuid: str
    name: str
    total_mib: int | None
    reserved_mib: int
    used_mib: int | None

    @property
    def free_mib(self) -> int:
        return (self.total_mib or 0) - self.reserved_mib - (self.used_mib or 0)


@dataclass(frozen=True)
class Card:
    name: str
    mig: bool | None
    devices: list[Device]


@dataclass(frozen=True)
class Reading:
    driver: str
    cards: list[Card]
    mib_by_pid: dict[int, int]

    @property
    def devices(self) -> list[Device]:
        return [device for card in self.cards for device in card.devices]

    def used_mib(self, uuid: str) -> int | None:
        return next((device.used_mib for device in self.devices if device.uuid == uuid), None)


def mib(element: ElementTree.Element, path: str) -> int | None:
    found = re.fullmatch(r"(\d+) MiB", element.findtext(path, "").strip())
    return int(found[1]) if found else None


def parse_device(element: ElementTree.Element, card: int, uuid: str, name: str) -> Device:
    total, reserved, used = (mib(element, f"fb_memory_usage/{key}") for key in ["total", "reserved", "used"])
    return Device(card, uuid, name, total, reserved or 0, used)


def parse_card(index: int, gpu: ElementTree.Element, listing: str) -> Card:
    name, uuid = gpu.findtext("product_name", ""), gpu.findtext("uuid", "")
    mig = {"Enabled": True, "Disabled": False}.get(gpu.findtext("mig_mode/current_mig", ""))
    if not mig:
        return Card(name, mig, [parse_device(gpu, index, uuid, name)])
    own = "".join(part for part in re.split(r"(?m)^GPU \d+:", listing) if f"(UUID: {uuid})" in part)
    elements = {each.findtext("index"): each for each in gpu.iterfind("mig_devices/mig_device")}
    slices = [
        parse_device(elements[number], index, slice_uuid, f"{profile} of {name}")
        for profile, number, slice_uuid in re.findall(r"MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", own)
        if number in elements
    ]
    return Card(name, mig, slices)


def parse(xml: str, listing: str) -> Reading:
    log = ElementTree.fromstring(xml)
    processes = {
        int(each.findtext("pid", "0")): mib(each, "used_memory") for each in log.iter("process_info")
    }
    return Reading(
        log.findtext("driver_version", ""),
        [parse_card(index, gpu, listing) for index, gpu in enumerate(log.iterfind("gpu"))],
        {pid: used for pid, used in processes.items() if used},
    )


class Unreadable(Exception):
    pass


def read(program: str) -> Reading:
    def ask(*flags: str) -> str:
        done = subprocess.run(
            [program, *flags], capture_output=True, errors="replace", timeout=20, check=False
        )
        if done.returncode != 0:
            raise Unreadable(f"{program} failed: {(done.stdout + done.stderr).strip()[:300]}")
        return done.stdout

    try:
        return parse(ask("-q", "-x"), ask("-L"))
    except (OSError, ValueError, subprocess.TimeoutExpired, ElementTree.ParseError) as error:
        raise Unreadable(f"cannot read {program}: {error}") from error
