"""Unrolls a short loop whose counter chooses its branches, as the stages of a Runge-Kutta step often do.

    for i in range(2):
      x = case i, (f x), (g x)      =>      x = h (g (h (f x)))
      x = h x

Between kernels a branch costs several launches, and nothing fuses across it. Inside one kernel it costs little, so a
loop that may become one stays as it is.
"""

from collections.abc import Sequence

from braze.ir import ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, inline
from braze.passes.counted_loops.loop import CountedLoop, bytes_of
from braze.passes.library import LibraryOp
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import computable_from
from braze.passes.products import goes_to_library
from braze.passes.replacement import find_nodes, replace_nodes
from braze.passes.rows.ops import RowOp
from braze.passes.simplification.simplify import simplify
from braze.runtime.target import Target

_MOST_ITERATIONS, _MOST_NODES = 16, 4096
_FOLDED = (ops.Constant, ops.Elementwise, ops.View, ops.Gather)


def _needs_a_launch(node: Node, target: Target) -> bool:
    op = node.op
    if isinstance(op, ops.Dot):
        return goes_to_library(node, target, in_loop=True)
    return op.has_effect or isinstance(op, LibraryOp) or (isinstance(op, RowOp) and not op.is_nestable)


def _length(graph: Graph) -> int:
    return sum(1 for _ in graph.all_nodes())


def _loop_to_unroll(node: Node, target: Target, budget: MemoryBudget) -> CountedLoop | None:
    loop = CountedLoop.of(node.op, node.operands, budget)
    if not loop or loop.iterations > _MOST_ITERATIONS:
        return None
    body = loop.op.body
    counters = [loop.carries[index] for index in loop.counters]
    known = computable_from(counters, body, lambda each: isinstance(each.op, _FOLDED))
    decided = [each.op.graphs for each in body.nodes if isinstance(each.op, ops.Case) and each.operands[0] in known]
    if not decided or not any(_needs_a_launch(each, target) for each in body.all_nodes()):
        return None
    dropped = sum(sum(map(_length, branches)) * (1 - 1 / len(branches)) for branches in decided)
    if loop.iterations * (_length(body) - dropped) > _MOST_NODES:
        return None
    # The temporaries of different iterations may now be alive together.
    temporaries = bytes_of(value for each in body.all_nodes() if each.operands for value in each.results)
    return loop if budget.take((loop.iterations - 1) * temporaries) else None


def _unrolled(node: Node, loop: CountedLoop, new: Rebuilt) -> Sequence[Value]:
    values = list(new.of(node.operands))
    for _ in range(loop.iterations):
        values[: len(node.results)] = inline(loop.op.body, values)
    return values[: len(node.results)]


def unroll_branching_loops(graph: Graph, target: Target, budget: MemoryBudget) -> Graph:
    """Takes a simplified graph, and returns one."""
    found = find_nodes(graph, lambda node: _loop_to_unroll(node, target, budget)) if target.is_gpu else {}
    return simplify(replace_nodes(graph, found, _unrolled), budget) if found else graph
