"""Moves work that is the same on every iteration out of a loop, unless its result would take too much memory.

while (h; w):                     e = exp w
  e = exp w               =>      while (h; e):
  next h = mul h, e                 next h = mul h, e
"""

from collections.abc import Sequence

from braze.ir import ops
from braze.ir.custom import Emitted
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Parameter, Value, inline, make, trace
from braze.passes.patterns import Rewriter, rounds_by_context

_NEGLIGIBLE_BYTES = 1 << 16
_SPARSE, _USUAL_ITERATIONS = 4, 8
_FREE = (Parameter, ops.Constant, ops.Undefined, ops.Iota, ops.View)


def _is_worth_keeping(value: Value, bytes_read: int, most_bytes: float) -> bool:
    op = value.op
    if isinstance(op, _FREE):
        return False
    if isinstance(op, ops.Elementwise):
        widens = op.fn is Fn.CONVERT and value.dtype.itemsize >= value.operands[0].dtype.itemsize
        if widens or op.fn is Fn.BITCAST or (bytes_read == 0 and op.fn.cost <= 1):
            return False
    return value.type.nbytes <= max(min(bytes_read, most_bytes), _NEGLIGIBLE_BYTES)


def _sampled(graph: Graph, iterations: int) -> set[Value]:
    """Large elementwise results of which all iterations together read only a small part, such as a diagonal."""
    needed: dict[Value, int] = {result: result.type.size for result in graph.results}
    for node in reversed(graph.nodes):
        is_lazy = isinstance(node.op, ops.Elementwise | ops.View)
        for operand in node.operands:
            count = min(needed[node.results[0]], operand.type.size) if is_lazy else operand.type.size
            needed[operand] = max(needed.get(operand, 0), count)
    large = (
        value for value in needed if isinstance(value.op, ops.Elementwise) and value.type.nbytes > _NEGLIGIBLE_BYTES
    )
    return {value for value in large if _SPARSE * iterations * needed[value] <= value.type.size}


def _invariant_values(graph: Graph, op: ops.While, most_bytes: float) -> list[Value]:
    """Returns the values to compute before the loop: the last that are worth keeping on each invariant path."""
    bytes_read = {p: p.type.nbytes for p in graph.parameters[len(op.body.results) :]}
    worthwhile: set[Value] = set()
    sampled = _sampled(graph, op.trip_count or _USUAL_ITERATIONS)
    shared: set[Value] = set()  # views of a value that must not be computed both inside and outside
    for node in graph.nodes:
        if type(node.op) is Parameter or not all(operand in bytes_read for operand in node.operands):
            continue
        may_hang = isinstance(node.op, ops.While | ops.Case | Emitted) and op.trip_count is None
        if may_hang or isinstance(node.op, ops.Barrier) or node.op.is_effectful:
            continue
        read = max([bytes_read[operand] for operand in node.operands], default=0)
        if isinstance(node.op, ops.View):  # One layer of stacked weights is no larger for having neighbours.
            read = min(read, node.results[0].type.nbytes)
        for result in node.results:
            if _is_worth_keeping(result, read, most_bytes) and result not in sampled:
                worthwhile.add(result)
            elif rounds_by_context(result) or (isinstance(node.op, ops.View) and node.operands[0] in shared):
                if len(graph.users.get(result, ())) > 1:
                    continue
                shared.add(result)
            bytes_read[result] = read
    if not worthwhile:
        return []
    needed = dict.fromkeys([*graph.results, *[operand for node in graph.effects for operand in node.operands]])
    for node in reversed(graph.nodes):
        if any(result in needed and result not in worthwhile for result in node.results):
            needed.update(dict.fromkeys(node.operands))
    return [value for value in needed if value in worthwhile]


def taking(graph: Graph, outside: Sequence[Value], hoisted: dict[Value, Value]) -> Graph:
    """Returns `graph` with more parameters, for the `outside` values that its `hoisted` values have become."""

    def build_graph(*parameters: Value) -> list[Value]:
        passed = dict(zip(outside, parameters[len(graph.parameters) :]))
        given = {old: passed[new] for old, new in hoisted.items()}

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> list[Value]:
            return [given.get(old, new) for old, new in zip(node.results, make(op, *operands))]

        return inline(graph, parameters[: len(graph.parameters)], rule)

    return trace([*graph.parameters, *outside], build_graph)


def hoist(op: ops.While, operands: Sequence[Value], rewriter: Rewriter) -> tuple[ops.While, list[Value]]:
    hoisted: dict[Value, Value] = {}
    for graph in op.condition, op.body:
        values = _invariant_values(graph, op, rewriter.budget.limit)
        rewriter.budget.spent += sum(value.type.nbytes for value in values)
        if values:
            hoisted.update(zip(values, rewriter.inline(Graph(graph.parameters, values), operands)))
    # What both graphs compute is passed once, so that they can be seen to agree.
    outside = list(dict.fromkeys(hoisted.values()))
    return op.map_graphs(lambda graph: taking(graph, outside, hoisted)) if hoisted else op, [*operands, *outside]
