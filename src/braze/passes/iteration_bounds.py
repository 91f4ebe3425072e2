"""Bounds the iterations of loops whose trip counts depend on data.

A counter that the condition holds under a limit bounds its loop. That bounds the loop's other counters, and so any
later loop that counts one of them down again, as the gradient of a loop does.
"""

import math
from collections.abc import Iterator, Sequence

from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value
from braze.ir.types import Bounds, fits, is_float, limits
from braze.passes.patterns import function_of
from braze.passes.ranges import Ranges, hull
from braze.passes.simplification.counters import find_steps

_Given = Sequence[Bounds | None]


def most_iterations(graph: Graph) -> dict[Node, float]:
    """A bound for each loop at any depth, which is infinite if none is known."""
    found: dict[Node, float] = {}
    _visit(graph, [], found)
    return found


def _visit(graph: Graph, given: _Given, found: dict[Node, float]) -> Ranges:
    ranges = Ranges({parameter: bounds for parameter, bounds in zip(graph.parameters, given) if bounds})
    for node in graph.nodes:
        if isinstance(node.op, ops.Case):
            for branch in node.op.branches:
                _visit(branch, [ranges.get(operand) for operand in node.operands[1:]], found)
        elif isinstance(node.op, ops.While):
            _visit_loop(node, node.op, ranges, found)
        else:
            ranges.learn(node)
    return ranges


def _factors(test: Value) -> Iterator[Value]:
    pending = [test]
    for value in pending:
        if function_of(value) is Fn.AND:
            pending += [operand for operand in value.operands if operand not in pending]
        else:
            yield value


def _visit_loop(node: Node, op: ops.While, ranges: Ranges, found: dict[Node, float]) -> None:
    given = [ranges.get(operand) if index >= len(node.results) else None for index, operand in enumerate(node.operands)]
    _visit(op.body, given, found)
    tested, steps = _visit(op.condition, given, found), find_steps(op, node.operands)
    most = math.inf if op.trip_count is None else op.trip_count
    for test in _factors(op.condition.results[0]):
        if function_of(test) is Fn.LT and not is_float(test.operands[0].dtype):
            # A counter that moves by one cannot wrap before it meets a strict limit.
            for index, step in steps.items():
                counter, (low, high) = op.condition.parameters[index], ranges[node.operands[index]]
                if step == 1 and test.operands[0] is counter:
                    most = min(most, max(tested[test.operands[1]][1] - low, 0))
                elif step == -1 and test.operands[1] is counter:
                    most = min(most, max(high - tested[test.operands[0]][0], 0))
    found[node] = max(most, found.get(node, 0))  # Several nodes may share the graph that holds it.
    for index, step in steps.items() if most < math.inf else ():
        (low, high), moved, result = ranges[node.operands[index]], int(most) * step, node.results[index]
        bounds = hull((low, high), (low + moved, high + moved))
        ranges[result] = bounds if fits(bounds, result.dtype) else limits(result.dtype)
