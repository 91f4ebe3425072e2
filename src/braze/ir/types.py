"""Element types, which are NumPy dtypes, and tensor types."""

import math
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Literal

import ml_dtypes
import numpy as np

from braze.ir.interning import Record

DType = np.dtype
Shape = tuple[int, ...]
Bounds = tuple[int, int]
"""The lowest and the highest value of some integers."""
Kind = Literal["bool", "signed", "unsigned", "float", "complex"]

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{width}") for width in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{width}") for width in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{width}") for width in (16, 32, 64))
BF16 = np.dtype(ml_dtypes.bfloat16)
C64, C128 = np.dtype(np.complex64), np.dtype(np.complex128)

_KINDS: dict[str, Kind] = {
    "bool": "bool",
    "int": "signed",
    "uint": "unsigned",
    "float": "float",
    "bfloat": "float",
    "complex": "complex",
}


def dtype_named(name: str) -> DType:
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def dtype_name(dtype: DType) -> str:
    """NumPy works `dtype.name` out in Python each time."""
    return dtype.name


@cache
def kind(dtype: DType) -> Kind:
    return next(found for prefix, found in _KINDS.items() if dtype.name.startswith(prefix))


@cache
def is_float(dtype: DType) -> bool:
    return kind(dtype) == "float"


@cache
def is_integer(dtype: DType) -> bool:
    return kind(dtype) in ("signed", "unsigned")


@cache
def is_narrow_float(dtype: DType) -> bool:
    """Whether kernels only store this type, and compute on it in float32."""
    return is_float(dtype) and dtype.itemsize < 4


@cache
def bit_width(dtype: DType) -> int:
    """The bits that carry the value."""
    if is_integer(dtype):
        return ml_dtypes.iinfo(dtype).bits
    if is_float(dtype):
        return ml_dtypes.finfo(dtype).bits
    return 1 if dtype == BOOL else 8 * dtype.itemsize


@cache
def elements_per_byte(dtype: DType) -> int:
    """How many share a byte of a device's memory, as `packing.py` describes. It is 1 for a type that is not packed."""
    return 1 if dtype == BOOL or dtype.itemsize > 1 else 8 // bit_width(dtype)


@cache
def limits(dtype: DType) -> Bounds:
    return (0, 1) if dtype == BOOL else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))


def fits(bounds: Bounds, dtype: DType) -> bool:
    low, high = limits(dtype)
    return low <= bounds[0] and bounds[1] <= high


def component_type(dtype: DType) -> DType:
    """The type of each part of a complex number; any other type is its own component."""
    return {C64: F32, C128: F64}.get(dtype, dtype)


@lru_cache(4096)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def strides_in_order(shape: Shape, order: Shape) -> Shape:
    """The strides of a dense array whose axes lie in `order`, from major to minor."""
    return tuple(math.prod(shape[minor] for minor in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class TensorType(Record):
    """A dense row-major array of static shape."""

    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))  # NumPy's integers would be shared too
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """Its size in a device's memory."""
        return -(-self.unpacked_bytes // elements_per_byte(self.dtype))

    @property
    def unpacked_bytes(self) -> int:
        """Its size in NumPy, in shared memory and in registers, where no elements share a byte."""
        return self.size * self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        return elements_per_byte(self.dtype) > 1

    def transposed(self, order: Shape) -> "TensorType":
        return TensorType(tuple(self.shape[axis] for axis in order), self.dtype)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"


def interleaved_type(type: TensorType) -> TensorType:
    """A type as it lies in memory: a complex one gains a last axis for its parts."""
    return TensorType((*type.shape, 2), component_type(type.dtype)) if kind(type.dtype) == "complex" else type


def unpacked_type(type: TensorType) -> TensorType:
    """Bytes in place of a packed type, one for each element."""
    return TensorType(type.shape, U8) if type.is_packed else type


TOKEN = TensorType((0,), BOOL)
"""A token orders effects and carries no data."""
