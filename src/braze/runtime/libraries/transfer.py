"""A copy between a device's memory and the host's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Transfer:
    """Copies a whole array on the device to or from part of one on the host. It has one operand and one result.

    In a loop the part may move on: the nth run of the thunks that share a `site` starts at byte
    `start + stride * (n % trips)`.
    """

    to_host: bool
    start: int = 0
    stride: int = 0
    trips: int = 1
    site: int = 0
