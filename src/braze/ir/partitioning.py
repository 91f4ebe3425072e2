"""What sets one device's part of a sharded program apart from a whole program."""

from typing import NamedTuple


class Partitioning(NamedTuple):
    """Every device runs the same part. Its last parameter is the device's rank, an int32."""

    devices: int
    outline: str
    """A module with an empty body, whose attributes tell JAX how the parameters and the results are sharded."""
