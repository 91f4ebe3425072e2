"""States a convolution as a library wants it: one part of an ordinary convolution, with its channels last."""

from collections.abc import Sequence
from dataclasses import replace

from braze.ir import build, movement
from braze.ir.convolution import Convolution, Sweep
from braze.ir.graph import Value, make
from braze.ir.indexing import axes
from braze.ir.sizes import round_up
from braze.ir.types import BF16, F32, DType, Shape, TensorType
from braze.passes.convolution.packing import find_packing
from braze.passes.library import LibraryOp, permits_tf32
from braze.runtime.libraries.convolution import Conv, Unknown
from braze.runtime.libraries.strided import VECTOR_BYTES
from braze.runtime.target import Target

_MOST_WORKSPACE = 32 << 20
"""The engines for channels-last tensors need little: room for the partial sums of a filter's gradient."""
_WORTH_PACKING = 1 << 28
"""With fewer multiplications, the kernels that packing adds take longer than it saves."""


def swap_ends(value: Value, first: int = 0) -> Value:
    """Exchange the axis `first` with the last."""
    order = list(range(len(value.shape)))
    order[first], order[-1] = order[-1], order[first]
    return movement.transpose(value, order)


def _zero_padded(value: Value, amounts: Sequence[tuple[int, int, int]]) -> Value:
    """Pad the axes that follow the first, as far as there are amounts."""
    rest = [(0, 0, 0)] * (len(value.shape) - len(amounts) - 1)
    return movement.pad(value, 0, [(0, 0, 0), *amounts, *rest])


def _resized(value: Value, shape: Shape) -> Value:
    """Cut each axis at its end, or extend it with zeros."""
    amounts = [(0, new - old, 0) for old, new in zip(value.shape, shape, strict=True)]
    return movement.pad(value, 0, amounts)


def _library_type(op: Convolution, operand: DType, work: float, target: Target) -> tuple[DType, bool]:
    """The one type of all three tensors, and whether TF32 is allowed."""
    if operand == op.dtype and operand.itemsize == 2 and (operand != BF16 or target.has_bfloat16_and_tf32):
        return operand, False
    allowed = permits_tf32(op.precision, work)
    return F32, (allowed or operand != F32) and target.has_bfloat16_and_tf32  # TF32 holds any narrow float exactly


def library_convolution(
    op: Convolution, image: Value, kernel: Value, unknown: Unknown, work: float, target: Target
) -> tuple[Value | None, bool]:
    """The result, or None if it reads nothing but padding; and whether it may hold NaNs that do not belong there.

    `work` counts its multiplications.
    """
    (result,) = op.result_types([image.type, kernel.type])
    dtype, tf32 = _library_type(op, image.dtype, work, target)
    image, kernel = build.convert(image, dtype), build.convert(kernel, dtype)
    taps, space = kernel.shape[2:-1], range(2, len(op.sweeps) + 2)
    if unknown != "image":
        image = _zero_padded(image, [(0, 0, sweep.spacing - 1) for sweep in op.sweeps])

    tensors: dict[Unknown, Value]
    if unknown == "output":
        sweeps = [sweep._replace(spacing=1) for sweep in op.sweeps]
        tensors = {"image": image, "filter": kernel, "output": build.undefined(replace(result, dtype=dtype))}
    elif unknown == "image":
        steps = zip(op.sweeps, image.shape[1:], taps)
        sweeps = [Sweep(n, s.spacing, s.dilation, (count - 1) * s.dilation - s.low) for s, n, count in steps]
        weights = swap_ends(movement.reverse(kernel, space), 1)
        tensors = {"image": build.undefined(replace(result, dtype=dtype)), "filter": weights, "output": image}
    else:
        sweeps = [Sweep(count, sweep.dilation, sweep.stride, sweep.low) for sweep, count in zip(op.sweeps, taps)]
        wanted = TensorType((*result.shape[-2:], *result.shape[1:-2], result.shape[0]), dtype)
        cotangent = movement.transpose(kernel, [len(space) + 2, *space, 0, 1])
        tensors = {"image": swap_ends(image), "filter": build.undefined(wanted), "output": cotangent}

    unit = VECTOR_BYTES // dtype.itemsize if tf32 or dtype.itemsize == 2 else 1
    groups, *_, width, channels = shape = tensors["filter"].shape
    is_thin = groups == 1 and 2 * channels <= unit
    if unknown != "image" and is_thin and channels < width * channels <= 2 * unit * sweeps[-1].stride:
        tensors["image"] = _with_taps_as_channels(tensors["image"], sweeps[-1], width)
        tensors["filter"] = movement.reshape(tensors["filter"], (*shape[:-2], 1, width * channels))
        sweeps[-1] = Sweep(sweeps[-1].positions)
    packing = find_packing(tensors, sweeps, unknown) if unit > 1 and work >= _WORTH_PACKING else None
    if packing:
        tensors, sweeps[-1] = packing.pack(tensors, unknown), packing.packed_sweep
    found = _solved(tensors, sweeps, unknown, tf32, unit)
    if found and unknown == "filter":
        found = movement.reshape(packing.unpack_filter(found) if packing else found, shape)
        found = movement.transpose(found, [len(space) + 2, *space, 0, 1])
    found = found and build.convert(movement.reshape(found, result.shape), op.dtype)
    return found, packing is not None and unknown != "filter"


