"""Shortens a scatter's result to the part that is read, and drops the updates that fall outside it.

    (scatter a, u at i)[:k]     =>      scatter a[:k], u at i, where i < k

A compaction writes into an array as long as its input, often with the rejected elements at the very end, and then
keeps a short prefix.
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.expr import Var, delinearise, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.indexing import IndexMap, start_variables
from braze.passes.patterns import as_view, is_update, used_range
from braze.passes.replacement import replace_nodes

_SMALLEST = 1 << 12
_LEAST_SAVING = 2


def _trim(node: Node, graph: Graph) -> tuple[int, int, int] | None:
    """Returns an axis that a start alone indexes, the number of that start, and the length of the part that is read."""
    if not (node.results and is_update(result := node.results[0])) or result.type.size < _SMALLEST:
        return None
    assert isinstance(node.op, ops.Scatter)
    coordinates = delinearise(node.op.map.position, result.shape)
    for number, start in enumerate(start_variables(node.op.map.starts)):
        uses = [axis for axis, coordinate in enumerate(coordinates) if start in coordinate.variables]
        if len(uses) == 1 and coordinates[uses[0]] == start.expr:
            length = used_range(node, uses[0], graph).stop
            if _LEAST_SAVING * length <= start.extent:
                return uses[0], number, length
    return None


def _trimmed(op: ops.Scatter, operands: Sequence[Value], axis: int, number: int, length: int) -> Value:
    base, update, mask, *starts = operands
    short, old = movement.slice_axis(base, axis, range(length)), start_variables(op.map.starts)[number]
    position = linearise(delinearise(op.map.position, base.shape), short.shape)
    extents = (*op.map.starts[:number], length, *op.map.starts[number + 1 :])
    index_map = IndexMap(op.map.shape, position.substitute({old: Var(old.name, length).expr}), extents)
    mask = build.apply(Fn.AND, mask, build.apply(Fn.LT, starts[number], length))
    return make(replace(op, map=index_map), short, update, mask, *starts)[0]


def _shortened(node: Node, trim: tuple[int, int, int], new: Rebuilt) -> list[Value]:
    """Builds the short scatter, or one of the views that read it. It has no other users."""
    if isinstance(node.op, ops.Scatter):
        return [_trimmed(node.op, new.of(node.operands), *trim)]
    whole, position = as_view(view := node.results[0])
    return [movement.view(new[whole], view.shape, delinearise(position, whole.shape))]


def trim_scatters(graph: Graph) -> Graph:
    trims = {node: found for node in graph.nodes if (found := _trim(node, graph))}
    views = {view: found for node, found in trims.items() for view in graph.users[node.results[0]] if view}
    return replace_nodes(graph, trims | views, _shortened)
