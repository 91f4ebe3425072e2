"""Moves work out of counted loops, or turns them into scans. It runs the rewrites of this folder, inner loops first."""

from collections.abc import Callable, Sequence

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, make, set_source, trace
from braze.passes.counted_loops.associative import as_scans
from braze.passes.counted_loops.hoist import hoist
from braze.passes.counted_loops.loop import CountedLoop
from braze.passes.counted_loops.products import split_products
from braze.passes.counted_loops.scanned_operands import read_in_place
from braze.passes.counted_loops.sink import sink
from braze.passes.counted_loops.stack_layouts import stack_in_wanted_order
from braze.passes.counted_loops.sums import WiderTypes
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import reachable
from braze.passes.replacement import replace_nodes
from braze.passes.simplification.simplify import simplify

_Rewrite = Callable[[CountedLoop, Node, Graph], Sequence[Value] | None]
"""Builds new results for a loop, given also its node and that node's graph, or declines with None."""


def optimise_counted_loops(graph: Graph, budget: MemoryBudget, wider: WiderTypes, *, scans: bool = True) -> Graph:
    """Takes a simplified graph, and returns one. With no `wider` types, it makes no algorithm rewrite.

    With `scans`, associative loops become scans. A processor is better off running them in order.
    """
    rewrites: list[_Rewrite] = [
        lambda loop, node, graph: as_scans(loop) if scans else None,
        # Sinking comes before hoisting, or the terms of a sum could be hoisted, and stored one by one.
        lambda loop, node, graph: sink(loop, {r.index for r in node.results if None in graph.users[r]}, wider),
        lambda loop, node, graph: split_products(loop),
        lambda loop, node, graph: hoist(loop),
        lambda loop, node, graph: read_in_place(loop, graph),
    ]
    given = graph
    for rewrite in rewrites:
        graph = _swept(graph, rewrite, budget)
    moved = graph is not given
    graph = _swept(graph, _without_initial_values, budget)
    graph = simplify(graph, budget) if moved else graph
    reordered = _swept(graph, stack_in_wanted_order, budget)
    return graph if reordered is graph else simplify(reordered, budget)


def _without_initial_values(loop: CountedLoop, node: Node, graph: Graph) -> Sequence[Value] | None:
    """Nothing sees the initial value of a carry that is filled, or replaced, without being read."""
    operands = list(loop.operands)
    for index, carry in enumerate(loop.carries):
        unread = not any(inner.users[inner.parameters[index]] for inner in loop.op.graphs)
        if (unread or loop.filled_at(index)) and not isinstance(operands[index].op, ops.Undefined):
            operands[index] = build.undefined(carry.type)
    return make(loop.op, *operands) if tuple(operands) != loop.operands else None


def _replacement(node: Node, graph: Graph, rewrite: _Rewrite, budget: MemoryBudget) -> Graph | None:
    """Returns what takes the place of a While or a Case, if anything does. It is built on the values of `graph`."""
    op = node.op.map_graphs(lambda inner: _swept(inner, rewrite, budget))

    def build_results() -> Sequence[Value]:
        set_source(node.source)
        loop = CountedLoop.of(op, node.operands, budget)
        if loop and (results := rewrite(loop, node, graph)):
            return results
        return () if all(new is old for new, old in zip(op.graphs, node.op.graphs)) else make(op, *node.operands)

    built = trace([], build_results)
    return built if built.results or built.effects else None


def _swept(graph: Graph, rewrite: _Rewrite, budget: MemoryBudget) -> Graph:
    """Applies one rewrite to every counted loop. Returns `graph` itself if it applies nowhere."""
    control = [node for node in graph.nodes if isinstance(node.op, ops.While | ops.Case)]
    replacements = {node: found for node in control if (found := _replacement(node, graph, rewrite, budget))}
    known = set(graph.nodes) if replacements else set()

    def moved_in(_: Node, built: Graph, new: Rebuilt) -> Sequence[Value]:
        added = reachable([*(value.node for value in built.results), *built.effects], known)
        for step in sorted(added, key=lambda step: step.serial):
            set_source(step.source)
            new.update(zip(step.results, make(step.op, *new.of(step.operands))))
        return new.of(built.results)

    return replace_nodes(graph, replacements, moved_in, lambda op, operands: make(op, *operands))
