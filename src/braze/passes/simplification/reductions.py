"""Rules for the operations that combine elements: reductions, scans, sorts and products."""

import math
from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.types import F32, F64, fits, is_integer
from braze.passes.expansion.windows import placements
from braze.passes.patterns import (
    Replacement,
    RuleTable,
    function_of,
    keep_axes,
    number,
    parameters_read,
    varying_axes,
)
from braze.passes.ranges import Ranges

_THIN = 64
"""A product with fewer rows or columns uses each element of its other matrix too seldom to be fast."""


def _parts(node: Node) -> tuple[ops.Reduce, Sequence[Value], Sequence[Value]]:
    assert isinstance(node.op, ops.Reduce)
    return node.op, node.operands[: len(node.results)], node.operands[len(node.results) :]


def _plain_function(node: Node) -> Fn | None:
    """The function of a reduction that applies just one, starting from its true identity."""
    op, _, identities = _parts(node)
    fn, given = build.combiner_function(op.combiner), build.uniform_value(identities[0])
    return fn if fn and given is not None and given == build.identity(fn, given.dtype) else None


def combine_in_turn(node: Node, elements: Sequence[Sequence[Value]]) -> Sequence[Value]:
    """The results of a Reduce, from the elements of its inputs at each reduced position."""
    op, _, identities = _parts(node)
    if not (elements and _plain_function(node)):
        elements = [[build.full(node.results[0].shape, identity) for identity in identities], *elements]
    totals = elements[0]
    for element in elements[1:]:
        totals = build.map_scalars(op.combiner, [*totals, *element])
    return totals


def _on_fewer_axes(node: Node, dropped: Sequence[int]) -> Sequence[Value]:
    op, inputs, identities = _parts(node)
    kept = [axis for axis in range(len(inputs[0].shape)) if axis not in dropped]
    axes = tuple(kept.index(axis) for axis in op.axes if axis in kept)
    return make(replace(op, axes=axes), *[keep_axes(value, kept) for value in inputs], *identities)


def trivial_axes(node: Node, ranges: Ranges) -> Replacement:
    op, inputs, _ = _parts(node)
    extents = [inputs[0].shape[axis] for axis in op.axes]
    if 0 in extents:
        return combine_in_turn(node, [])
    if math.prod(extents) == 1:
        return combine_in_turn(node, [[movement.reshape(value, node.results[0].shape) for value in inputs]])
    return None


def broadcast_input(node: Node, ranges: Ranges) -> Replacement:
    """Reduce each distinct element once."""
    op, inputs, _ = _parts(node)
    shape, dtype = inputs[0].shape, inputs[0].dtype
    varying = set().union(*map(varying_axes, inputs))
    repeated = [axis for axis, extent in enumerate(shape) if extent > 1 and axis not in varying]
    if not repeated:
        return None
    if outer := [axis for axis in repeated if axis not in op.axes]:
        result_axes = [axis for axis in range(len(shape)) if axis not in op.axes]
        kept = [index for index, axis in enumerate(result_axes) if axis not in outer]
        return [movement.broadcast(value, node.results[0].shape, kept) for value in _on_fewer_axes(node, outer)]
    fn, count = _plain_function(node), math.prod(shape[axis] for axis in repeated)
    if fn in (Fn.MAX, Fn.MIN, Fn.AND, Fn.OR):
        return _on_fewer_axes(node, repeated)
    exact = fits((0, count), dtype) if is_integer(dtype) else dtype in (F32, F64) and count <= 2**24
    return build.apply(Fn.MUL, _on_fewer_axes(node, repeated)[0], count) if fn is Fn.ADD and exact else None


