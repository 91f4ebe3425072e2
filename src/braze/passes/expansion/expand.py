"""Rewrites a graph into the operations that kernels run, and small ones into elementwise work, which fuses.

concatenate a[3], b[5]     =>      select (3 <= i), b[(i - 3) % 5], a[i % 3]
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from braze.ir import ops
from braze.ir.graph import Graph, Node, Op, Value, make, once_for_each, rebuild
from braze.passes.expansion.bitonic import expand_sort
from braze.passes.expansion.concatenations import as_padding, is_cheap_to_select, padding_index, select_piece
from braze.passes.expansion.interiors import spread_interiors
from braze.passes.expansion.piecewise import apply_to_pieces
from braze.passes.expansion.scans import expand_scan
from braze.passes.expansion.slices import is_only_reduced, push_slices
from braze.passes.expansion.windows import along_a_diagonal, as_select, placements, select_diagonal, slice_size
from braze.passes.patterns import as_view, is_broadcast, number, without_reshape
from braze.passes.simplification.simplify import Simplifier

_SMALL_CARRIED_SLICE = 8
_THIN, _LONGEST_RUN = 32, 8
_SMALL_BASE, _SMALL_COMPUTED_BASE = 1 << 12, 1 << 18

Expansion = Callable[[Node], Sequence[Value]]


def expand(graph: Graph, carries: Iterable[int] = ()) -> Graph:
    """The parameters with the indices `carries` are carried by a loop around `graph`."""
    graph = push_slices(apply_to_pieces(spread_interiors(graph)))
    carried = _carried_values(graph, carries)
    edges = _edge_updates(graph)
    plans = {node: plan for node in graph.nodes if (plan := _expansion(node, graph, carried, edges))}
    if not plans and not any(isinstance(node.op, ops.While | ops.Case) for node in graph.nodes):
        return graph
    simplifier, expanded = Simplifier(), once_for_each(expand)

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if node in plans:
            return [simplifier.settle(value) for value in plans[node](Node(op, operands))]
        if isinstance(op, ops.While):
            op = op.map_graphs(lambda inner: expanded(inner, range(len(node.results))))
        elif isinstance(op, ops.Case):
            passed = [index for index, value in enumerate(node.operands[1:]) if without_reshape(value) in carried]
            op = op.map_graphs(lambda branch: expanded(branch, tuple(passed)))
        return simplifier.unchanged(op, operands)

    return rebuild(graph, rule)


def _carried_values(graph: Graph, carries: Iterable[int]) -> set[Value]:
    """The carries, and what they become as they are updated in place."""
    carried = {graph.parameters[index] for index in carries}
    for node in graph.nodes if carried else ():
        if isinstance(node.op, ops.Scatter | ops.While):
            carried.update(new for old, new in zip(node.operands, node.results) if without_reshape(old) in carried)
    return carried


def _edge_updates(graph: Graph) -> dict[Node, int]:
    """The scatters to a known box of a base that is just being computed, each with its place in a run of them.

    The box is thin, or is one component of a field.
    """
    found: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Scatter) and not node.op.map.starts and len(node.results) == 1:
            base, update, _ = node.operands
            is_computed = isinstance(base.op, ops.Elementwise) or found.get(base.node, _LONGEST_RUN) < _LONGEST_RUN
            is_thin = _THIN * update.type.size <= base.type.size
            is_component = any(update.type.size * extent == base.type.size for extent in base.shape if extent > 1)
            if (is_thin or is_component) and is_computed and len(graph.users[base]) == 1 and placements(node):
                found[node] = found.get(base.node, 0) + 1
    return found


def _expansion(node: Node, graph: Graph, carried: set[Value], edges: Container[Node]) -> Expansion | None:
    """How to build the node's results from a copy of it on new operands, unless it stays as it is."""
    op = node.op
    if isinstance(op, ops.Scan):
        return lambda new: expand_scan(op, new.operands)
    if isinstance(op, ops.Sort):
        return lambda new: expand_sort(op, new.operands)
    if isinstance(op, ops.Concatenate) and (index := padding_index(node)):
        return lambda new: [as_padding(new, index)]
    if isinstance(op, ops.Concatenate) and is_cheap_to_select(node, graph):
        return lambda new: [select_piece(new)]
    if isinstance(op, ops.Scatter) and (places := placements(node)):
        in_carry = not carried.isdisjoint(node.results)
        cheap = slice_size(node, places) <= _SMALL_CARRIED_SLICE if in_carry else _is_cheap_to_rewrite(node, graph)
        if cheap or node in edges:
            return lambda new: as_select(new, places)
        if not op.unique:
            return lambda new: make(replace(op, unique=True), *new.operands)
    elif isinstance(op, ops.Scatter) and (found := along_a_diagonal(node)) and _is_cheap_to_rewrite(node, graph):
        return lambda new: select_diagonal(new, *found)
    return None


def _is_cheap_to_rewrite(node: Node, graph: Graph) -> bool:
    """Whether writing all of a Scatter's result costs no more than updating its base in place."""
    assert isinstance(node.op, ops.Scatter)
    bases, (update, *_), _ = node.op.partition(node.operands)
    size = bases[0].type.size
    if size <= _SMALL_BASE or all(is_only_reduced(result, graph) for result in node.results):
        return True
    if all(number(base) is not None or is_broadcast(base) for base in bases):
        users = [user for result in node.results for user in graph.users.get(result, ())]
        fuses = any(user and isinstance(user.op, ops.Elementwise | ops.Reduce | ops.View) for user in users)
        return fuses or 4 * update.type.size <= size
    sources = [as_view(base)[0] for base in bases]
    computed = all(isinstance(source.op, ops.Elementwise) for source in sources)
    return size <= _SMALL_COMPUTED_BASE and computed and all(len(graph.users[base]) == 1 for base in bases)