def _edges(sweep: Sweep, extent: int, taps: int) -> tuple[int, int]:
    """The padding before and after the image that gives just these positions; a negative amount cuts."""
    needed = (sweep.positions - 1) * sweep.stride + (taps - 1) * sweep.dilation + 1 - sweep.low - extent
    harmless = range(needed, needed + sweep.stride)
    return sweep.low, next((high for high in (max(sweep.low, 0), 0) if high in harmless), needed)


def _with_taps_as_channels(image: Value, sweep: Sweep, taps: int) -> Value:
    """Give each position along the last spatial axis all that its window covers there. Where there are few
    channels, as in a photograph, tensor cores would otherwise multiply mostly padding.
    """
    *leading, extent, groups, channels = image.shape
    padded = _zero_padded(image, [(0, 0, 0)] * (len(leading) - 1) + [(*_edges(sweep, extent, taps), 0)])
    shape = (*leading, sweep.positions, groups, taps, channels)
    *outer, position, group, tap, channel = axes(shape)
    windows = movement.view(padded, shape, [*outer, position * sweep.stride + tap * sweep.dilation, group, channel])
    return movement.reshape(windows, (*shape[:-2], taps * channels))


def _solved(
    tensors: dict[Unknown, Value], sweeps: Sequence[Sweep], unknown: Unknown, tf32: bool, unit: int
) -> Value | None:
    """Image and output are [batch, *space, group, channel], and the filter is [group, output, *taps, channel].
    Channels are padded to a multiple of `unit`.
    """
    (batch, *space, groups, channels), dtype = tensors["image"].shape, tensors["image"].dtype
    _, outputs, *taps, _ = tensors["filter"].shape
    edges = list(map(_edges, sweeps, space, taps))
    cuts = [(min(low, 0), min(high, 0), 0) for low, high in edges]
    space = [extent + low + high for extent, (low, high, _) in zip(space, cuts)]
    if min(space) < 1:
        return None
    channels, outputs = (round_up(count, unit) for count in (channels, outputs))
    shapes: dict[Unknown, Shape] = {
        "image": (batch, *space, groups, channels),
        "filter": (groups, outputs, *taps, channels),
        "output": (*tensors["output"].shape[:-1], outputs),
    }

    extra = [1] * (len(sweeps) == 1)  # the library has no convolution along one axis
    call = Conv(
        unknown,
        dtype,
        image=(batch, *extra, *space, groups * channels),
        filter=(groups * outputs, *extra, *taps, channels),
        strides=(*extra, *(sweep.stride for sweep in sweeps)),
        dilations=(*extra, *(sweep.dilation for sweep in sweeps)),
        low=(0,) * len(extra) + tuple(max(low, 0) for low, _ in edges),
        high=(0,) * len(extra) + tuple(max(high, 0) for _, high in edges),
        tf32=tf32,
    )
    tensors = tensors | {"image": _zero_padded(tensors["image"], cuts)}
    operands = [_resized(tensors[role], shapes[role]) for role in call.roles[:2]]
    workspace = min(_MOST_WORKSPACE, (1 << 20) + 4 * sum(tensor.span_bytes for tensor in call.tensors))
    op = LibraryOp(call, (TensorType(shapes[unknown], dtype),), workspace_bytes=workspace)
    found = _resized(make(op, *operands)[0], tensors[unknown].shape)
    return _zero_padded(found, [(-low, -high, 0) for low, high, _ in cuts]) if unknown == "image" else found
