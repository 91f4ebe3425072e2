"""How values from outside enter the graphs of a While or a Case."""

from collections.abc import Sequence

from braze.ir import build, ops
from braze.ir.graph import Graph, Value, inline, trace
from braze.passes.patterns import Rewriter, is_broadcast, is_small_constant


def is_free(value: Value) -> bool:
    """Whether `value` can be rebuilt from nothing, in any graph."""
    return isinstance(value.op, ops.Iota | ops.Undefined) or is_small_constant(value)


def rebuild(value: Value) -> Value:
    """A copy of a free value in the graph that is being traced."""
    return build.remake(value.op, [rebuild(operand) for operand in value.operands])[0]


def to_pass(arguments: Sequence[Value]) -> list[Value]:
    """What has to be passed for `arguments`: nothing free, nothing twice, and a broadcast's source in its place."""
    needed = [value for value in arguments if not is_free(value)]
    return list(dict.fromkeys(value.operands[0] if is_broadcast(value) else value for value in needed))


def receive(
    arguments: Sequence[Value], passed: Sequence[Value], parameters: Sequence[Value], rewriter: Rewriter
) -> list[Value]:
    """The `arguments` as seen inside a graph whose `parameters` are given the values `passed`."""
    inside = dict(zip(passed, parameters, strict=True))
    rewriter.ranges.update((inside[value], rewriter.ranges[value]) for value in passed if value in rewriter.ranges)

    def received(value: Value) -> Value:
        if value in inside:
            return inside[value]
        return rebuild(value) if is_free(value) else build.remake(value.op, [inside[value.operands[0]]])[0]

    return [received(value) for value in arguments]


def with_results(graph: Graph, results: Sequence[Value]) -> Graph:
    return Graph(graph.parameters, results, graph.effects)


def with_parameters(graph: Graph, kept: Sequence[int]) -> Graph:
    """`graph` with only the `kept` parameters, which must include all that it reads."""
    if list(kept) == list(range(len(graph.parameters))):
        return graph
    pruned = Graph([graph.parameters[index] for index in kept], graph.results, graph.effects)
    return trace(pruned.parameters, lambda *arguments: inline(pruned, arguments))
