"""Lets a loop update a scanned array in place, if it stacks each row again with a few elements changed.

    while (ys; xs):                               while (ys = xs):
      ys[i] = scatter xs[i], u          =>          ys[i] = scatter ys[i], u

This is how `lax.scan` over layers updates a cache of keys and values. `windows` then removes the copies of each row.
"""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import ops
from braze.ir.graph import Graph, Node, Rebuilt, Value, inline, make, trace
from braze.passes.counted_loops.loop import CountedLoop
from braze.passes.memory_budget import MemoryBudget
from braze.passes.replacement import replace_nodes
from braze.passes.updates.windows import write_back


def _sources(loop: CountedLoop) -> dict[int, int]:
    """Maps the index of each such stack to that of the operand whose rows it gets."""
    body, condition, found = loop.op.body, loop.op.condition, {}
    for index, result in enumerate(body.results):
        if (each := write_back(result.node, body)) and loop.filled_at(index):
            scanned = each.window.operands[0]
            if scanned in loop.invariants and scanned.type == result.type and len(body.users[scanned]) == 1:
                source = body.parameters.index(scanned)
                if not condition.users[condition.parameters[source]]:
                    found[index] = source
    return found


def _carrying(node: Node, sources: dict[int, int], new: Rebuilt) -> Sequence[Value]:
    op, operands, stacks = node.op, new.of(node.operands), {source: index for index, source in sources.items()}
    assert isinstance(op, ops.While)
    body = trace(operands, lambda *inside: inline(op.body, [inside[stacks.get(at, at)] for at in range(len(inside))]))
    return make(replace(op, body=body), *[operands[sources.get(index, index)] for index in range(len(operands))])


def carry_scanned_operands(graph: Graph, budget: MemoryBudget) -> Graph:
    loops = {node: loop for node in graph.nodes if (loop := CountedLoop.of(node.op, node.operands, budget))}
    return replace_nodes(graph, {node: found for node, loop in loops.items() if (found := _sources(loop))}, _carrying)
