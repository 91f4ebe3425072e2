"""An update of most of an array, as in `u.at[1:-1, 1:-1].set(...)`, is computed for all of it, and then selected.

    scatter u, f(u[2:], u[:-2]) at 1     =>      select (0 < i < n - 1), f(u[(i + 1) % n], u[(i - 1) % n]), u

As a scatter it would need a copy of the array, fuse with nothing after it, and start between vectors.
"""

from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import delinearise
from braze.ir.graph import Graph, Node, Rebuilt, Value
from braze.ir.indexing import axes, axis_variables
from braze.passes.expansion.windows import Placement, as_select, placements
from braze.passes.patterns import as_view
from braze.passes.replacement import replace_nodes
from braze.passes.simplification.simplify import Simplifier

_LEAST_SHARE = 0.75


def _interior(node: Node) -> list[Placement] | None:
    if not isinstance(node.op, ops.Scatter) or node.op.map.starts or len(node.results) > 1:
        return None
    base, update, _ = node.operands
    return placements(node) if update.type.size >= _LEAST_SHARE * base.type.size else None


def _serving_only(scatter: Node, graph: Graph) -> list[Node]:
    """The elementwise nodes, in order, that have no use but to make the update."""
    base, update, mask = scatter.operands
    found, pending = {scatter}, [update]
    for value in pending:
        is_own = isinstance(value.op, ops.Elementwise) and found.issuperset(graph.users[value])
        if is_own and value.node not in found and value not in (base, mask):
            found.add(value.node)
            pending += value.operands
    return sorted(found - {scatter}, key=lambda node: node.serial)


def _spread(value: Value, places: Sequence[Placement], base: Value) -> Value:
    """A value of the update's shape, in that of the base. Past the box it goes on through its source, and wraps."""
    (source, position), variables = as_view(value), axis_variables(value.shape)
    outwards = {
        variables[place.update_axis]: coordinate - place.offset
        for place, coordinate in zip(places, axes(base.shape))
        if place.update_axis is not None
    }
    coordinates = [at.substitute(outwards) % n for at, n in zip(delinearise(position, source.shape), source.shape)]
    return movement.view(source, base.shape, coordinates)


def spread_interiors(graph: Graph) -> Graph:
    """Leaves the graphs inside `graph` as they are."""
    simplifier = Simplifier()

    def selected(node: Node, places: list[Placement], new: Rebuilt) -> list[Value]:
        wide: dict[Value, Value] = {}

        def spread(value: Value) -> Value:
            return wide.get(value) or _spread(new[value], places, new[node.operands[0]])

        for inner in _serving_only(node, graph):
            (wide[inner.results[0]],) = build.remake(inner.op, [spread(operand) for operand in inner.operands])
        (result,) = as_select(Node(node.op, new.of(node.operands)), places, [spread(node.operands[1])])
        return [simplifier.settle(result)]

    found = {node: places for node in graph.nodes if (places := _interior(node))}
    return replace_nodes(graph, found, selected, simplifier.unchanged)
