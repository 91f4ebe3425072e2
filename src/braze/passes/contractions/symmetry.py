"""Tells which products have a symmetric result, and reads such results in whichever order suits their users.

    %2 = dot %x, (transpose %x)              %2 = tileddot symmetric %x, (transpose %x)
    %3 = dot %2, %2                  =>      %3 = tileddot symmetric %2, (transpose %2)

A symmetric product takes half the tiles, and float32 is multiplied without a transposed copy.
"""

from braze.ir import build, movement, ops
from braze.ir.graph import Value
from braze.passes.contractions.boxes import contiguous_axis
from braze.passes.contractions.ops import TiledDot
from braze.passes.patterns import as_view, without_reshape

_DEEPEST = 6


def are_transposes(left: Value, right: Value) -> bool:
    transposed = movement.transposed(right)
    return left.shape == transposed.shape and as_view(left) == as_view(transposed)


def _order(value: Value, depth: int = _DEEPEST) -> int | None:
    """The order of the symmetric matrices that it consists of, bit for bit. It is zero if all elements are equal."""
    value = without_reshape(value)
    if isinstance(value.op, TiledDot):
        return value.shape[1] if value.op.is_symmetric else None
    if not isinstance(value.op, ops.Elementwise):
        return None if as_view(value)[1].variables else 0
    orders = {_order(operand, depth - 1) for operand in value.operands} - {0} if depth else {None}
    return None if len(orders) > 1 else next(iter(orders), 0)


def along_depth(operand: Value, depth_axis: int) -> Value:
    """The same operand. If it views symmetric matrices, its contiguous axis is the depth."""
    base, position = as_view(operand)
    if contiguous_axis(operand) == depth_axis or not (order := _order(base)):
        return operand
    row, column = position // order % order, position % order
    return build.view_at(base, operand.shape, (position // order**2 * order + column) * order + row)
