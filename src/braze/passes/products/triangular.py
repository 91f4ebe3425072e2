"""Cuts a large product into panels that leave out the zeros of its operands, and the results that are masked away.

    tril(triu(a) @ b)      =>      for each panel of rows i:j,  a[i:j, i:] @ b[i:, :j]

Zeros and masks are those that comparisons of indices make, so bands and blocks count as well as triangles. Where a term
that is left out would be zero times infinity or NaN, the result is still NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make
from braze.ir.indexing import IndexMap, axes, identity_position
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F64, I32, Shape, is_float
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import as_expression, as_view, function_of, number
from braze.passes.replacement import find_with_users, replace_nodes

_PANELS, _ALIGNMENT = 8, 128
_LEAST_SIDE = 1024
_LEAST_SAVED = {True: 1024, False: 2560}
"""The terms for each result, in float64 and otherwise, that take twice as long as the passes that this adds."""
_DEEPEST = 8


class _Panel(NamedTuple):
    rows: range
    columns: range
    terms: range


def _block(shape: Shape, rows: range, columns: range) -> Expr:
    """The positions of a block in each of a batch of matrices."""
    batch, row, column = axes((shape[0], len(rows), len(columns)))
    return linearise([batch, row + rows.start, column + columns.start], shape)


def _decided(condition: Value, position: Expr) -> bool | None:
    """The answer, if it compares indices and has only one at these positions."""
    if isinstance(condition.op, ops.View):
        return _decided(condition.operands[0], condition.op.map.at(position))
    if (fn := function_of(condition)) not in (Fn.LT, Fn.LE, Fn.EQ):
        return None
    left, right = map(as_expression, condition.operands)
    if left is None or right is None:
        return None
    gap = IndexMap(condition.shape, right - left).at(position)
    if fn is Fn.EQ:
        return False if gap.low > 0 or gap.high < 0 else None
    return True if gap.low >= (fn is Fn.LT) else False if gap.high < (fn is Fn.LT) else None


def _is_zero(value: Value, position: Expr, depth: int = _DEEPEST) -> bool:
    if isinstance(value.op, ops.View):
        return _is_zero(value.operands[0], value.op.map.at(position), depth)
    fn, deciding = function_of(value), value.operands
    if fn is Fn.SELECT:
        deciding = {True: deciding[1:2], False: deciding[2:], None: deciding[1:]}[_decided(deciding[0], position)]
    elif fn not in (Fn.ADD, Fn.SUB, Fn.NEG, Fn.CONVERT):
        return number(value) == 0 or _decided(value, position) is False
    return depth > 0 and all(_is_zero(operand, position, depth - 1) for operand in deciding)


def _is_unused(graph: Graph, value: Value, shape: Shape, rows: range, columns: range, depth: int = _DEEPEST) -> bool:
    """Whether selections drop this block of `value`, taken as a batch of matrices of that shape."""
    batch, m, n = shape
    member, column, row = axes((batch, n, m))
    transposition = linearise([member, row, column], shape)

    def drops(user: Node | None) -> bool:
        if user is None or not depth or not isinstance(user.op, ops.View | ops.Elementwise):
            return False
        (result,) = user.results
        if isinstance(user.op, ops.View) and not (user.op.map.is_identity and result.type.size == value.type.size):
            transposes = result.type.size == value.type.size
            transposes = transposes and user.op.map.at(identity_position((batch, n, m))) == transposition
            return transposes and _is_unused(graph, result, (batch, n, m), columns, rows, depth - 1)
        if function_of(result) is Fn.SELECT:
            answer = _decided(user.operands[0], _block(shape, rows, columns))
            if answer is not None and user.operands[2 - answer] is not value:
                return True
        return _is_unused(graph, result, shape, rows, columns, depth - 1)

    return all(map(drops, graph.users[value]))


def _cut(extent: int) -> list[range]:
    step = round_up(ceil_div(extent, _PANELS), _ALIGNMENT)
    return [range(start, min(start + step, extent)) for start in range(0, extent, step)]


def _span(extent: int, is_needless: Callable[[range], bool]) -> range:
    """The range from the first part of an axis that is needed to the last. It is never empty."""
    needed = [part for part in _cut(extent) if not is_needless(part)] or _cut(extent)[:1]
    return range(needed[0].start, needed[-1].stop)


def _panels(node: Node, graph: Graph, transposed: bool) -> list[_Panel]:
    """The panels of the product's rows, or of its transpose's."""
    (result,), order = node.results, -1 if transposed else 1
    (left, right), (m, n), depth = node.operands[::order], result.shape[1:][::order], node.operands[0].shape[2]

    def is_zero(operand: Value, *block: range) -> bool:
        return _is_zero(operand, _block(operand.shape, *block[::order]))

    def is_unused(*block: range) -> bool:
        rows, columns = block[::order]
        return _is_unused(graph, result, result.shape, rows, columns)

    def panel(rows: range) -> _Panel:
        columns = _span(n, lambda part: is_unused(rows, part))
        terms = _span(depth, lambda part: is_zero(left, rows, part) or is_zero(right, part, columns))
        return _Panel(rows, columns, terms)

    return list(map(panel, _cut(m)))


def _work(panels: Sequence[_Panel]) -> int:
    return sum(math.prod(map(len, panel)) for panel in panels)


def _loses_nan(left: Value, right: Value, panels: Sequence[_Panel]) -> Value:
    """For each result, whether a term that its panel leaves out has a factor that is not finite."""
    depth, tests = left.shape[2], []
    for fn, edge, is_outside in (Fn.MIN, "start", Fn.LT), (Fn.MAX, "stop", Fn.LE):
        edges = np.concatenate([np.full(len(panel.rows), getattr(panel.terms, edge)) for panel in panels])
        if edges.max() == 0 or edges.min() == depth:
            continue
        for operand, axis in (left, 2), (right, 1):
            term = build.iota(operand.shape, axes(operand.shape)[axis], I32)
            term = build.select(build.is_finite(operand), depth if fn is Fn.MIN else -1, term)
            furthest = build.reduce(fn, term, [axis])
            furthest = movement.reshape(furthest, (*operand.shape[:axis], 1, *operand.shape[axis + 1 :]))
            pair = furthest, build.constant(edges[None, :, None], I32)
            tests.append(movement.combine(is_outside, *pair[:: 1 if fn is Fn.MIN else -1]))
    return reduce(partial(movement.combine, Fn.OR), tests, build.constant(False))


def _by_panels(op: Op, operands: Sequence[Value], panels: Sequence[_Panel]) -> Value:
    def stored(operand: Value) -> Value:
        base, position = as_view(operand)
        return build.view_at(make(ops.Barrier(), base)[0], operand.shape, position)

    left, right = map(stored, operands)
    batch, pieces = range(left.shape[0]), []
    for rows, columns, terms in panels:
        blocks = (batch, rows, terms), (batch, terms, columns)
        (piece,) = make(op, *map(movement.strided_slice, (left, right), blocks))
        pieces.append(movement.pad_axis(piece, 2, columns.start, right.shape[2] - columns.stop))
    return movement.combine(Fn.SELECT, _loses_nan(left, right, panels), math.nan, movement.concatenate(pieces, 1))


def _is_large(node: Node) -> bool:
    if not isinstance(node.op, ops.Dot) or not is_float(node.op.dtype) or node.operands[0].dtype.itemsize < 2:
        return False
    (_, m, n), depth = node.results[0].shape, node.operands[0].shape[2]
    return min(m, n) >= _LEAST_SIDE and depth > _LEAST_SAVED[node.op.dtype == F64]


def cut_triangular_products(graph: Graph, budget: MemoryBudget) -> Graph:
    def cutting(node: Node, old: Graph) -> tuple[list[_Panel], bool] | None:
        (result,), depth = node.results, node.operands[0].shape[2]
        best = min(((_panels(node, old, flag), flag) for flag in (False, True)), key=lambda each: _work(each[0]))
        saved = depth - _work(best[0]) / math.prod(result.shape[1:])
        pays = saved >= max(_LEAST_SAVED[result.dtype == F64], depth / 4)
        return best if pays and budget.take(result.type.nbytes) else None

    found = find_with_users(graph, lambda node, old: cutting(node, old) if _is_large(node) else None)

    def by_panels(node: Node, cut: tuple[list[_Panel], bool], new: Rebuilt) -> list[Value]:
        (panels, transposed), operands = cut, new.of(node.operands)
        if transposed:
            return [movement.transposed(_by_panels(node.op, [*map(movement.transposed, reversed(operands))], panels))]
        return [_by_panels(node.op, operands, panels)]

    return replace_nodes(graph, found, by_panels)
