"""XLA's `DeviceAssignmentProto`, which says on which devices a program runs."""

from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

from braze.ir.protobuf import fields, varint

_BUILD_OPTIONS, _ASSIGNMENT = 3, 9
"""Fields of `CompileOptionsProto`, and of its `ExecutableBuildOptionsProto`."""
_COMPUTATIONS, _IDS = 3, 1
_ONLY_DEVICE_ZERO = bytes.fromhex("0801 1001 1a03 0a0100")


class Assignment(NamedTuple):
    serialised: bytes
    replicas: int
    ids: tuple[int, ...]
    """The id of each rank's device. The partitions of one replica are neighbours."""


def _numbers(packed: bytes) -> Iterator[int]:
    stream = BytesIO(packed)
    while stream.tell() < len(packed):
        yield varint(stream)


@lru_cache(64)
def assignment_in(options: bytes) -> Assignment:
    """Reads a `CompileOptionsProto`."""
    given = [assignment for build in fields(options)[_BUILD_OPTIONS] for assignment in fields(build)[_ASSIGNMENT]]
    serialised = given[0] if given else _ONLY_DEVICE_ZERO
    partitions = [list(_numbers(b"".join(fields(each)[_IDS]))) for each in fields(serialised)[_COMPUTATIONS]]
    return Assignment(serialised, len(partitions[0]), tuple(id for replica in zip(*partitions) for id in replica))
