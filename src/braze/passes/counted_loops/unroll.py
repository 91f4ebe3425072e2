"""Unrolls two kinds of short loop. In the first the counter chooses the branches, as in a Runge-Kutta step.

    for i in range(2):
      x = case i, (f x), (g x)      =>      x = h (g (h (f x)))
      x = h x

Between kernels a branch costs several launches, and nothing fuses across it. Inside one kernel it costs little, so a
loop that may become one stays as it is.

The second works on each element of large arrays by itself, as a binary search does. Unrolled, it is part of one map
with what comes before and after it, and its carries are never stored.
"""

from collections.abc import Sequence

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, inline
from braze.passes.counted_loops.loop import CountedLoop, bytes_of, chain_cost
from braze.passes.library import LibraryOp
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import computable_from, function_of, without_reshape
from braze.passes.products.lower import goes_to_library
from braze.passes.replacement import find_nodes, replace_nodes
from braze.passes.rows.ops import RowOp
from braze.passes.simplification.simplify import simplify
from braze.runtime.target import Target

_MOST_ITERATIONS, _MOST_NODES, _MOST_COST = 16, 4096, 512
_FOLDED = (ops.Constant, ops.Elementwise, ops.View, ops.Gather)


def _needs_a_launch(node: Node, target: Target) -> bool:
    op = node.op
    if isinstance(op, ops.Dot):
        return goes_to_library(node, target, in_loop=True)
    return op.has_effect or isinstance(op, LibraryOp) or (isinstance(op, RowOp) and not op.is_nestable)


def _length(graph: Graph) -> int:
    return sum(1 for _ in graph.all_nodes())


def _is_short_map(loop: CountedLoop, tuning: Tuning) -> bool:
    body, size = loop.op.body, max(carry.type.size for carry in loop.carries)
    if size < tuning.smallest_unrolled_map or body.effects:
        return False
    known, cost = computable_from(loop.given, body, lambda node: isinstance(node.op, (*_FOLDED, ops.Iota))), 0
    for node in body.nodes:
        if node.operands and not known.issuperset(node.results):
            (first, *_), value = node.operands, node.results[0]
            looks_up = isinstance(node.op, ops.Gather) and first in loop.invariants
            if value.type.size != size or not (function_of(value) or looks_up or without_reshape(value) is first):
                return False
        cost += (chain_cost(node) + isinstance(node.op, ops.Gather)) * (node.results[0].type.size == size)
    is_whole = all(carry.type.size == size or carry in loop.given for carry in loop.carries)
    return (
        is_whole and loop.iterations * max(cost, 1) <= _MOST_COST and loop.iterations * len(body.nodes) <= _MOST_NODES
    )


def _loses_its_branches(loop: CountedLoop, target: Target) -> bool:
    if not target.is_gpu or loop.iterations > _MOST_ITERATIONS:
        return False
    body = loop.op.body
    counters = [loop.carries[index] for index in loop.counters]
    known = computable_from(counters, body, lambda each: isinstance(each.op, _FOLDED))
    decided = [each.op.graphs for each in body.nodes if isinstance(each.op, ops.Case) and each.operands[0] in known]
    if not decided or not any(_needs_a_launch(each, target) for each in body.all_nodes()):
        return False
    dropped = sum(sum(map(_length, branches)) * (1 - 1 / len(branches)) for branches in decided)
    if loop.iterations * (_length(body) - dropped) > _MOST_NODES:
        return False
    # The temporaries of different iterations may now be alive together.
    temporaries = bytes_of(value for each in body.all_nodes() if each.operands for value in each.results)
    return loop.budget.take((loop.iterations - 1) * temporaries)


def _unrolled(node: Node, loop: CountedLoop, new: Rebuilt) -> Sequence[Value]:
    values = list(new.of(node.operands))
    for _ in range(loop.iterations):
        values[: len(node.results)] = inline(loop.op.body, values)
    return values[: len(node.results)]


def unroll_short_loops(graph: Graph, target: Target, tuning: Tuning, budget: MemoryBudget) -> Graph:
    """Takes a simplified graph, and returns one."""

    def find(node: Node) -> CountedLoop | None:
        loop = CountedLoop.of(node.op, node.operands, budget)
        return loop if loop and (_is_short_map(loop, tuning) or _loses_its_branches(loop, target)) else None

    found = find_nodes(graph, find)
    return simplify(replace_nodes(graph, found, _unrolled), budget) if found else graph
