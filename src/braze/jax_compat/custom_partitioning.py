"""Asks the function that a user gave to `custom_partitioning` for the program of one device."""

from collections.abc import Sequence
from typing import Any

from braze.errors import InvalidProgramError
from braze.ir.types import TensorType
from braze.jax_compat import private_names

with private_names():
    from jax._src import custom_partitioning
    from jax._src.lib import xla_client

_xla: Any = xla_client
Sharded = tuple[TensorType, str]
"""The type of a whole array, and its sharding in the text of HLO."""
Tiling = tuple[list[int], list[int]]
"""The number of tiles along each dimension, and the rank that has each tile. Both are empty for a whole array."""


def _described(arrays: Sequence[Sharded]) -> tuple[list[Any], list[Any]]:
    shapes = [_xla.Shape.array_shape(type.dtype, type.shape) for type, _ in arrays]
    return shapes, [_xla.HloSharding.from_string(text) for _, text in arrays]


def _tiling(sharding: Any) -> Tiling:
    if not sharding.is_tiled():
        return [], []
    return list(sharding.tile_assignment_dimensions()), list(sharding.tile_assignment_devices())


def partition(key: str, operands: Sequence[Sharded], results: Sequence[Sharded]) -> tuple[bytes, list[Tiling]]:
    """A module, and the tilings that it wants for the operands and gives for the results."""
    shapes, shardings = _described(results)
    shape = shapes[0] if len(shapes) == 1 else _xla.Shape.tuple_shape(shapes)
    sharding = shardings[0] if len(shapes) == 1 else _xla.HloSharding.tuple_sharding(shape, shardings)
    try:
        answer = custom_partitioning._custom_partitioning_partition(
            *_described(operands), shape, sharding, key.encode()
        )
    except Exception as error:
        raise InvalidProgramError(f"custom_partitioner: {type(error).__name__}: {error}") from error
    module, wanted, given = answer
    return module, [_tiling(each) for each in (*wanted, *([given] if len(shapes) == 1 else given.tuple_elements()))]
