"""Finds the operands of a loop that matter, following each value through the loops and branches inside it.

A carry that an inner branch only replaces or passes on is dead, although the branch as a whole is needed.
"""

from collections.abc import Iterable

from braze.ir import ops
from braze.ir.graph import Graph, Node, Parameter, Value

Path = tuple[Node, ...]
"""The loops and branches that enclose a value, inside the outermost loop. Several of them may share one graph."""


def _effects_read(graphs: Iterable[Graph]) -> list[Value | Node]:
    return [effect for graph in graphs for effect in graph.effects]


def _steering(op: ops.While | ops.Case) -> list[Value | Node]:
    """What its graphs compute even if none of its results is used."""
    return [*(op.condition.results if isinstance(op, ops.While) else ()), *_effects_read(op.graphs)]


def _becoming(op: ops.While | ops.Case, index: int) -> list[Value]:
    """What its graphs compute for one result."""
    return [graph.results[index] for graph in ([op.body] if isinstance(op, ops.While) else op.graphs)]


def live_operands(loop: ops.While, wanted: Iterable[int]) -> set[int]:
    """The indices of those that the condition, an effect or one of the `wanted` results depends on."""
    live = set(wanted)
    pending: list[tuple[Path, Value | Node]] = []
    seen: set[tuple[Path, Value | Node]] = set()

    def need(path: Path, parts: Iterable[Value | Node]) -> None:
        for part in parts:
            if (path, part) not in seen:
                seen.add((path, part))
                pending.append((path, part))

    need((), [*_steering(loop), *(loop.body.results[index] for index in live)])
    while pending:
        path, part = pending.pop()
        op = part.op
        if isinstance(op, Parameter):
            owner = path[-1].op if path else loop
            if isinstance(owner, ops.While) and op.index < len(owner.body.results):
                need(path, _becoming(owner, op.index))
            if path:
                need(path[:-1], [path[-1].operands[op.index + isinstance(owner, ops.Case)]])
            else:
                live.add(op.index)
        elif not isinstance(op, ops.While | ops.Case):
            need(path, part.operands)
        elif isinstance(part, Node):
            need(path, part.operands[: isinstance(op, ops.Case)])
            need((*path, part), _steering(op))
        else:
            need(path, [part.node, *([part.operands[part.index]] if isinstance(op, ops.While) else ())])
            need((*path, part.node), _becoming(op, part.index))
    return live