def sum_of_scatter(node: Node, ranges: Ranges) -> Replacement:
    """Summing over the indexed axes of updates scattered into zeros sums the updates, wherever they landed."""
    op, (total, *_), _ = _parts(node)
    negated = function_of(total) is Fn.NEG
    scattered = total.operands[0] if negated else total
    scatter = scattered.op
    if not isinstance(scatter, ops.Scatter) or len(scattered.node.results) > 1 or _plain_function(node) is not Fn.ADD:
        return None
    (base,), (update,), (mask, *_) = scatter.partition(scattered.operands)
    adds = scatter.combiner is None or build.combiner_function(scatter.combiner) is Fn.ADD
    places = placements(scattered.node) if adds and number(base) == 0 else None
    if places is None:
        return None
    batch = []
    for axis, (place, extent) in enumerate(zip(places, base.shape)):
        if axis not in op.axes and extent > 1:
            if place.update_axis is None or update.shape[place.update_axis] != extent:
                return None
            batch.append(place.update_axis)
    terms = build.select(mask, build.apply(Fn.NEG, update) if negated else update, 0)
    rows = movement.group_axes(terms, batch, [axis for axis in range(len(update.shape)) if axis not in batch])
    return movement.reshape(build.reduce(Fn.ADD, rows, [1]), node.results[0].shape)


def single_element(node: Node, ranges: Ranges) -> Replacement:
    assert isinstance(node.op, ops.Scan | ops.Sort)
    return node.operands if node.operands[0].shape[node.op.axis] == 1 else None


def empty_product(node: Node, ranges: Ranges) -> Replacement:
    result = node.results[0]
    return build.full(result.shape, 0, result.dtype) if node.operands[0].shape[2] == 0 else None


def shared_matrix(node: Node, ranges: Ranges) -> Replacement:
    """If every product of a batch has the same matrix on one side, the batch is more rows or columns of the other."""
    (left, right), (batch, m, n) = node.operands, node.results[0].shape
    shares_left, shares_right = (0 not in varying_axes(side) for side in node.operands)
    if batch == 1 or not ((shares_left and (shares_right or n < _THIN)) or (shares_right and m < _THIN)):
        return None
    if shares_left and shares_right:
        (product,) = make(node.op, *(movement.slice_axis(side, 0, range(1)) for side in node.operands))
        return movement.spread(product, (batch, m, n))
    if shares_left:  # The transposed product leaves the batch as the major axis of the result.
        left, right = (movement.transposed(side) for side in (right, left))
    rows = movement.group_axes(left, [], [0, 1], [2])
    (product,) = make(node.op, rows, movement.slice_axis(right, 0, range(1)))
    product = movement.reshape(product, (batch, left.shape[1], right.shape[2]))
    return movement.transposed(product) if shares_left else product


def elements_read(function: Graph, results: Sequence[Value], seen: set[Node]) -> set[int]:
    """The operands whose elements a combiner or comparator reads to compute `results`."""
    count = len(function.parameters) // 2
    return {index % count for index in parameters_read([result.node for result in results], seen)}


def on_elements(function: Graph, kept: Sequence[int], results: Sequence[Value]) -> Graph:
    """A combiner or comparator for the `kept` operands alone, giving `results`."""
    count = len(function.parameters) // 2
    parameters = [function.parameters[side + index] for side in (0, count) for index in kept]
    return trace(parameters, lambda *arguments: inline(Graph(parameters, results), arguments))


def without_unused(op: ops.Reduce | ops.Scan | ops.Sort, used: Sequence[int]) -> tuple[Op, list[int]]:
    """The op that computes only the `used` results and those that they need, with the indices of all these."""
    if isinstance(op, ops.Sort):
        kept = sorted({*used} | elements_read(op.less, op.less.results, set()))
        return replace(op, less=on_elements(op.less, kept, op.less.results)), kept
    seen: set[Node] = set()
    needed, results = set(used), op.combiner.results
    while more := elements_read(op.combiner, [results[index] for index in needed], seen) - needed:
        needed |= more
    kept = sorted(needed)
    return replace(op, combiner=on_elements(op.combiner, kept, [results[index] for index in kept])), kept


RULES: RuleTable = [
    (trivial_axes, [ops.Reduce]),
    (broadcast_input, [ops.Reduce]),
    (sum_of_scatter, [ops.Reduce]),
    (single_element, [ops.Scan, ops.Sort]),
    (empty_product, [ops.Dot]),
    (shared_matrix, [ops.Dot]),
]
