"""Rewrites the uses that would keep a shallow product in memory as maps and reductions, which a sweep can fuse.

logits[i, label[i]]                   =>    max over j of select(j == label[i], logits[i, j], -inf)
zeros.at[i, label[i]].add(g)          =>    select(j == label[i], g[i], 0)
sum(f(concatenate(scores, sink)))     =>    sum(f(scores)) + sum(f(sink))

It also spares sweeps some work: a costly mask that several would compute is stored as bits, a power of two moves
from an operand to the product, and operands that were both widened from 16 bits are taken as they were.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, make, rebuild
from braze.ir.indexing import axes, identity_position, start_variables
from braze.ir.types import BOOL, F32, U32, is_float
from braze.passes.contractions.operands import narrow_source, narrowed
from braze.passes.expansion.slices import read_through
from braze.passes.expansion.windows import along_a_diagonal, as_select, placements, select_diagonal
from braze.passes.patterns import as_view, function_of, number
from braze.passes.products.scales import Unscaled, without_power_of_two
from braze.passes.simplification.simplify import Simplifier

_WORD, _COSTLY = 32, 48

_Respelling = Callable[[Node], Sequence[Value]]
"""Builds a node's results from a copy of it on new operands."""


def _following(sources: set[Value], graph: Graph, kinds: type | tuple[type, ...]) -> set[Value]:
    """The sources, and all values of the same size that operations of these kinds make of them."""
    found = set(sources)
    for node in graph.nodes:
        if isinstance(node.op, kinds) and any(
            operand in found and operand.type.size == node.results[0].type.size for operand in node.operands
        ):
            found.update(node.results)
    return found


def _picked_column(node: Node) -> Expr | None:
    """The column, if a node takes one element of each row, in order. It is the only start, or depends on none."""
    assert isinstance(node.op, ops.View | ops.Gather)
    table, index_map = node.operands[0], node.op.map
    if not table.shape or node.results[0].type.size * table.shape[-1] != table.type.size or not is_float(table.dtype):
        return None
    column = index_map.position - identity_position(index_map.shape) * table.shape[-1]
    starts = [start.expr for start in start_variables(index_map.starts)]
    return column if starts in ([], [column]) and 0 <= column.low < column.high < table.shape[-1] else None


def _pick_as_maximum(column: Expr, node: Node) -> list[Value]:
    (table, *starts), shape = node.operands, node.results[0].shape
    index = build.clamp(starts[0], 0, column.high) if starts else build.iota(shape, column)
    spread = movement.spread(movement.reshape(index, table.shape[:-1]), table.shape)
    is_picked = build.apply(Fn.EQ, build.iota(table.shape, axes(table.shape)[-1], index.dtype), spread)
    chosen = build.select(is_picked, table, build.constant(build.identity(Fn.MAX, table.dtype)))
    return [movement.reshape(build.reduce(Fn.MAX, chosen, [len(table.shape) - 1]), shape)]


