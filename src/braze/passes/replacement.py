"""Replaces every operation of some types, at any depth."""

from collections.abc import Callable, Sequence
from typing import Any

from braze.ir import build
from braze.ir.graph import Graph, Node, Op, Value, rewrite


def contains(graph: Graph, kinds: Any) -> bool:
    return any(isinstance(node.op, kinds) for node in graph.all_nodes())


def replace_ops(graph: Graph, kinds: Any, replacement: Callable[..., Sequence[Value]]) -> Graph:
    """`replacement` takes the op and its operands. A graph without such ops is returned as it is."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return replacement(op, *operands) if isinstance(op, kinds) else build.remake(op, operands)

    return rewrite(graph, lambda old: rule) if contains(graph, kinds) else graph
