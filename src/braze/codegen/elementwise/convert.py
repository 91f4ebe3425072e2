"""Conversions between any two element types. Each rounds once, to nearest even."""

import ml_dtypes

from braze.codegen.elementwise import packed
from braze.codegen.elementwise.emitter import Emitter
from braze.codegen.elementwise.formats import format_of
from braze.codegen.elementwise.storage import register_type, wrap, zero_extend
from braze.ir.types import BOOL, F32, F64, I32, U32, DType, bit_width, is_float, is_integer, is_narrow_float, kind
from braze.native.builder import Value

_PRECISION = {F32: 24, F64: 53}


def convert(e: Emitter, x: Value, source: DType, result: DType) -> Value:
    if source == result:
        return x
    if is_narrow_float(source):
        return convert(e, packed.widen(e, x, source), F32, result)
    if is_narrow_float(result):
        return packed.narrow(e, _before_narrowing(e, x, source, result), result)
    if result == BOOL:
        return e.compare("une" if is_float(source) else "ne", x, 0)
    type, signed = register_type(result), kind(source) == "signed"
    if is_float(source) and is_float(result):
        return e.cast("fpext" if result == F64 else "fptrunc", x, type)
    if is_float(source):
        return _saturate(e, x, source, result)
    if result == F32 and is_integer(source) and source.itemsize == 1:
        # A GPU converts at an eighth of its usual rate. Set in the mantissa of 2**23, a byte needs no conversion.
        bits, bias = e.resize(zero_extend(e.function, x, source), "i32", False), signed << bit_width(source) - 1
        return e.sub(e.cast("bitcast", e.binary("xor", bits, 0x4B000000 | bias), type), 2.0**23 + bias)
    if is_float(result):
        return e.cast("sitofp" if signed else "uitofp", x, type)
    return wrap(e.function, e.resize(x, type, signed), result)


def _saturate(e: Emitter, x: Value, source: DType, result: DType) -> Value:
    """A float as an integer: towards zero, clamped to its range, and 0 for NaN."""
    limits, signed, type = ml_dtypes.iinfo(result), kind(result) == "signed", register_type(result)
    if limits.bits < 32:
        word = _saturate(e, x, source, I32)
        return e.resize(e.intrinsic("smin", e.intrinsic("smax", word, limits.min), limits.max), type)
    if e.has_cuda() and source == F32 and result in (I32, U32):  # for wider types the GPU does not make NaN 0
        return e.call("llvm.nvvm.f2i.rz" if signed else "llvm.nvvm.f2ui.rz", x, result=type)
    # LLVM's saturating intrinsics mean the same, but go a vector element at a time on x86.
    whole = e.cast("fptosi" if signed else "fptoui", x, type)
    whole = e.select(e.compare("ole", x, limits.min), limits.min, whole)
    whole = e.select(e.compare("oge", x, limits.max + 1), limits.max, whole)
    return e.select(e.is_nan(x), 0, whole)


def _before_narrowing(e: Emitter, x: Value, source: DType, result: DType) -> Value:
    """A float32 that rounds to `result` as x does.

    Rounding to odd, which sets the last bit of whatever is inexact, never makes a false tie for a later rounding.
    """
    if source == F64:
        return _double_to_odd(e, x)
    if source == F32 or min(2 ** bit_width(source), format_of(result).overflow_threshold) <= 2 ** _PRECISION[F32]:
        return convert(e, x, source, F32)
    via = F64 if bit_width(source) == 64 else F32
    return _before_narrowing(e, _integer_to_odd(e, x, source, via), via, result)


def _double_to_odd(e: Emitter, x: Value) -> Value:
    nearest = e.cast("fptrunc", x, "float")
    rounded, exact = e.abs(e.cast("fpext", nearest, "double")), e.abs(x)
    truncated = e.sub(e.reinterpret(nearest), e.resize(e.compare("ogt", rounded, exact), "i32"))
    return e.reinterpret(e.binary("or", truncated, e.resize(e.compare("one", rounded, exact), "i32")))


def _integer_to_odd(e: Emitter, x: Value, source: DType, result: DType) -> Value:
    """Where x is too long for `result`, its lowest bits are gathered into the one above them."""
    low = (1 << bit_width(source) - _PRECISION[result]) - 1
    gathered = e.binary("and", e.binary("or", x, e.add(e.binary("and", x, low), low)), ~low)
    nearest = convert(e, x, source, result)
    return e.select(e.is_below(nearest, 2 ** _PRECISION[result]), nearest, convert(e, gathered, source, result))
