"""Questions about the scalar function of a sweep: what its values vary with, and what it needs and costs."""

from collections.abc import Iterable, Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_

from braze.cost.tensor_cores import Work
from braze.ir import build, ops
from braze.ir.expr import Var
from braze.ir.graph import Graph, Value, inline, trace
from braze.passes.contractions.ops import Pivot
from braze.passes.patterns import parameters_read


class Varies(Flag):
    NEVER = 0
    ROWS = auto()
    COLUMNS = auto()
    LOADED = auto()
    """It depends on a side that is in memory."""
    MULTIPLIED = auto()
    """It depends on a transient."""
    BOTH = ROWS | COLUMNS


def side_variation(base: Value, variables: frozenset[Var], rows: Iterable[Var], columns: Iterable[Var]) -> Varies:
    """What a side varies with, if it reads `base` at a position with these variables."""
    causes = {
        Varies.ROWS: not variables.isdisjoint(rows),
        Varies.COLUMNS: not variables.isdisjoint(columns),
        Varies.LOADED: not isinstance(base.op, ops.Iota),
    }
    return reduce(or_, (cause for cause, holds in causes.items() if holds), Varies.NEVER)


def variation(function: Graph, sides: Sequence[Varies]) -> dict[Value, Varies]:
    transients = [Varies.BOTH | Varies.MULTIPLIED] * (len(function.parameters) - len(sides))
    found = dict(zip(function.parameters, [*transients, *sides]))
    for node in function.nodes:
        inherited = reduce(or_, map(found.__getitem__, node.operands), Varies.NEVER)
        found.setdefault(node.results[0], inherited & ~Varies.COLUMNS if isinstance(node.op, Pivot) else inherited)
    return found


def staged_values(function: Graph, varies: dict[Value, Varies]) -> list[Value]:
    """The values that are loaded and computed once for each column, and not by every warp."""
    by_column = {value: None for value, causes in varies.items() if causes == Varies.COLUMNS | Varies.LOADED}
    return [
        value
        for value in by_column
        if any(not user or user.results[0] not in by_column for user in function.users[value])
    ]


def with_function(work: Work, function: Graph, sides: Sequence[Varies]) -> Work:
    varies = variation(function, sides)
    each = (node.op for node in function.nodes if Varies.BOTH in varies[node.results[0]])
    cost = sum(min(op.fn.cost, 3) if op.narrow else op.fn.cost for op in each if isinstance(op, ops.Elementwise))
    streamed = (value for value in function.parameters if varies[value] == Varies.BOTH | Varies.LOADED)
    return work._replace(
        cost=cost + len(function.results) // 2,
        staged_bytes=sum(value.dtype.itemsize for value in staged_values(function, varies)),
        side_bytes=sum(max(value.dtype.itemsize, 2) for value in streamed if value.dtype.itemsize > 1),
    )


def part_of(function: Graph, wanted: Sequence[Value]) -> tuple[Graph, list[int]]:
    """The function that gives some of its values, and the numbers of the parameters that this keeps."""
    kept = sorted(parameters_read([value.node for value in wanted], set()))

    def computed(*given: Value) -> list[Value]:
        arguments = dict(zip(kept, given))
        every = [arguments.get(index) or build.undefined(old.type) for index, old in enumerate(function.parameters)]
        return inline(Graph(function.parameters, wanted), every)

    return trace([function.parameters[index].type for index in kept], computed), kept
