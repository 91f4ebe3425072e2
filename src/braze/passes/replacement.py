"""The shape of most passes: find some nodes, at any depth, and build the graph again with others in their place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from braze.ir import build, ops
from braze.ir.graph import Graph, Node, Op, Rebuilt, Rule, Value, make, once_for_each, rebuild

T = TypeVar("T")


def contains(graph: Graph, kinds: Any) -> bool:
    return any(issubclass(kind, kinds) for kind in {type(node.op) for node in graph.all_nodes()})


def find_nodes(graph: Graph, find: Callable[[Node], T | None]) -> dict[Node, T]:
    """What `find` says of each node, in `graph` and the graphs inside it, for which it says anything."""
    return {node: found for node in graph.all_nodes() if (found := find(node))}


def find_with_users(graph: Graph, find: Callable[[Node, Graph], T | None]) -> dict[Node, T]:
    """`find_nodes`, where `find` is also given the graph that holds the node, which knows its users."""
    return {node: found for each in graph.all_graphs() for node in each.nodes if (found := find(node, each))}


def replace_nodes(
    graph: Graph,
    found: Mapping[Node, T],
    replacement: Callable[[Node, T, Rebuilt], Sequence[Value]],
    copy: Callable[[Op, tuple[Value, ...]], Sequence[Value]] = build.remake,
) -> Graph:
    """`replacement` builds the results of each found node, given what was found of it. `copy` builds the others.

    Rebuilding takes time, so a graph that holds no found node stays as it is.
    """

    @once_for_each
    def replaced(old: Graph) -> Graph:
        new = Rebuilt()

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            if node in found:
                return replacement(node, found[node], new)
            return copy(op.map_graphs(replaced) if op.graphs else op, operands)

        return old if found.keys().isdisjoint(old.all_nodes()) else rebuild(old, rule, new)

    return replaced(graph) if found else graph


def rebuild_with_inner(
    graph: Graph, rule: Rule | None, again: Callable[..., Graph], in_loop: bool, new: Rebuilt | None = None
) -> Graph:
    """`rebuild`, for a pass that asks whether its graph is in a loop. `again(inner, in_loop=...)` is that pass.

    Without a rule, a graph whose inner graphs all stay is returned as it is.
    """
    lower = once_for_each(lambda inner, is_loop: again(inner, in_loop=in_loop or is_loop))

    def inner_first(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        op = op.map_graphs(lambda inner: lower(inner, isinstance(node.op, ops.While))) if op.graphs else op
        return rule(node, op, operands) if rule else make(op, *operands)

    inside = ((inner, isinstance(node.op, ops.While)) for node in graph.nodes for inner in node.op.graphs)
    return rebuild(graph, inner_first, new) if rule or any(lower(*each) is not each[0] for each in inside) else graph
