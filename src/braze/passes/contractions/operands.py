"""Decides how each operand of a contraction reaches shared memory: from where it lies, from a copy, or computed."""

from collections.abc import Sequence

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Parameter, Value, make
from braze.ir.indexing import axes, identity_position
from braze.ir.types import BF16, F16, F32
from braze.passes.contractions.boxes import ALIGNMENT, contiguous_axis, find_boxes, source_of
from braze.passes.patterns import as_view, function_of
from braze.passes.products.matrix_layouts import is_wasteful_base

_MOST_COST = 12


def minor_axes(operand: Value, depth_axis: int) -> Sequence[int]:
    """The axes that may be contiguous in shared memory, the better first. Only 16-bit types have a choice."""
    natural = contiguous_axis(operand)
    return [depth_axis] if operand.dtype.itemsize != 2 else [natural, 3 - natural]


def is_in_place(operand: Value, depth_axis: int) -> bool:
    """Whether TMA can copy it without any change to the layout of what it views."""
    boxes = next(filter(None, (find_boxes(operand, minor) for minor in minor_axes(operand, depth_axis))), None)
    return bool(boxes and not is_wasteful_base(boxes.base, operand, operand.dtype))


def is_light_conversion(operand: Value) -> bool:
    """Whether it is a little arithmetic on the program's own arrays, as dequantised weights are."""
    pending, cost = [source_of(operand, identity_position(operand.shape))[0].value], 0
    if not isinstance(pending[0].op, ops.Elementwise):
        return False
    while pending and cost <= _MOST_COST:
        value = pending.pop()
        if isinstance(value.op, ops.Elementwise):
            cost += value.op.fn.cost
            pending += value.operands
        elif isinstance(value.op, ops.View | ops.Gather):
            pending.append(value.operands[0])
        elif not isinstance(value.op, Parameter | ops.Constant) and 4 * value.type.size > operand.type.size:
            return False
    return cost <= _MOST_COST


def _on_stored_base(operand: Value) -> Value:
    if isinstance(operand.op, ops.View | ops.Gather):
        return make(operand.op, _on_stored_base(operand.operands[0]), *operand.operands[1:])[0]
    return (
        make(ops.Barrier(), operand)[0]
        if isinstance(operand.op, ops.Elementwise | ops.Iota | ops.Concatenate)
        else operand
    )


def _copied(operand: Value, minor: int) -> Value:
    """A view of a copy whose lines are contiguous along `minor`, and padded so that each is aligned."""
    order = (0, 3 - minor, minor)
    lines, extent = movement.transpose(operand, order), operand.shape[minor]
    (copy,) = make(ops.Barrier(), movement.pad_axis(lines, 2, 0, -extent % (ALIGNMENT // operand.dtype.itemsize)))
    return movement.transpose(movement.slice_axis(copy, 2, range(extent)), order)


def for_tma(operand: Value, depth_axis: int) -> Value:
    """The same matrices, in a form that later passes leave for TMA to copy."""
    if is_in_place(operand, depth_axis):
        return _on_stored_base(operand)
    return _copied(operand, minor_axes(operand, depth_axis)[0])


def worker_clocks(operand: Value) -> float:
    """The time for a vector. A conversion to 16 bits loads whole vectors, and the rest goes element by element."""
    is_converted = isinstance(source_of(operand, identity_position(operand.shape))[0].value.op, ops.Elementwise)
    return 1 / 3 if is_converted and operand.dtype.itemsize == 2 else 4 if operand.dtype.itemsize == 1 else 1


def for_workers(operand: Value) -> Value:
    """The same matrices, with no more work left for the kernel than a light conversion."""
    return operand if is_light_conversion(operand) else _on_stored_base(operand)


def narrow_source(operand: Value) -> Value | None:
    """The array of 16-bit floats that it is a widened view of, if it is one."""
    base = as_view(operand)[0]
    is_widened = base.dtype == F32 and function_of(base) is Fn.CONVERT and base.operands[0].dtype in (BF16, F16)
    return base.operands[0] if is_widened else None


def narrowed(operand: Value) -> Value:
    source = narrow_source(operand)
    return build.view_at(source, operand.shape, as_view(operand)[1]) if source else operand


def for_register_operand(right: Value) -> Value:
    """The right operand for a left one that is in the layout of accumulators."""
    if right.dtype != F32:
        return for_tma(right, 1)
    padded = movement.pad_axis(right, 1, 0, -right.shape[1] % 8)
    batch, term, column = axes(padded.shape)
    return _copied(
        movement.view(padded, padded.shape, [batch, term // 8 * 8 + term % 4 * 2 + term % 8 // 4, column]), 1
    )
