"""Runs the passes that a graph needs."""

from collections.abc import Iterator

from braze.compiler import plain_passes
from braze.compiler.options import Options
from braze.compiler.plain_passes import Setting, graphs_after
from braze.ir.graph import Graph
from braze.passes.memory_budget import MemoryBudget
from braze.runtime.target import Target


def graphs_after_passes(graph: Graph, setting: Setting) -> Iterator[tuple[str, Graph]]:
    if plain_passes.is_plain(graph):
        return graphs_after(plain_passes.PLAIN_PASSES, graph, setting)
    from braze.compiler.graph_passes import PASSES

    return graphs_after(PASSES, graph, setting)


def optimise(graph: Graph, target: Target, options: Options, budget: MemoryBudget | None = None) -> Graph:
    """The graph after all passes. Without a `budget`, rewrites may store as much as they like."""
    for _, result in graphs_after_passes(graph, Setting(target, options, budget or MemoryBudget())):
        graph = result
    return graph
