"""How elements are held in registers and in memory.

Floats of 16 bits or fewer are only ever raw bits. Here a type of under eight bits is in a byte of its own: on its
way to memory the spare bits are zeros, on its way back they are ignored, and in registers they extend the value.
"""

import math
from functools import cache

import numpy as np

from braze.ir.types import BOOL, F32, F64, DType, bit_width, kind
from braze.native.builder import Function, Value, constant


@cache
def memory_type(dtype: DType) -> str:
    return {F32: "float", F64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def register_type(dtype: DType) -> str:
    return "i1" if dtype == BOOL else memory_type(dtype)


def from_memory(function: Function, value: Value, dtype: DType) -> Value:
    return function.compare("ne", value, 0) if dtype == BOOL else wrap(function, value, dtype)


def to_memory(function: Function, value: Value, dtype: DType) -> Value:
    return function.cast("zext", value, "i8") if dtype == BOOL else zero_extend(function, value, dtype)


def literal(array: np.ndarray) -> Value:
    """The scalar constant with exactly the bits of a rank-0 array."""
    dtype, type = array.dtype, register_type(array.dtype)
    if dtype in (F32, F64) and not math.isnan(array):
        return constant(type, float(array))
    if kind(dtype) != "float":
        return constant(type, int(array.item()))
    bits = int(array.view(f"u{dtype.itemsize}"))
    if dtype in (F32, F64):  # a detour through a Python float could change the NaN
        return Value(type, f"bitcast (i{bit_width(dtype)} {bits} to {type})")
    return constant(type, bits)


def wrap(function: Function, value: Value, dtype: DType) -> Value:
    """The register form of the element in the low bits of `value`."""
    extend = sign_extend if kind(dtype) == "signed" else zero_extend
    return extend(function, value, dtype)


def zero_extend(function: Function, value: Value, dtype: DType) -> Value:
    width = bit_width(dtype)
    return value if width >= 8 or dtype == BOOL else function.binary("and", value, (1 << width) - 1)


def sign_extend(function: Function, value: Value, dtype: DType) -> Value:
    spare = 8 - bit_width(dtype)
    return value if spare <= 0 else function.binary("ashr", function.binary("shl", value, spare), spare)
