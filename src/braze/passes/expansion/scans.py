"""Expands a Scan into elementwise work on views: linear work, in a logarithmic number of steps."""

from collections.abc import Callable, Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import axes
from braze.passes.precision import wide_combiner, widen

_BLOCK = 8


def expand_scan(op: ops.Scan, operands: Sequence[Value]) -> list[Value]:
    prefixes = _prefixes(wide_combiner(op.combiner), [widen(operand) for operand in operands], op.axis)
    return [build.convert(prefix, operand.dtype) for prefix, operand in zip(prefixes, operands)]


def _along(values: Sequence[Value], axis: int, length: int, index: Callable[[Expr], Expr]) -> list[Value]:
    """Views with `length` elements along `axis`, of which element i is the one at `index(i)`."""
    shape = (*values[0].shape[:axis], length, *values[0].shape[axis + 1 :])
    coordinates = axes(shape)
    coordinates[axis] = index(coordinates[axis])
    return [movement.view(value, shape, coordinates) for value in values]


def _prefixes(combiner: Graph, values: Sequence[Value], axis: int) -> Sequence[Value]:
    """Each element combines its block up to itself, then takes in the scanned totals of the earlier blocks."""
    shape = values[0].shape
    length, position = shape[axis], axes(shape)[axis]
    whole_blocks = (length - 1) // _BLOCK  # those that have a block after them

    def combined_from(least: int, index: Expr, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        wanted = build.apply(Fn.LE, least, build.iota(shape, index))
        return [build.select(wanted, *pair) for pair in zip(build.map_scalars(combiner, [*left, *right]), right)]

    def earlier(distance: int) -> list[Value]:
        return _along(values, axis, length, lambda i: i - minimum(i, const(distance)))

    def block_elements(lane: int) -> list[Value]:
        return _along(values, axis, whole_blocks, lambda block: block * _BLOCK + lane)

    prefixes = values
    for distance in range(1, min(_BLOCK, length)):
        prefixes = combined_from(distance, position % _BLOCK, earlier(distance), prefixes)
    if not whole_blocks:
        return prefixes
    totals = block_elements(0)
    for lane in range(1, _BLOCK):
        totals = build.map_scalars(combiner, [*totals, *block_elements(lane)])
    carried = _along(_prefixes(combiner, totals, axis), axis, length, lambda i: (i // _BLOCK - 1) % whole_blocks)
    return combined_from(_BLOCK, position, carried, prefixes)
