"""Applies the rewrites of updates to every graph of a program."""

from collections.abc import Callable

from braze.ir import ops
from braze.ir.graph import Graph, make, once_for_each
from braze.passes.memory_budget import MemoryBudget
from braze.passes.replacement import contains, replace_nodes
from braze.passes.simplification.simplify import simplify
from braze.passes.updates.columns import transpose_carries
from braze.passes.updates.components import concatenate_components
from braze.passes.updates.guards import guard_updates
from braze.passes.updates.prefixes import trim_scatters
from braze.passes.updates.scanned import carry_scanned_operands
from braze.passes.updates.sparse_sums import add_in_place
from braze.passes.updates.tables import invert_tables
from braze.passes.updates.windows import update_through_windows


def localise_updates(graph: Graph, budget: MemoryBudget, *, rewrites: bool) -> Graph:
    """Takes a simplified graph, and returns one. Without `rewrites`, the sign of every zero stays as it is."""
    if not contains(graph, ops.Scatter):
        return graph
    given = graph
    for rewrite in (
        lambda each: add_in_place(each, floats=rewrites),
        guard_updates,
        lambda each: carry_scanned_operands(each, budget),
        update_through_windows,
        trim_scatters,
        concatenate_components,
        invert_tables,
        lambda each: transpose_carries(each, budget),
    ):
        graph = _everywhere(graph, rewrite)
    return graph if graph is given else simplify(graph, budget)


def _everywhere(outermost: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """Rewrites the bodies of loops and branches first. A graph in which nothing changes is returned as it is."""

    @once_for_each
    def rewritten(graph: Graph) -> Graph:
        control = [node for node in graph.nodes if isinstance(node.op, ops.While | ops.Case)]
        changed = {node: node.op for node in control if any(rewritten(inner) is not inner for inner in node.op.graphs)}
        return rewrite(
            replace_nodes(graph, changed, lambda node, op, new: make(op.map_graphs(rewritten), *new.of(node.operands)))
        )

    return rewritten(outermost)
