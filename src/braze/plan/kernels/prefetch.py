"""A light loop reads the inputs of several iterations at once. A thread would otherwise wait for memory on each
iteration.
"""

from collections.abc import Sequence

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Value, inline, make, rebuild
from braze.ir.types import is_integer
from braze.passes.patterns import computable_from, parameters_read
from braze.plan.fusion.partition import is_call
from braze.plan.fusion.recompute import cost_of

_MOST_COST = 96
"""Of an iteration. The code is repeated for each."""
_MOST_ELEMENTS = 48
_ARITHMETIC = (ops.Constant, ops.Iota, ops.View, ops.Elementwise)


def _counters(body: Graph) -> list[int]:
    """The scalar integer carries that depend on no other."""
    count = len(body.results)
    return [
        index
        for index, result in enumerate(body.results)
        if not result.shape
        and is_integer(result.dtype)
        and all(read == index or read >= count for read in parameters_read([result.node], set()))
    ]


def _early_reads(body: Graph, counters: Sequence[int]) -> list[Value]:
    """The gathers from invariants at places that the counters decide."""
    given = [*(body.parameters[index] for index in counters), *body.parameters[len(body.results) :]]
    known = computable_from(given, body, lambda node: isinstance(node.op, (*_ARITHMETIC, ops.Gather)))
    return [node.results[0] for node in body.nodes if isinstance(node.op, ops.Gather) and node.results[0] in known]


def _in_blocks(op: ops.While, operands: Sequence[Value], most: int) -> Sequence[Value] | None:
    body, count, iterations = op.body, len(op.body.results), op.trip_count or 0
    if any(map(is_call, body.nodes)):
        return None
    work = (cost_of(node) * node.operands[-1].type.size for node in body.nodes if node.operands)
    reads = _early_reads(body, counters := _counters(body))
    block = min(most, iterations // 2, _MOST_ELEMENTS // max(sum(read.type.size for read in reads), 1))
    if not reads or block < 2 or sum(work) > _MOST_COST:
        return None
    early = Graph(body.parameters, [*(body.results[index] for index in counters), *reads])

    def several_iterations(_: Value, *given: Value) -> Sequence[Value]:
        ahead, loaded = list(given), []
        for _iteration in range(block):
            values = inline(early, ahead)
            loaded += values[len(counters) :]
            for index, value in zip(counters, values):
                ahead[index] = value
        held = iter(make(ops.Barrier(), *loaded))

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            return [next(held)] if node.results[0] in reads else make(op, *operands)

        state = list(given)
        for _iteration in range(block):
            state[:count] = inline(body, state, rule)
        return state[:count]

    carries, invariants = build.counted_loop(iterations // block, several_iterations, *operands), operands[count:]
    if not iterations % block:
        return carries
    return build.counted_loop(iterations % block, lambda _, *given: inline(body, given), *carries, *invariants)


def prefetch_inputs(graph: Graph, most_iterations: int) -> Graph:
    """Leaves the loops inside other loops as they are."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return (isinstance(op, ops.While) and _in_blocks(op, operands, most_iterations)) or make(op, *operands)

    return rebuild(graph, rule)
