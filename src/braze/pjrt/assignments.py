"""XLA's `DeviceAssignmentProto`, which says on which devices a program runs."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_BUILD_OPTIONS, _ASSIGNMENT = 3, 9
"""Fields of `CompileOptionsProto`, and of its `ExecutableBuildOptionsProto`."""
_COMPUTATIONS, _IDS = 3, 1
_VARINT, _BYTES = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_ONLY_DEVICE_ZERO = bytes.fromhex("0801 1001 1a03 0a0100")


class Assignment(NamedTuple):
    serialised: bytes
    replicas: int
    ids: tuple[int, ...]
    """Of the device for each rank. The partitions of one replica are neighbours."""


def _varint(data: Iterator[int]) -> int | None:
    """None at the end of the data."""
    number = 0
    for position, byte in enumerate(data):
        number |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return number
    return None


def _fields(message: bytes, wanted: int) -> list[bytes]:
    """The contents of one field that holds messages or packed numbers."""
    data, found = iter(message), []
    while (tag := _varint(data)) is not None:
        number, kind = divmod(tag, 8)
        size = _FIXED_BYTES.get(kind) or _varint(data) or 0
        if kind != _VARINT:
            contents = bytes(byte for _, byte in zip(range(size), data))
            found += [contents] if (number, kind) == (wanted, _BYTES) else []
    return found


def _numbers(packed: bytes) -> list[int]:
    data = iter(packed)
    return list(iter(lambda: _varint(data), None))


@lru_cache(64)
def assignment_in(options: bytes) -> Assignment:
    """From a `CompileOptionsProto`."""
    given = [assignment for build in _fields(options, _BUILD_OPTIONS) for assignment in _fields(build, _ASSIGNMENT)]
    serialised = given[0] if given else _ONLY_DEVICE_ZERO
    partitions = [_numbers(b"".join(_fields(each, _IDS))) for each in _fields(serialised, _COMPUTATIONS)]
    return Assignment(serialised, len(partitions[0]), tuple(id for replica in zip(*partitions) for id in replica))
