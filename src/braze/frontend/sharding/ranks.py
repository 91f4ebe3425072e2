"""Finishes the graph of one device's part."""

from collections.abc import Sequence
from functools import partial

from braze.ir.collective import Collective, Rank
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.ops import Case, While
from braze.ir.types import I32, TensorType

RANK = TensorType((), I32)


def _rule(rank: Value, node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
    if isinstance(op, Rank):
        return [rank]
    if isinstance(op, While | Case) and any(
        isinstance(each.op, Rank | Collective) for graph in op.graphs for each in graph.all_nodes()
    ):
        return make(op.map_graphs(with_rank_parameter), *operands, rank)
    return make(op, *operands)


def with_rank_parameter(graph: Graph) -> Graph:
    """It also drops collectives whose results nothing uses, which is safe since every device drops the same."""
    used = Graph(
        graph.parameters, graph.results, [each for each in graph.effects if not isinstance(each.op, Collective)]
    )
    types = [*(parameter.type for parameter in graph.parameters), RANK]
    return trace(types, lambda *values: inline(used, values[:-1], partial(_rule, values[-1])))
