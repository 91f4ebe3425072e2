"""Puts a run of checks behind one test. A *check* is a branch with no results, one of whose two ways does nothing.

    if a: raise_error(x)                     if a or b:
    y = f(x)                       =>            if a: raise_error(x)
    if b: raise_error(y)                         if b: raise_error(y)

A branch between kernels costs several launches, and libraries check their arguments in every stage of a solver.
"""

from collections.abc import Sequence
from itertools import groupby

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make
from braze.ir.types import I32
from braze.passes.replacement import replace_nodes

MOST_KEPT_BYTES = 1 << 20
"""The limit on a check's operands, which must live until the last check of its run."""

_Check = tuple[Op, tuple[Value, ...]]


def _is_check(node: Node) -> bool:
    if not isinstance(node.op, ops.Case) or node.results or len(node.op.branches) != 2:
        return False
    is_small = sum(operand.type.nbytes for operand in node.operands) <= MOST_KEPT_BYTES
    return is_small and not all(branch.effects for branch in node.op.branches)


def _runs(graph: Graph) -> list[list[Node]]:
    runs = (list(run) for are_checks, run in groupby(graph.effects, _is_check) if are_checks)
    return [run for run in runs if len(run) > 1]


def fires(check: Op, index: Value) -> Value:
    """Whether a branch of two ways takes the one that has effects."""
    return build.apply(Fn.EQ if check.graphs[0].effects else Fn.NE, index, 0)


def _behind_one_test(checks: Sequence[_Check]) -> None:
    firing = dict.fromkeys(fires(op, operands[0]) for op, operands in checks)
    index = build.convert(build.apply_in_turn(Fn.OR, firing), I32)
    given = list(dict.fromkeys(operand for _, operands in checks for operand in operands))

    def in_turn(*parameters: Value) -> list[Value]:
        inside = dict(zip(given, parameters))
        for op, operands in checks:
            make(op, *(inside[operand] for operand in operands))
        return []

    build.case(index, [lambda *_: [], in_turn], *given)


def _at_end_of_run(node: Node, run: list[Node], new: Rebuilt) -> Sequence[Value]:
    if node is run[-1]:
        _behind_one_test([(check.op.map_graphs(join_checks), new.of(check.operands)) for check in run])
    return ()


def join_checks(graph: Graph) -> Graph:
    runs = [run for each in graph.all_graphs() for run in _runs(each)] if graph.effects else []
    return replace_nodes(graph, {node: run for run in runs for node in run}, _at_end_of_run)
