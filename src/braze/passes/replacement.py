"""Replaces every operation of some types, at any depth."""

from collections.abc import Callable, Sequence
from typing import Any

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Rule, Value, make, once_for_each, rebuild, rewrite


def contains(graph: Graph, kinds: Any) -> bool:
    return any(isinstance(node.op, kinds) for node in graph.all_nodes())


def replace_ops(graph: Graph, kinds: Any, replacement: Callable[..., Sequence[Value]]) -> Graph:
    """`replacement` takes the op and its operands. A graph without such ops is returned as it is."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return replacement(op, *operands) if isinstance(op, kinds) else build.remake(op, operands)

    return rewrite(graph, lambda old: rule) if contains(graph, kinds) else graph


def rebuild_with_inner(graph: Graph, rule: Rule | None, lowered: Callable[[Graph, bool], Graph]) -> Graph:
    """`rebuild`, with each inner graph `lowered` first, which is told whether that is a loop's.

    Without a rule, a graph whose inner graphs all stay is returned as it is.
    """
    lower = once_for_each(lowered)

    def inner_first(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        op = op.map_graphs(lambda inner: lower(inner, isinstance(node.op, ops.While))) if op.graphs else op
        return rule(node, op, operands) if rule else make(op, *operands)

    inside = ((inner, isinstance(node.op, ops.While)) for node in graph.nodes for inner in node.op.graphs)
    return rebuild(graph, inner_first) if rule or any(lower(*each) is not each[0] for each in inside) else graph
