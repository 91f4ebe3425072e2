"""The devices that JAX sees: those of this process, and those of the other processes of its job."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from braze.errors import DeviceError
from braze.native.records import record
from braze.pjrt.identity import device_name
from braze.pjrt.memory import Storage, read_words
from braze.runtime.device import Device
from braze.runtime.distributed.peers import Place
from braze.runtime.target import Target

if TYPE_CHECKING:
    from braze.runtime.distributed.network import Network

MEMORY_KINDS = b"device", b"pinned_host"
"""They are indexed by whether the memory is the host's."""
MOST_DEVICES = 1024
"""The limit for one process."""

DeviceRecord = record(
    "DeviceRecord",
    """id:int process:int index:int is_local:flag memories:pointer memory_count default_memory:pointer
    name:pointer name_size text:pointer text_size""",
)
"""Serves as both `PJRT_Device` and `PJRT_DeviceDescription`. `index` counts the devices of its process."""
Memory = record("Memory", "device:pointer devices:pointer device_count id:int kind_id:int kind:pointer kind_size")


@dataclass(frozen=True, eq=False)
class LocalDevice:
    index: int
    device: Device
    handle: int
    memories: tuple[int, ...]
    """These are the addresses of its records, with a memory for each of the `MEMORY_KINDS`."""

    def is_host(self, memory: int | None) -> bool:
        return memory == self.memories[True]


class Cluster(NamedTuple):
    """Hosts that are only described. This process is none of them, and its devices come after theirs."""

    target: Target
    description: str
    hosts: int
    devices_per_host: int


def _suits_nccl(places: Sequence[Place]) -> bool:
    """Within one process, copies serve devices that share a GPU, and an installation that lacks NCCL."""
    share_a_gpu = len({(place.process, place.gpu) for place in places}) < len(places)
    if places[-1].process == places[0].process:
        return not share_a_gpu and find_spec("nccl") is not None
    if share_a_gpu:
        raise DeviceError("With several processes, a process can have only one device a GPU. Unset BRAZE_DEVICE_COUNT.")
    return True


class Devices:
    def __init__(self, storage: Storage, devices: Sequence[Device], others: Network | Cluster | None = None) -> None:
        if len(devices) > MOST_DEVICES:
            raise DeviceError(f"A process can have at most {MOST_DEVICES} devices, not {len(devices)}")
        self.network = network = None if isinstance(others, Cluster) else others
        self.process = network.process if network else 0
        self.target, self.description = devices[0].target, devices[0].description
        self.places = network.places if network else [Place(id, 0, each.uuid) for id, each in enumerate(devices)]
        if isinstance(others, Cluster):
            self.target, self.description, self.process, width = others
            self.places = [Place(id, id // width) for id in range(self.process * width + 1)]
        elif self.target.device == "cuda" and len(self.places) > 1:
            self.target = replace(self.target, has_nccl=_suits_nccl(self.places))
        first_ids = {place.process: place.id for place in reversed(self.places)}
        records = [self._describe(storage, place, place.id - first_ids[place.process]) for place in self.places]
        self.handles = list(map(storage.keep, records))
        """The address of each device's record, by its id."""
        self.local = [
            LocalDevice(
                each.index, devices[each.index], ctypes.addressof(each), read_words(each.memories, each.memory_count)
            )
            for each in records
            if each.is_local
        ]
        self._by_handle = {handle: local for local in self.local for handle in (local.handle, *local.memories)}

    def _describe(self, storage: Storage, place: Place, index: int) -> ctypes.Structure:
        device = DeviceRecord(place.id, place.process, index, place.process == self.process)
        handle = ctypes.addressof(device)
        memories = [
            storage.keep(Memory(handle, *storage.array([handle]), id, number + 1, *storage.string(kind)))
            for number, kind in enumerate(MEMORY_KINDS)
            for id in [place.id + number * len(self.places)]
        ]
        device.default_memory = memories[0]
        device.memories, device.memory_count = storage.array(memories)
        device.name, device.name_size = storage.string(device_name(self.target, place.id).encode())
        device.text, device.text_size = storage.string(f"BrazeDevice(id={place.id})".encode())
        return device

    def __getitem__(self, handle: int | None) -> LocalDevice:
        """The local device that has this record, or this memory. Null stands for the first."""
        if not handle:
            return self.local[0]
        if handle not in self._by_handle:
            raise DeviceError("That device belongs to another process")
        return self._by_handle[handle]
