"""Follows one element of a value back to the elements that it is computed from."""

from collections.abc import Iterable
from typing import NamedTuple

from braze.ir import ops
from braze.ir.expr import Expr, Lookup
from braze.ir.graph import Value
from braze.ir.indexing import IndexMap


class Access(NamedTuple):
    """The element of a value at a flat position."""

    value: Value
    position: Expr


def indexed_position(index_map: IndexMap, starts: Iterable[Value], point: Expr) -> Expr:
    """Where a gather or scatter goes from `point`. Each lookup names its value by `repr`."""
    lookups = []
    for start, extent in zip(starts, index_map.starts, strict=True):
        position = point
        while isinstance(op := start.op, ops.View):  # so that a lookup varies only along the axes that its data does
            start, position = start.operands[0], op.map.at(position)
        lookups.append(Lookup(repr(start), position, extent).expr)
    return index_map.at(point, lookups)


def operand_accesses(value: Value, position: Expr) -> list[Access]:
    """The elements that one element of an inlinable value is computed from."""
    op, operands = value.op, value.operands
    if isinstance(op, ops.View):
        return [Access(operands[0], op.map.at(position))]
    if isinstance(op, ops.Gather):
        starts = [Access(start, position) for start in operands[1:]]
        return [*starts, Access(operands[0], indexed_position(op.map, operands[1:], position))]
    return [tuple.__new__(Access, (operand, position)) for operand in operands]  # twice as quick as its constructor
