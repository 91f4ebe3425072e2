"""Narrow floats to and from float32, by the GPU's own instructions where it has them. Most take two vector elements at
once.
"""

from collections.abc import Callable

from braze.codegen.elementwise import formats
from braze.codegen.elementwise.emitter import Emitter
from braze.ir.types import BF16, F16, DType, dtype_named
from braze.native.builder import Value, constant, vector, vector_width

_HALVES = {F16: ("half", 75), BF16: ("bfloat", 80)}
"""LLVM's type, and the first compute capability that rounds to it."""
_BYTES = {dtype_named("float8_e4m3fn"): "e4m3x2", dtype_named("float8_e5m2"): "e5m2x2"}
_BYTES_CAPABILITY = 89


def widen(e: Emitter, code: Value, dtype: DType) -> Value:
    if dtype == BF16 and e.target.is_gpu and vector_width(code.type) > 1:
        return _in_pairs(e, code, lambda even: _widen_bfloat_pairs(e, even))
    if dtype == F16 and e.has_cuda():
        return e.cast("fpext", e.cast("bitcast", code, "half"), "float")
    if dtype in _BYTES and e.has_cuda(_BYTES_CAPABILITY):
        return _in_pairs(e, code, lambda even: _widen_byte_pairs(e, even, dtype))
    return formats.decode(e, code, dtype)


def narrow(e: Emitter, x: Value, dtype: DType) -> Value:
    if dtype in _HALVES and e.has_cuda(_HALVES[dtype][1]):
        return e.cast("bitcast", e.cast("fptrunc", x, _HALVES[dtype][0]), "i16")
    if dtype in _BYTES and e.has_cuda(_BYTES_CAPABILITY):
        return _in_pairs(e, x, lambda even: _narrow_byte_pairs(e, even, dtype))
    return formats.encode(e, x, dtype)


def _in_pairs(e: Emitter, value: Value, convert: Callable[[Value], Value]) -> Value:
    """A vector of odd length, as a scan down a few rows has, gets a spare element."""
    if (count := vector_width(value.type)) == 1 or count % 2 == 0:
        return convert(value)
    scalars = e.unpack(value)
    return e.function.pack(e.unpack(convert(e.function.pack([*scalars, scalars[-1]])))[:count])


def _widen_bfloat_pairs(e: Emitter, code: Value) -> Value:
    """A shift or a mask of each word; taking the halves apart first would cost twice as much."""
    words = e.unpack(e.regroup(code, vector("i32", vector_width(code.type) // 2)))
    halves = [half for word in words for half in (e.binary("shl", word, 16), e.binary("and", word, -1 << 16))]
    return e.function.pack([e.reinterpret(half) for half in halves])


def _widen_byte_pairs(e: Emitter, code: Value, dtype: DType) -> Value:
    count = vector_width(code.type)
    pairs = e.resize(code, "i16") if count == 1 else e.regroup(code, vector("i16", count // 2))
    words = [e.ptx(f"cvt.rn.f16x2.{_BYTES[dtype]}", "i32", pair) for pair in e.unpack(pairs)]
    halves = [half for word in words for half in e.unpack(e.regroup(word, "<2 x half>"))]
    return e.function.pack([e.cast("fpext", half, "float") for half in halves[:count]])


def _narrow_byte_pairs(e: Emitter, x: Value, dtype: DType) -> Value:
    """The instruction saturates, so a vector element that overflows is moved on to the next code: infinity or NaN."""
    form, count = formats.format_of(dtype), vector_width(x.type)
    overflows = "oge" if form.largest % 2 else "ogt"  # a tie goes to the even code

    def narrow_pair(low: Value, high: Value) -> Value:
        pair = e.ptx(f"cvt.rn.satfinite.{_BYTES[dtype]}.f32", "i16", high, low)
        for element, step in ((low, 1), (high, 1 << 8)):
            pair = e.select(e.compare(overflows, e.abs(element), form.overflow_threshold), e.add(pair, step), pair)
        return pair

    if count == 1:
        return e.resize(narrow_pair(x, constant("float", 0)), "i8")
    scalars = e.unpack(x)
    return e.regroup(e.function.pack(list(map(narrow_pair, scalars[::2], scalars[1::2]))), vector("i8", count))
