"""Reads and makes DLPack capsules."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from braze.ir.capsules import address_in, capsule_name
from braze.ir.types import Shape, TensorType, dtype_named, row_major_strides

_KINDS = ("int", "uint", "float", None, "bfloat", "complex", "bool")
_FLOAT8_KINDS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_WIDTHS = {
    "int": (8, 16, 32, 64),
    "uint": (8, 16, 32, 64),
    "float": (16, 32, 64),
    "bfloat": (16,),
    "complex": (64, 128),
}
_DTYPES = {
    **{(_KINDS.index(kind), bits): dtype_named(f"{kind}{bits}") for kind, widths in _WIDTHS.items() for bits in widths},
    **{(code, 8): dtype_named(f"float8_{kind}") for code, kind in enumerate(_FLOAT8_KINDS, len(_KINDS))},
    (_KINDS.index("bool"), 8): dtype_named("bool"),
}
"""The element types, by DLPack's code and width."""
_CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
"""Where the tensor starts in a capsule, by the capsule's name."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("location", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: object) -> _Tensor:
    name = capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError(f"A capsule named {name!r} is not a DLPack tensor, or has been used already")
    return _Tensor.from_address(address_in(capsule) + _TENSOR_OFFSETS[name])


class _Loan:
    """Another library uses some memory for as long as this lives."""


@dataclass(frozen=True)
class SharedArray:
    """Memory that stays valid for as long as `owner` lives."""

    owner: object
    address: int
    type: TensorType
    strides: Shape | None = None
    """The strides, in elements. None means row-major."""

    @staticmethod
    def lent(address: int, type: TensorType, take_back: Callable[[], object]) -> "SharedArray":
        """`take_back` is called, on any thread, once this and all its capsules are gone."""
        loan = _Loan()
        weakref.finalize(loan, take_back).atexit = False
        return SharedArray(loan, address, type)

    @staticmethod
    def from_capsule(capsule: object) -> "SharedArray":
        """The capsule is left unused, so that its own end frees the tensor."""
        tensor = _tensor_in(capsule)
        if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _DTYPES:
            raise BufferError(
                f"Braze has no type for DLPack's code {tensor.code}, of {tensor.lanes}x{tensor.bits} bits"
            )
        type = TensorType(tuple(tensor.shape[: tensor.rank]), _DTYPES[tensor.code, tensor.bits])
        strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
        return SharedArray(capsule, tensor.data + tensor.byte_offset, type, strides)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.type.shape, self.strides or (), row_major_strides(self.type.shape))
        return not self.type.size or all(extent == 1 or stride == step for extent, stride, step in steps)

    @property
    def span(self) -> "SharedArray":
        """The flat array from its lowest address to its highest. It is not empty."""
        strides = self.strides or row_major_strides(self.type.shape)
        reaches = [(extent - 1) * stride for extent, stride in zip(self.type.shape, strides)]
        start = self.address + sum(min(reach, 0) for reach in reaches) * self.type.dtype.itemsize
        return replace(
            self, address=start, type=TensorType((1 + sum(map(abs, reaches)),), self.type.dtype), strides=None
        )

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Shows it to NumPy as an array of some type of the same width, or as its bytes if it is packed."""
        width, shape = self.type.dtype.itemsize, (self.type.nbytes,) if self.type.is_packed else self.type.shape
        spelled = np.dtype(f"u{width}" if width <= 8 else f"c{width}").str
        strides = None if self.is_dense else tuple(width * stride for stride in self.strides or ())
        return {"version": 3, "shape": shape, "typestr": spelled, "strides": strides, "data": (self.address, False)}

    def capsule(self, location: tuple[int, int]) -> object:
        """NumPy makes it, without touching the memory, and supplies a deleter that any thread may call at any time."""
        if self.type.dtype not in _CODES:
            raise BufferError(f"DLPack cannot describe an array of {self.type.dtype}")
        capsule = np.asarray(self).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.location[:], tensor.code = location, _CODES[self.type.dtype]
        return capsule
