"""Turns what a caller has, such as an array or an address, into checked memory on the GPU."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from braze.devices.cuda.libraries.cublaslt.problem import SCALARS, Layout, refusal, require
from braze.ir.types import U8, Shape, TensorType, row_major_strides
from braze.runtime.arrays import DeviceArray, borrow
from braze.runtime.device import Device
from braze.runtime.memory.dlpack import SharedArray


@dataclass(frozen=True)
class Buffer:
    """Memory on the GPU."""

    address: int
    nbytes: int
    owner: object = None
    """Kept alive until the work that uses the memory has ended."""


def _borrowed(name: str, value: Any, device: Device, stream: int) -> np.ndarray | SharedArray:
    try:
        return borrow(value, device, stream)
    except (BufferError, TypeError) as error:
        raise refusal(f"{name} cannot be used: {error}") from None


def _strides(array: np.ndarray | SharedArray) -> tuple[TensorType, Shape]:
    """An array in main memory keeps its order when it is uploaded, but not its gaps."""
    if isinstance(array, SharedArray):
        return array.type, array.strides or row_major_strides(array.type.shape)
    type = TensorType(array.shape, array.dtype)
    if array.ndim > 1 and min(array.shape[-2:]) > 1 and array.strides[-2] == array.itemsize:
        return type, (*row_major_strides(array.shape)[:-2], 1, array.shape[-2])
    return type, row_major_strides(array.shape)


def layout_of(name: str, value: Any, device: Device, stream: int) -> Layout:
    """The layout of a matrix, or of a batch of them."""
    if isinstance(value, Layout):
        return value
    type, strides = _strides(_borrowed(name, value, device, stream))
    require(len(type.shape) in (2, 3), f"{name} is {type}, and must have two or three dimensions")
    (batch, rows, columns), (step, down, across) = (1, *type.shape)[-3:], (0, *strides)[-3:]
    if across == 1 or columns == 1:
        return Layout(type.dtype, rows, columns, "row", down if rows > 1 else None, step, batch)
    require(down == 1 or rows == 1, f"{name} has the strides {strides}: its rows or its columns must be contiguous")
    return Layout(type.dtype, rows, columns, "column", across, step, batch)


def _shape(layout: Layout) -> Shape:
    return layout.batch, layout.rows, layout.columns


def _is_packed(layout: Layout) -> bool:
    return layout.nbytes == math.prod(_shape(layout)) * layout.dtype.itemsize


def _steps(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Axes of one element make no difference to memory."""
    return [(extent, stride) for extent, stride in zip(shape, strides) if extent > 1]


def new_output(name: str, layout: Layout, device: Device) -> DeviceArray:
    dense = _steps(_shape(layout), row_major_strides(_shape(layout))) == _steps(_shape(layout), layout.strides)
    require(dense, f"{name} must be given, since it is not dense and row-major")
    matrix = {"amax": (), "bias_gradient": (layout.columns,)}.get(name, (layout.rows, layout.columns))
    return DeviceArray(device, TensorType((layout.batch,) * (layout.batch > 1) + matrix, layout.dtype))


def bind(name: str, value: Any, layout: Layout, device: Device, stream: int, *, written: bool) -> Buffer:
    """A bare integer is a scalar's value, or any other buffer's address. An input in main memory is uploaded."""
    if type(value) is int and (written or name not in SCALARS):
        value = Buffer(value, layout.nbytes)
    if isinstance(value, Buffer):
        require(value.address > 0, f"the address of {name} is null")
        require(value.nbytes >= layout.nbytes, f"{name} has {value.nbytes} bytes, and needs {layout.nbytes}")
        return value
    if isinstance(value, int | float | complex) and not isinstance(value, np.generic):
        require(layout.dtype.kind == "c" or not isinstance(value, complex), f"{name} must be real")
        require(layout.dtype.kind != "i" or isinstance(value, Integral), f"{name} must be an integer")
        value = np.array(value, layout.dtype)
    array = _borrowed(name, value, device, stream)
    (found, strides), wanted = _strides(array), TensorType(_shape(layout)[layout.batch == 1 :], layout.dtype)
    steps, wanted_steps = _steps(found.shape, strides), _steps(_shape(layout), layout.strides)
    same_shape = found.size and [extent for extent, _ in steps] == [extent for extent, _ in wanted_steps]
    require(found.dtype == wanted.dtype and same_shape, f"{name} is {found}, and must be {wanted}")
    if written:
        is_jax = type(value).__module__.startswith("jax")
        require(isinstance(array, SharedArray) and not is_jax, f"{name} is written, so it must be mutable, on the GPU")
    if isinstance(array, np.ndarray):
        memory = np.zeros(layout.nbytes, U8)
        layout.view(memory.data, layout.batch)[...] = array.reshape(_shape(layout))
        uploaded = DeviceArray.holding(device, memory)
        return Buffer(uploaded.address, layout.nbytes, uploaded)
    require(
        steps == wanted_steps, f"{name} has the strides {strides}, and must have {layout.strides[layout.batch == 1 :]}"
    )
    return Buffer(array.address, layout.nbytes, array.owner)


def bind_workspace(value: Any, size: int, device: Device, stream: int) -> Buffer:
    """`value` is memory, or a function from a size to memory, or None for the device's pool."""
    value = value(size) if callable(value) else DeviceArray(device, TensorType((size,), U8)) if value is None else value
    if type(value) is int:
        value = Buffer(value, size)
    elif not isinstance(value, Buffer):
        array = _borrowed("the workspace", value, device, stream)
        if not (isinstance(array, SharedArray) and array.is_dense):
            raise refusal("the workspace must be dense, and on the GPU")
        value = Buffer(array.address, array.type.nbytes, array.owner)
    require(value.address > 0, "the address of the workspace is null")
    require(value.nbytes >= size, f"the workspace has {value.nbytes} bytes, and the algorithm needs {size}")
    return value


def check_overlaps(buffers: Mapping[str, Buffer], layouts: Mapping[str, Layout], written: Collection[str]) -> None:
    """Matrices with gaps may be interleaved, as two halves of one array are."""
    for (one, first), (other, second) in itertools.combinations(buffers.items(), 2):
        if one not in written and other not in written:
            continue
        same_start, a, b = first.address == second.address, layouts[one], layouts[other]
        if same_start and {one, other} == {"c", "d"} and a == b:
            continue
        meet = first.address < second.address + b.nbytes and second.address < first.address + a.nbytes
        require(not (same_start or (meet and _is_packed(a) and _is_packed(b))), f"{one} overlaps {other}")
