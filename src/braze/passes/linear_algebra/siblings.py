"""Runs small transforms side by side in one launch, if they are alike and none needs another.

    a = transformlines x; b = transformlines y     =>      a, b = transformlines x, y

A spectral solver transforms several fields in each stage, and one alone does not fill the GPU.
"""

from collections import defaultdict
from collections.abc import Sequence

from braze.ir import build
from braze.ir.graph import Graph, Node, Op, Parameter, Value, make, once_for_each, set_source, trace
from braze.passes.linear_algebra.fourier import TransformLines
from braze.passes.replacement import contains

_MOST_BYTES, _MOST_SIBLINGS = 1 << 25, 8
"""The limits on one launch. All its results are held at once."""


def _levels(graph: Graph) -> dict[Node, int]:
    """A transform has an odd level, above all that it needs. What follows it has the next even one."""
    levels: dict[Node, int] = {}
    for node in graph.nodes:
        highest = max((levels[operand.node] for operand in node.operands), default=0)
        levels[node] = highest + highest % 2 + isinstance(node.op, TransformLines)
    return levels


def _families(graph: Graph, levels: dict[Node, int]) -> dict[Node, list[Node]]:
    alike: dict[object, list[Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if isinstance(node.op, TransformLines)):
        alike[node.op, node.operands[0].type, levels[node]].append(node)
    families: dict[Node, list[Node]] = {}
    for nodes in alike.values():
        size = min(max(_MOST_BYTES // nodes[0].results[0].type.nbytes, 1), _MOST_SIBLINGS)
        for family in (nodes[start : start + size] for start in range(0, len(nodes), size)):
            families |= dict.fromkeys(family, family)
    return families


def _order(graph: Graph, levels: dict[Node, int], families: dict[Node, list[Node]]) -> list[Node]:
    """As the program has it, but a family comes where its first member did, after all that it needs."""
    places = {node: node.serial for node in graph.nodes}
    for node in sorted(graph.nodes, key=lambda node: (levels[node], node.serial), reverse=True):
        places[node] = min(places[member] for member in families.get(node, [node]))
        for operand in node.operands:
            places[operand.node] = min(places[operand.node], places[node])
    return sorted(graph.nodes, key=lambda node: (places[node], levels[node], node.serial))


def join_siblings(graph: Graph) -> Graph:
    if not contains(graph, TransformLines):
        return graph
    families = _families(graph, levels := _levels(graph))
    order, joined = _order(graph, levels, families), once_for_each(join_siblings)
    if tuple(node for node in order if node.op.is_effectful) != graph.effects:
        order, families = graph.nodes, {}

    def rebuilt(*parameters: Value) -> Sequence[Value]:
        new = dict(zip(graph.parameters, parameters))
        for node in order:
            if isinstance(node.op, Parameter) or (node in families and node.results[0] in new):
                continue
            set_source(node.source)
            if family := families.get(node):
                operands = [*(part for member in family for part in member.operands[:-1]), node.operands[-1]]
                new.update(
                    zip((member.results[0] for member in family), make(node.op, *map(new.__getitem__, operands)))
                )
            else:
                op: Op = node.op.map_graphs(joined)
                new.update(zip(node.results, build.remake(op, [new[operand] for operand in node.operands])))
        return [new[result] for result in graph.results]

    return trace(graph.parameters, rebuilt)
