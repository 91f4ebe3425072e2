"""Expands a Scan into elementwise work on views, and widens the scans whose rounding errors would add up.

The expansion does linear work in a logarithmic number of steps. With blocks of two elements in place of eight:

    y = scan add, x     =>      own = select (i % 2 == 1), (add x[i - 1], x), x
                                before = scan add, (add x[::2], x[1::2])
                                y = select (i >= 2), (add before[i // 2 - 1], own), own
"""

from collections.abc import Callable, Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, const, minimum
from braze.ir.functions import COMPARISONS, Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.indexing import axes
from braze.ir.types import F32, F64, DType, TensorType
from braze.passes.patterns import as_view, function_of, rounds_by_context
from braze.passes.precision import wide_combiner, widen

_LONGEST_ROUNDED = 128
_BLOCK = 8
_EXACT = COMPARISONS | {Fn.SELECT, Fn.MAX, Fn.MIN, Fn.NEG, Fn.ABS, Fn.CONVERT}


def rounds_in(combiner: Graph, dtype: DType) -> bool:
    """Whether the combiner does arithmetic that rounds to `dtype`, so that its grouping changes its result."""
    steps = [node.op for node in combiner.nodes if isinstance(node.op, ops.Elementwise)]
    return any(op.dtype == dtype and op.fn not in _EXACT for op in steps)


def gains_from_float64(combiner: Graph) -> bool:
    """Whether the combiner rounds to float32, and would mean the same in float64 since it looks at no bits."""
    return rounds_in(combiner, F32) and all(function_of(node.results[0]) is not Fn.BITCAST for node in combiner.nodes)


def in_float64(combiner: Graph, operands: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """Returns the combiner and the operands with float64 in place of float32."""

    def wider(dtype: DType) -> DType:
        return F64 if dtype == F32 else dtype

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        dtype = wider(node.results[0].dtype)
        if isinstance(op, ops.Constant):
            return [build.constant(op.array, dtype)]
        if isinstance(op, ops.Elementwise) and op.fn is not Fn.CONVERT:
            return [build.apply(op.fn, *operands, dtype=dtype)]
        return [build.convert(operands[0] if isinstance(op, ops.Elementwise) else make(op, *operands)[0], dtype)]

    types = [TensorType((), wider(parameter.dtype)) for parameter in combiner.parameters]
    widened = trace(types, lambda *parameters: inline(combiner, parameters, rule))
    return widened, [build.convert(operand, wider(operand.dtype)) for operand in operands]


def expand_scan(op: ops.Scan, operands: Sequence[Value]) -> list[Value]:
    combiner, values = wide_combiner(op.combiner), [_widened(operand, op) for operand in operands]
    prefixes = _prefixes(*in_float64(combiner, values) if op.wide else (combiner, values), op.axis)
    return [build.convert(prefix, operand.dtype) for prefix, operand in zip(prefixes, operands)]


def _widened(operand: Value, op: ops.Scan) -> Value:
    """A long recurrence compounds the rounding of its factors, so those that are computed are stored unrounded.

    Without the barrier the conversion would have many uses, and its operand would be rounded and stored instead.
    """
    wide, is_computed = widen(operand), rounds_by_context(as_view(operand)[0])
    compounds = len(op.combiner.results) > 1 and operand.shape[op.axis] > _LONGEST_ROUNDED
    return make(ops.Barrier(), wide)[0] if wide is not operand and is_computed and compounds else wide


def views_along(values: Sequence[Value], axis: int, length: int, index: Callable[[Expr], Expr]) -> list[Value]:
    """Returns views with `length` elements along `axis`, of which element i is the one at `index(i)`."""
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
        return views_along(values, axis, length, lambda i: i - minimum(i, const(distance)))

    def block_elements(place: int) -> list[Value]:
        return views_along(values, axis, whole_blocks, lambda block: block * _BLOCK + place)

    prefixes = values
    for distance in range(1, min(_BLOCK, length)):
        prefixes = combined_from(distance, position % _BLOCK, earlier(distance), prefixes)
    if not whole_blocks:
        return prefixes
    totals = block_elements(0)
    for place in range(1, _BLOCK):
        totals = build.map_scalars(combiner, [*totals, *block_elements(place)])
    carried = views_along(_prefixes(combiner, totals, axis), axis, length, lambda i: (i // _BLOCK - 1) % whole_blocks)
    return combined_from(_BLOCK, position, carried, prefixes)
