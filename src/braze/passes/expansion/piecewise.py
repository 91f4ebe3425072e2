"""Applies the elementwise work that follows a large concatenation to each piece, in the kernel that computes the piece.

    relu(concatenate(a, b, ...) + bias)      =>      concatenate(relu(a + bias[0]), relu(b + bias[1]), ...)

That is how a convolution in strips gets its bias and activation, without another pass over its result.
"""

import itertools
from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, linearise
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.indexing import axes
from braze.passes.expansion.concatenations import is_cheap_to_select, joins_products
from braze.passes.expansion.slices import read_through
from braze.passes.patterns import without_reshape
from braze.passes.replacement import replace_nodes
from braze.passes.simplification.simplify import Simplifier

_FEWEST_ELEMENTS, _MOST_PIECES, _MOST_FOLLOWERS = 1 << 20, 16, 24


def _is_stack_of_results(node: Node, graph: Graph) -> bool:
    """Whether it is stored by the kernel that computes its pieces."""
    if not isinstance(node.op, ops.Concatenate):
        return False
    if (is_finished := joins_products(node)) or node.results[0].type.size < _FEWEST_ELEMENTS:
        return is_finished
    are_alike = len(node.operands) == node.results[0].shape[node.op.axis] <= _MOST_PIECES
    are_computed = all(isinstance(without_reshape(piece).op, ops.Elementwise | ops.Reduce) for piece in node.operands)
    return are_alike and are_computed and not is_cheap_to_select(node, graph)


def _followers(joined: Value, graph: Graph) -> list[Value]:
    """Elementwise results and reshapes of it, in order. Only the last is used elsewhere, and it is no larger."""
    found, best, waiting = list[Value](), 0, set(graph.users[joined])
    while waiting and None not in waiting and len(found) < _MOST_FOLLOWERS:
        node = min(filter(None, waiting), key=lambda each: each.serial)
        if not isinstance(node.op, ops.Elementwise | ops.View):
            break
        if isinstance(node.op, ops.View) and without_reshape(node.results[0]) is node.results[0]:
            break
        found += node.results
        if waiting == {node} and isinstance(node.op, ops.Elementwise) and found[-1].type.nbytes <= joined.type.nbytes:
            best = len(found)
        waiting = (waiting - {node}) | set(graph.users[found[-1]])
    return found[:best]


def _piece_by_piece(joined: Value, followers: Sequence[Value]) -> Value:
    assert isinstance(joined.op, ops.Concatenate)
    axis, last = joined.op.axis, followers[-1]

    def finished(start: int, piece: Value) -> Value:
        def read(value: Value, position: Expr) -> Value:
            return piece if value is joined else build.view_at(value, piece.shape, position)

        point = axes(piece.shape)
        point[axis] += start
        return read_through(last, linearise(point, joined.shape), set(followers), read)

    starts = itertools.accumulate((piece.shape[axis] for piece in joined.operands), initial=0)
    pieces = list(map(finished, starts, joined.operands))
    # Without the barrier, a reader of one piece would have it stored a second time.
    return movement.reshape(make(ops.Barrier(), movement.concatenate(pieces, axis))[0], last.shape)


def apply_to_pieces(graph: Graph) -> Graph:
    chains: dict[Node, tuple[Value, list[Value]]] = {}
    taken: set[Value] = set()
    for joined in (node.results[0] for node in graph.nodes if _is_stack_of_results(node, graph)):
        if (followers := _followers(joined, graph)) and taken.isdisjoint(followers):
            chains[followers[-1].node] = joined, followers
            taken.update(followers)
    simplifier = Simplifier()

    def by_pieces(node: Node, chain: tuple[Value, list[Value]], new: Rebuilt) -> list[Value]:
        joined, followers = chain
        (last,) = simplifier.unchanged(node.op, new.of(node.operands))
        return [simplifier.settle(_piece_by_piece(new[joined], [*new.of(followers[:-1]), last]))]

    return replace_nodes(graph, chains, by_pieces, simplifier.unchanged)
