"""How a digit passes through each operation that holds no control flow, backwards and forwards."""

import math

from braze.ir import ops
from braze.ir.expr import linearise
from braze.ir.graph import Node
from braze.ir.indexing import IndexMap, axes
from braze.ir.interning import memoised
from braze.ir.types import Shape
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch.digits import WHOLE, Cut, Digit, point_digit, slice_shape, target_cut

_MOST_COMBINED = 4
"""Elements in the result of a reduction across slices."""


def operand_cuts(node: Node, digit: Digit) -> list[Cut] | None:
    """The slices of the operands that make a slice of the results. None if it has to be cut from the whole."""
    op, operands, shape = node.op, node.operands, node.results[0].shape
    same: Cut = (digit,)
    match op:
        case ops.Elementwise() | ops.Iota() | ops.Undefined():
            return [same] * len(operands)
        case ops.View() | ops.Gather():
            return [target_cut(op.map, digit, operands[0].shape) or WHOLE] + [same] * (len(operands) - 1)
        case ops.Scatter() if point := point_digit(op.map, digit, shape):
            return [same] * len(node.results) + [(point,)] * (len(operands) - len(node.results))
        case ops.Reduce() if point := point_digit(_projection(operands[0].shape, op.axes), digit, shape):
            return [(point,)] * len(node.results) + [WHOLE] * len(node.results)
        case ops.Concatenate():
            pieces = [_resized(digit, shape, operand.shape, op.axis) for operand in operands]
            return [(piece,) for piece in pieces if piece] if all(pieces) else None
        case RowOp() if rows := [row for operand in operands if (row := _same_rows(digit, shape, operand.shape))]:
            return [(row,) for row in rows]
    return None


def result_cut(node: Node, index: int, digit: Digit) -> Cut | None:
    """The slice of the results that reads a slice of operand `index`, and no other slice of it.

    `WHOLE` for a small reduction across the slices, and None if the operation couples them in any other way.
    """
    op, operand, shape = node.op, node.operands[index].shape, node.results[0].shape
    match op:
        case ops.View() | ops.Gather() if index == 0:
            found = point_digit(op.map, digit, operand)
            return (found,) if found else None
        case ops.Reduce():
            cut = target_cut(_projection(operand, op.axes), digit, shape)
            if cut == WHOLE:
                return WHOLE if math.prod(shape) <= _MOST_COMBINED else None
        case ops.Scatter():
            cut = (digit,) if index < len(node.results) else target_cut(op.map, digit, shape)
        case ops.Concatenate():
            found = _resized(digit, operand, shape, op.axis)
            cut = (found,) if found else None
        case RowOp():
            found = _same_rows(digit, operand, shape)
            cut = (found,) if found else None
        case _:
            return (digit,)
    cuts = operand_cuts(node, cut[0]) if cut else None
    return cut if cuts and cuts[index] == (digit,) else None


@memoised
def _projection(shape: Shape, reduced: tuple[int, ...]) -> IndexMap:
    """Maps the elements of a reduction's input to the results that they go into."""
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    return IndexMap(shape, linearise([axes(shape)[axis] for axis in kept], [shape[axis] for axis in kept]))


def _resized(digit: Digit, old: Shape, new: Shape, axis: int) -> Digit | None:
    """The same digit in a shape that differs along one axis."""
    old_span, new_span = math.prod(old[axis:]), math.prod(new[axis:])
    if digit.stride % old_span == 0:
        return digit.at(digit.stride // old_span * new_span)
    fits = old_span % digit.span == new_span % digit.span == 0
    return digit if fits and slice_shape(new, (digit,)) is not None else None


def _same_rows(digit: Digit, old: Shape, new: Shape) -> Digit | None:
    """The same digit in a shape with the same first axis, if it is a digit of that axis."""
    return _resized(digit, old, new, 1) if digit.stride % math.prod(old[1:]) == 0 else None
