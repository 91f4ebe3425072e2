"""Calls a Python function on a program's own memory, as `jax.experimental.buffer_callback` asks."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from braze.errors import DeviceError, HandlerError
from braze.ir.foreign import ForeignCall
from braze.ir.types import DType, Shape, TensorType
from braze.runtime.callbacks import failure_of
from braze.runtime.memory.dlpack import SharedArray
from braze.runtime.memory.foreign_access import CPU, CUDA

Function = Callable[[int | None, list["Buffer"]], None]
"""Takes the stream, if the device has one, and the operands followed by the results."""

_functions: WeakValueDictionary[bytes, Function] = WeakValueDictionary()


def token_for(function: Function) -> bytes:
    """What a program knows the function by, for as long as that lives. No other process has the same."""
    _functions[token := secrets.token_hex().encode()] = function
    return token


@dataclass(frozen=True)
class Buffer:
    """It is valid only during the call, and has no stream of its own to wait for."""

    _shared: SharedArray
    _location: tuple[int, int]
    writeable: bool

    @property
    def shape(self) -> Shape:
        return self._shared.type.shape

    @property
    def dtype(self) -> DType:
        return self._shared.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._location[0] != CPU:
            raise TypeError("NumPy cannot view a buffer on a GPU: use its __cuda_array_interface__ or DLPack")
        if self._shared.type.is_packed:
            raise TypeError(f"NumPy cannot view a buffer of {self.dtype}, whose elements share bytes")
        array = (
            np.asarray(self._shared).view(self.dtype) if self._shared.type.size else np.empty(self.shape, self.dtype)
        )
        array.flags.writeable = self.writeable
        return np.array(array, dtype, copy=copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if self._location[0] != CUDA:
            raise AttributeError("Only a buffer on a GPU has __cuda_array_interface__")
        data = self._shared.address, not self.writeable
        return {"version": 2, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._location

    def __dlpack__(self, *, copy: bool | None = None, **_: object) -> object:
        if copy:
            raise BufferError("A callback's buffer can be shared, but not copied")
        return self._shared.capsule(self._location)


class BufferCallback:
    def __init__(self, call: ForeignCall, location: tuple[int, int]) -> None:
        if (function := _functions.get(call.attribute("function"))) is None:
            raise DeviceError("The program has a buffer callback, so it runs only in the process that traced it")
        self._function, self._call, self._location = function, call, location

    def _buffer(self, position: int, type: TensorType, address: int) -> Buffer:
        return Buffer(SharedArray(None, address, type), self._location, position >= len(self._call.operands))

    def run(self, addresses: Sequence[int], stream: int | None = None) -> None:
        types = self._call.operands + self._call.results
        try:
            self._function(stream, list(map(self._buffer, range(len(types)), types, addresses)))
        except Exception as error:
            raise HandlerError(failure_of(error)) from None
