"""The `XLA_FFI_CallFrame` of xla/ffi/api/c_api.h, which gives a handler its buffers and attributes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.errors import UnsupportedError
from braze.ir.foreign import ForeignAttribute, ForeignCall, Numbers
from braze.ir.types import DType, TensorType, dtype_name
from braze.native.records import record

_ELEMENT_CODES = {
    name: code
    for code, name in enumerate(
        """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 - - complex64 bfloat16 token
        complex128 float8_e5m2 float8_e4m3fn int4 uint4 float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int2 uint2
        float8_e4m3 float8_e3m4 int1 uint1 float4_e2m1fn float8_e8m0fnu""".split(),  # noqa: SIM905
        start=1,
    )
}
"""`XLA_FFI_DataType`."""
_BUFFER = 1
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)


def structure(name: str, fields: str) -> Any:
    """Most of the interface's structures start with their own size and a list of extensions."""
    return record(name, f"struct_size extension:pointer {fields}")


Buffer = structure("Buffer", "dtype:int data:pointer rank dimensions:pointer")
_Buffers = structure("Buffers", "count kinds:pointer items:pointer")
_Attributes = structure("Attributes", "count kinds:pointer names:pointer items:pointer")
_Span = record("Span", "data:pointer size")
_Scalar = record("Scalar", "dtype:int data:pointer")
_Array = record("Array", "dtype:int size data:pointer")


class Frame(ctypes.Structure):
    _fields_ = (
        *structure("Head", "api:pointer context:pointer stage:int")._fields_,
        ("operands", _Buffers),
        ("results", _Buffers),
        ("attributes", _Attributes),
        ("future", ctypes.c_void_p),
    )


def sized(layout: Any, *fields: Any) -> Any:
    return layout(ctypes.sizeof(layout), None, *fields)


def _code(dtype: DType) -> int:
    if (code := _ELEMENT_CODES.get(dtype_name(dtype))) is None:
        raise UnsupportedError(f"an FFI call with {dtype}")
    return code


class FrameMemory:
    """A frame for one call, and all that it points to. Only the addresses of its buffers are still to be set."""

    def __init__(self, call: ForeignCall) -> None:
        self._kept: list[Any] = []
        types = call.operands + call.results
        self.buffers = (Buffer * len(types))(*(self._buffer(t, i in call.tokens) for i, t in enumerate(types)))
        addresses = list(map(ctypes.addressof, self.buffers))
        # Handlers insist on this size, which leaves out the last field.
        self.frame = Frame(Frame.future.offset, attributes=self._attributes(call.attributes))
        self.frame.operands = self._buffer_list(addresses[: len(call.operands)])
        self.frame.results = self._buffer_list(addresses[len(call.operands) :])

    def _keep(self, value: Any) -> int:
        self._kept.append(value)
        return value.ctypes.data if isinstance(value, np.ndarray) else ctypes.addressof(value)

    def _array(self, values: Sequence[int], dtype: type = np.int64) -> int:
        return self._keep(np.array(values, dtype))

    def _bytes(self, data: bytes) -> int:
        """They are aligned for any number, and followed by a zero."""
        return self._keep(np.frombuffer(data + b"\0", np.uint8).copy())

    def _span(self, data: bytes) -> int:
        return self._keep(_Span(self._bytes(data), len(data)))

    def _buffer(self, type: TensorType, is_token: bool) -> Any:
        if is_token:
            return sized(Buffer, _ELEMENT_CODES["token"])
        return sized(Buffer, _code(type.dtype), None, len(type.shape), self._array(type.shape))

    def _buffer_list(self, addresses: Sequence[int]) -> Any:
        kinds = self._array([_BUFFER] * len(addresses), np.int32)
        return sized(_Buffers, len(addresses), kinds, self._array(addresses))

    def _attributes(self, attributes: Sequence[ForeignAttribute]) -> Any:
        ordered = sorted(attributes, key=lambda each: each.name)  # handlers search them by bisection
        names = self._array([self._span(each.name.encode()) for each in ordered])
        values = [self._value(each.value) for each in ordered]
        kinds = self._array([kind for kind, _ in values], np.int32)
        return sized(_Attributes, len(ordered), kinds, names, self._array([address for _, address in values]))

    def _value(self, value: bytes | Numbers | Sequence[ForeignAttribute]) -> tuple[int, int]:
        """The kind and the address of an attribute's value."""
        if isinstance(value, bytes):
            return _STRING, self._span(value)
        if not isinstance(value, Numbers):
            return _DICTIONARY, self._keep(self._attributes(value))
        code, data = _code(value.dtype), self._bytes(value.data)
        if value.is_scalar:
            return _SCALAR, self._keep(_Scalar(code, data))
        return _ARRAY, self._keep(_Array(code, len(value.data) // value.dtype.itemsize, data))