class _OfSize:
    """Contains the elementwise results and the views with so many elements."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __contains__(self, value: object) -> bool:
        is_inlined = isinstance(value, Value) and isinstance(value.op, ops.Elementwise | ops.View)
        return is_inlined and value.type.size == self.size  # type: ignore[attr-defined]


def _part(value: Value, shape: tuple[int, ...], position: Expr) -> Value:
    def read(source: Value, at: Expr) -> Value:
        source, at = movement.piece_at(source, at) or (source, at)
        return build.view_at(source, shape, at)

    return read_through(value, position, _OfSize(value.type.size), read)


def _pieces(joined: Value) -> Iterator[tuple[tuple[int, ...], Expr]]:
    assert isinstance(joined.op, ops.Concatenate)
    start = 0
    for piece in joined.operands:
        point = axes(piece.shape)
        point[joined.op.axis] += start
        start += piece.shape[joined.op.axis]
        yield piece.shape, linearise(point, joined.shape)


def _by_pieces(joined: Value, node: Node) -> list[Value]:
    if isinstance(op := node.op, ops.View):
        return [_part(node.operands[0], op.map.shape, op.map.position)]
    assert isinstance(op, ops.Reduce)
    totals = [make(op, _part(node.operands[0], *piece), node.operands[1])[0] for piece in _pieces(joined)]
    return [reduce(lambda left, right: build.map_scalars(op.combiner, [left, right])[0], totals)]


def _through_bits(node: Node) -> list[Value]:
    """A mask, read from a copy with a word for each 32 columns. Neighbouring rows have neighbouring words."""
    (mask,) = make(node.op, *node.operands)
    *leading, columns = mask.shape
    shape = (columns // _WORD, math.prod(leading), _WORD)
    word, row, bit = axes(shape)
    bits = build.convert(build.view_at(mask, shape, row * columns + word * _WORD + bit), U32)
    words = build.reduce(Fn.OR, build.apply(Fn.SHIFT_LEFT, bits, build.iota(shape, bit, U32)), [2])
    *point, column = axes(mask.shape)
    own = movement.view(words, mask.shape, [column // _WORD, linearise(point, leading)])
    shifted = build.apply(Fn.SHIFT_RIGHT_LOGICAL, own, build.iota(mask.shape, column % _WORD, U32))
    return [build.apply(Fn.NE, build.apply(Fn.AND, shifted, 1), 0)]


def _is_costly_shared_mask(mask: Value, graph: Graph, scores: set[Value]) -> bool:
    if mask.dtype != BOOL or mask in scores or not mask.shape or mask.shape[-1] % _WORD:
        return False
    cone = [mask]
    for value in cone:
        cone += {each for each in value.operands if function_of(each) and each.dtype != BOOL} - set(cone)
    if sum(fn.cost for fn in map(function_of, cone) if fn) < _COSTLY:
        return False
    spread = _following({mask}, graph, (ops.Elementwise, ops.View)) - scores
    users = {user for value in spread for user in graph.users[value] if user}
    return sum(not scores.isdisjoint(user.results) for user in users) > 1


def _is_narrow_product(node: Node) -> bool:
    left, right = map(narrow_source, node.operands)
    return bool(left and right and left.dtype == right.dtype and node.results[0].dtype == F32)


def _scaled_afterwards(operands: Sequence[tuple[Unscaled, float]], node: Node) -> list[Value]:
    bare = [
        operand if factor == 1 else build.view_at(as_view(operand)[0].operands[0], unscaled.shape, unscaled.position)
        for operand, (unscaled, factor) in zip(node.operands, operands)
    ]
    return [build.apply(Fn.MUL, make(node.op, *bare)[0], math.prod(factor for _, factor in operands))]


def _respellings(graph: Graph, products: set[Value], rewrites: bool) -> Iterator[tuple[Node, _Respelling]]:
    scores = _following(products, graph, (ops.Elementwise, ops.View))
    sizes = {product.type.size for product in products}
    for node in graph.nodes:
        op, result = node.op, node.results[0] if node.results else None
        if not result:
            continue
        if isinstance(op, ops.View | ops.Gather) and node.operands[0] in scores and (column := _picked_column(node)):
            yield node, partial(_pick_as_maximum, column)
        elif isinstance(op, ops.Scatter) and number(node.operands[0]) is not None and len(node.results) == 1:
            if result.type.size in sizes and not _following({result}, graph, (ops.Elementwise, ops.View)).isdisjoint(
                scores
            ):
                if places := placements(node):
                    yield node, partial(as_select, places=places)
                elif found := along_a_diagonal(node):
                    yield node, partial(select_diagonal, places=found[0], coordinates=found[1])
        elif isinstance(op, ops.Elementwise) and result.type.size in sizes:
            if _is_costly_shared_mask(result, graph, scores):
                yield node, _through_bits
        elif isinstance(op, ops.Dot) and op.precision != "full" and _is_narrow_product(node):
            yield node, lambda new: make(ops.Dot(new.results[0].dtype), *map(narrowed, new.operands))
        elif rewrites and result in products and result.dtype == F32:
            operands = [without_power_of_two(operand, graph) for operand in node.operands]
            if any(factor != 1 for _, factor in operands):
                yield node, partial(_scaled_afterwards, operands)
        elif isinstance(op, ops.Concatenate) and any(
            piece in scores and 8 * piece.type.size > 7 * result.type.size for piece in node.operands
        ):
            for user in {user for value in _following({result}, graph, ops.Elementwise) for user in graph.users[value]}:
                is_sum = user and isinstance(user.op, ops.Reduce) and op.axis in user.op.axes and len(user.results) == 1
                is_slice = user and isinstance(user.op, ops.View) and movement.piece_at(result, user.op.map.position)
                if user and (is_sum or is_slice):
                    yield user, partial(_by_pieces, result)


def expose(graph: Graph, products: set[Value], *, rewrites: bool) -> Graph:
    """`products` are the results that sweeps might do without. It does not enter inner graphs."""
    if not (chosen := dict(_respellings(graph, products, rewrites))):
        return graph
    simplifier = Simplifier()

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in chosen:
            return [simplifier.settle(value) for value in chosen[node](Node(op, operands))]
        return simplifier.unchanged(op, operands)

    return rebuild(graph, rule)
