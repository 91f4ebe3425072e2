"""Limits far above what real programs need. They are checked before any work, which could then take hours or crash."""

from collections.abc import Mapping
from typing import NamedTuple

from braze.frontend.refusal import Refusal
from braze.ir.types import TensorType
from braze.jax_compat import mlir

MOST_OPERATIONS = 1_000_000
"""The most operations that a program may have, with every call inlined."""
DEEPEST_NESTING = 64
"""The most levels of calls and regions together. Passes recurse on it."""
MOST_AXES = 64
"""The most axes that an array may have, as in NumPy."""
LARGEST_ARRAY_BYTES = 1 << 56
"""An array that is never stored may be far larger than memory, but its positions must fit 64 bits."""

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


class _Extent(NamedTuple):
    operations: int
    depth: int


def check_extent(main: mlir.Operation, functions: Mapping[str, mlir.Operation]) -> None:
    known: dict[str, _Extent] = {}

    def called(name: str, level: int) -> _Extent:
        if name not in known:
            known[name] = _Extent(0, 0)  # the importer refuses a function that calls itself
            known[name] = inside(functions[name], level)
        return known[name]

    def inside(parent: mlir.Operation, level: int) -> _Extent:
        """`level` calls and regions hold its operations."""
        _check(0, level)
        operations = depth = 0
        for block in (block for region in parent.regions for block in region.blocks):
            for operation in block.operations:
                operations += 1
                if attribute := _CALLEES.get(operation.operation.name):
                    inner = called(operation.attributes[attribute].value, level + 1)
                elif len(operation.regions):
                    inner = inside(operation, level + 1)
                else:
                    continue
                operations, depth = operations + inner.operations, max(depth, inner.depth + 1)
        _check(operations, level + depth)
        return _Extent(operations, depth)

    inside(main, 0)


def _check(operations: int, depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise Refusal(f"calls, loops and branches that are nested more than {DEEPEST_NESTING} deep")
    if operations > MOST_OPERATIONS:
        raise Refusal(f"a program of more than {MOST_OPERATIONS:,} operations, with its calls inlined: use a loop")


def checked(type: TensorType) -> TensorType:
    if len(type.shape) > MOST_AXES:
        raise Refusal(f"an array with more than {MOST_AXES} axes")
    if type.nbytes > LARGEST_ARRAY_BYTES:
        raise Refusal(f"an array of {type}, which has more than 2^{LARGEST_ARRAY_BYTES.bit_length() - 1} bytes")
    return type
