"""Finds how TMA can copy a batch of matrices from where it lies, through any views and gathers."""

from collections.abc import Container
from typing import NamedTuple

from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import ZERO, Expr, Var, linearise
from braze.ir.graph import Value
from braze.ir.indexing import axes, identity_position
from braze.ir.interning import memoised
from braze.ir.sizes import round_up
from braze.ir.types import Shape
from braze.runtime.executable.kernel import LINE_BYTES

ALIGNMENT = 16
"""TMA's addresses and strides are multiples of so many bytes."""
SWIZZLED_LINES = 8
_LONGEST_WINDOW = 1 << 16


class Boxes(NamedTuple):
    """The matrices are cut into equal *windows*, within each of which the elements have constant strides.

    Most are one window. A paged cache has one for each page.
    """

    base: Value
    windows: tuple[int, int]
    """The extents of one along the contiguous axis, and along the other."""
    pitch: int
    start: Expr
    """The position of a window in `base`, in terms of `window_variables`."""
    indices: tuple[Value, ...]
    """The values that `start` looks up."""


def window_variables(batch: int, minor: int, major: int) -> tuple[Var, Var, Var]:
    return Var("batch", batch), Var("minor", minor), Var("major", major)


def source_of(operand: Value, position: Expr, stored: Container[Value] = ()) -> tuple[Access, tuple[Value, ...]]:
    """The element that views and gathers lead to, and the values that their indices come from."""
    found, indices = Access(operand, position), []
    while found.value not in stored and isinstance(found.value.op, ops.View | ops.Gather):
        *starts, found = operand_accesses(*found)
        for start, _ in starts:
            while isinstance(start.op, ops.View):
                start = start.operands[0]
            indices.append(start)
    return found, tuple(indices)


@memoised
def _in_windows(shape: Shape, axis: int, window: int) -> tuple[Expr, Var]:
    """The position of each element when an axis is cut into windows, and the variable that runs within one."""
    point, within = axes(shape), Var("within", window)
    point[axis] = Var("window", shape[axis] // window).expr * window + within.expr
    return linearise(point, shape), within


def _stride(operand: Value, axis: int, window: int, stored: Container[Value]) -> int | None:
    position, within = _in_windows(operand.shape, axis, window)
    return source_of(operand, position, stored)[0].position.stride(within)


def _window(operand: Value, axis: int, unit: int, stored: Container[Value]) -> tuple[int, int] | None:
    """The longest window along an axis, and the stride within it. If there are several, `unit` divides it."""
    extent = operand.shape[axis]
    if (stride := _stride(operand, axis, extent, stored)) is not None:
        return extent, stride
    if extent % unit or _stride(operand, axis, unit, stored) is None:
        return None
    divisors = (window for window in range(min(extent // 2, _LONGEST_WINDOW) // unit * unit, 0, -unit))
    strides = ((window, _stride(operand, axis, window, stored)) for window in divisors if extent % window == 0)
    return next((window, stride) for window, stride in strides if stride is not None)


def find_boxes(operand: Value, minor: int, stored: Container[Value] = ()) -> Boxes | None:
    """`minor` is the axis that is to be contiguous: 1 or 2. The search ends at the values that are `stored`."""
    major, size = 3 - minor, operand.dtype.itemsize
    along = _window(operand, minor, LINE_BYTES // size, stored)
    across = along and _window(operand, major, SWIZZLED_LINES, stored)
    if not along or not across or (along[1] != 1 and along[0] > 1):
        return None
    windows = along[0], across[0]
    pitch = across[1] if windows[1] > 1 else round_up(windows[0], ALIGNMENT // size)
    counts = operand.shape[minor] // windows[0], operand.shape[major] // windows[1]
    batch, *numbers = (variable.expr for variable in window_variables(operand.shape[0], *counts))
    corner = [batch, ZERO, ZERO]
    corner[minor], corner[major] = (number * window for number, window in zip(numbers, windows))
    (base, start), indices = source_of(operand, linearise(corner, operand.shape), stored)
    is_aligned = pitch * size % ALIGNMENT == start.alignment * size % ALIGNMENT == 0
    return Boxes(base, windows, pitch, start, indices) if is_aligned and pitch > 0 else None


def contiguous_axis(operand: Value) -> int:
    """The axis along which the largest array that it is computed from is contiguous."""
    found = source_of(operand, identity_position(operand.shape))[0]
    while isinstance(found.value.op, ops.Elementwise):
        sources = (source_of(each, found.position)[0] for each in found.value.operands)
        found = max(sources, key=lambda access: access.value.type.size)
    return axis_of_unit_stride(found.position, operand.shape)


def axis_of_unit_stride(position: Expr, shape: Shape) -> int:
    """The contiguous axis of a batch of matrices: 1 if only the rows have a stride of one, and otherwise 2."""
    unit_steps = [atom.variables for atom, stride in position.terms if stride == 1]
    _, rows, columns = (axis.variables for axis in axes(shape))
    return 1 if any(rows & variables and not columns & variables for variables in unit_steps) else 2
