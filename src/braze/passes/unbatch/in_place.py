"""Keeps a slice from copying what is large: it reads such tensors, and updates them, where they lie."""

from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO
from braze.ir.functions import Fn
from braze.ir.graph import Parameter, Value, make
from braze.ir.indexing import IndexMap, start_variables
from braze.passes.patterns import as_view, is_update

LARGEST_COPY = 256
"""Elements."""


def _as_scalar(value: Value) -> Value | None:
    """The one element that fills `value`, if it is a broadcast of one."""
    position = as_view(value)[1]
    return None if position.terms else build.view_at(value, (), ZERO)


def _window(value: Value) -> tuple[IndexMap, list[Value]] | None:
    """If `value` is a large part of a tensor in memory: where it lies, then that tensor and the scalar starts."""
    if not isinstance(value.op, ops.View | ops.Gather) or value.type.size <= LARGEST_COPY:
        return None
    table, *starts = value.operands
    scalars = [scalar for start in starts if (scalar := _as_scalar(start))]
    in_memory = isinstance(table.op, Parameter | ops.Constant)
    return (value.op.map, [table, *scalars]) if in_memory and len(scalars) == len(starts) else None


def read(index_map: IndexMap, table: Value, *starts: Value) -> Value:
    """A View or a Gather, whose starts may be scalars. It looks through a table that is a large window."""
    if window := _window(table):
        inner, (table, *inner_starts) = window
        extents = index_map.starts + inner.starts
        renamed = [variable.expr for variable in start_variables(extents)[len(starts) :]]
        index_map = IndexMap(index_map.shape, inner.at(index_map.position, renamed), extents)
        starts += tuple(inner_starts)
    return movement.read_at(index_map, table, *starts)


class Argument:
    """A value that a loop or a branch reads. For a large window it is given the means to make its own."""

    def __init__(self, value: Value) -> None:
        window = _window(value)
        self._map = window[0] if window else None
        self.parts = window[1] if window else [value]

    def received(self, parts: Sequence[Value]) -> Value:
        return movement.read_at(self._map, *parts) if self._map else parts[0]


def masked_update(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    """A choice between a tensor and its updated self, made by masking the updates instead."""
    for new, old in (if_true, if_false), (if_false, if_true):
        updates = []
        while new is not old and is_update(new):
            updates.append(new.node)
            new = new.operands[0]
        if new is old and updates and (taken := _as_scalar(condition)):
            taken = taken if old is if_false else build.apply(Fn.NOT, taken)
            for node in reversed(updates):
                _, update, mask, *starts = node.operands
                (new,) = make(node.op, new, update, build.apply(Fn.AND, mask, taken), *starts)
            return new
    return None
