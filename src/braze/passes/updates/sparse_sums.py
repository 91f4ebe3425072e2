"""Adds an array that is zero but for one box to a carry, by updating that box alone.

    add carry, (scatter zeros, u)     =>      scatter carry, u, add

The gradient of reading a row in a loop makes this form. As written, each iteration passes over the whole carry.
"""

from collections.abc import Iterator
from dataclasses import replace

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Rebuilt, Value, make
from braze.ir.types import is_float
from braze.passes.expansion.windows import placements, slice_size
from braze.passes.patterns import function_of, is_update, number, without_reshape
from braze.passes.replacement import replace_nodes
from braze.passes.updates.versions import earlier_version

_LARGEST_REWRITTEN_SLICE = 64
"""A kernel can keep a slice of this many elements in registers, but only if no index into it depends on data."""
_LEAST_SAVING = 4


def _is_sparse(value: Value) -> bool:
    """Whether `value` is mostly zeros, with at most one update of each element."""
    value = without_reshape(value)
    if not is_update(value) or number(value.operands[0]) != 0:
        return False
    assert isinstance(value.op, ops.Scatter)
    if value.op.combiner and build.combiner_function(value.op.combiner) is not Fn.ADD:
        return False
    places = placements(value.node)
    is_large = slice_size(value.node, places) > _LARGEST_REWRITTEN_SLICE if places else value.op.unique
    return is_large and _LEAST_SAVING * value.operands[1].type.size <= value.type.size


def _sparse_side(value: Value) -> int | None:
    """Which operand is sparse, if `value` adds a sparse array to another or subtracts it."""
    fn = function_of(value)
    sides = (1, 0) if fn is Fn.ADD else (1,) if fn is Fn.SUB else ()
    return next((side for side in sides if _is_sparse(value.operands[side])), None)


def _sums_in_place(graph: Graph) -> Iterator[tuple[Node, int]]:
    """Yields the sums that lie between a parameter and a result, if nothing on the way passes over the whole array."""
    for value in dict.fromkeys(graph.results):
        sums = []
        while True:
            if (side := _sparse_side(value)) is not None:
                sums.append((value.node, side))
                value = value.operands[1 - side]
            elif isinstance(value.op, ops.While):
                value = value.operands[value.index]
            elif earlier := earlier_version(value):
                value = earlier
            else:
                break
        if isinstance(value.op, Parameter | ops.Case):
            yield from sums


def _as_update(node: Node, side: int, new: Rebuilt) -> list[Value]:
    total, sparse = new[node.operands[1 - side]], without_reshape(node.operands[side])
    assert isinstance(sparse.op, ops.Scatter)
    update, *indices = new.of(sparse.operands[1:])
    if function_of(node.results[0]) is Fn.SUB:
        update = build.apply(Fn.NEG, update)
    adding = replace(sparse.op, combiner=build.combiner(Fn.ADD, total.dtype), unique=True)
    return [movement.reshape(make(adding, movement.reshape(total, sparse.shape), update, *indices)[0], total.shape)]


def add_in_place(graph: Graph, *, floats: bool) -> Graph:
    """With `floats`, a negative zero may stay so, where adding zero would have made it positive."""
    sums = {node: side for node, side in _sums_in_place(graph) if floats or not is_float(node.results[0].dtype)}
    return replace_nodes(graph, sums, _as_update)
