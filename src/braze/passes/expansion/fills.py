"""Gives each in-place update of a constant its own fill, which is cheaper than a copy of a shared one.

z = zeros; scatter z, a; scatter z, b     =>      scatter zeros, a; scatter zeros, b
"""

from collections.abc import Sequence

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Value, make, rewrite


def _updated_fills(node: Node) -> list[int]:
    updated = node.operands[: len(node.results)] if isinstance(node.op, ops.While | ops.Scatter) else ()
    return [i for i, value in enumerate(updated) if value.operands and build.uniform_value(value) is not None]


def separate_fills(graph: Graph) -> Graph:
    """The last pass, since any other would join the fills again."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        own = {i: Node(operands[i].op, operands[i].operands, node.source).results[0] for i in _updated_fills(node)}
        return make(op, *(own.get(index, operand) for index, operand in enumerate(operands)))

    fills = [node.operands[index] for node in graph.all_nodes() for index in _updated_fills(node)]
    return rewrite(graph, lambda _: rule) if len(set(fills)) < len(fills) else graph
