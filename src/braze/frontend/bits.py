"""Operations on the representation of numbers."""

from functools import reduce

import ml_dtypes
import numpy as np

from braze.frontend.formula import Term, call, where
from braze.frontend.importer import Instruction, Rules
from braze.frontend.items import Tensor, deinterleaved, interleaved, unstack
from braze.frontend.refusal import Refusal
from braze.ir import build, movement
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axes
from braze.ir.types import BOOL, F32, DType, bit_width, component_type, dtype_named


def bits_type(dtype: DType) -> DType:
    """The unsigned integers of the same width."""
    if bit_width(dtype) == 6:  # there are none
        raise Refusal(f"the bits of {dtype}")
    return dtype_named(f"uint{bit_width(dtype)}")


def _as_unsigned(value: Value) -> Term:
    return Term(value if value.dtype == BOOL else build.bitcast(value, bits_type(value.dtype)))


def _from_low_bits(word: Term, dtype: DType) -> Value:
    if dtype == BOOL:
        return (word & 1).differs(0).value
    return word.converted(bits_type(dtype)).bitcast(dtype).value


def reinterpret(value: Value, dtype: DType) -> Value:
    """The narrower type has a last axis for the pieces of the wider one, least significant first."""
    before, after = bit_width(value.dtype), bit_width(dtype)
    if before == after:
        return build.bitcast(value, dtype)
    if before > after:
        shape = (*value.shape, before // after)
        word = Term(movement.spread(_as_unsigned(value).value, shape))
        return _from_low_bits(word >> Term(build.iota(shape, axes(shape)[-1] * after, word.dtype)), dtype)
    pieces = [_as_unsigned(piece).converted(bits_type(dtype)) for piece in unstack(value)]
    word = reduce(lambda high, low: high << before | low, reversed(pieces))
    return word.bitcast(dtype).value


def _bitcast_convert(op: Instruction, operand: Tensor) -> Tensor:
    dtype = op.type.dtype
    return deinterleaved(reinterpret(interleaved(operand), component_type(dtype)), dtype)


def total_order_key(value: Value) -> Value:
    """Integers that order floats as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    number = Term(value)
    if bit_width(value.dtype) < 8 or value.dtype.name.endswith(("fnuz", "fnu")):  # NaN, if any, has no sign
        number = where(number.is_nan, np.nan, number.converted(F32))
    width = bit_width(number.dtype)
    word = number.bitcast(dtype_named(f"int{width}"))
    return (word ^ (call(Fn.SHIFT_RIGHT_ARITHMETIC, word, width - 1) >> 1)).value


def _reduce_precision(op: Instruction, operand: Value) -> Value:
    own = ml_dtypes.finfo(operand.dtype)
    number = Term(operand if own.bits >= 16 else build.convert(operand, F32))  # smaller formats are irregular
    layout = ml_dtypes.finfo(number.dtype)
    word = original = _as_unsigned(number.value)
    if (mantissa_bits := op.value("mantissa_bits")) < own.nmant:
        dropped = layout.nmant - mantissa_bits
        word = word + ((word >> dropped) & 1) + (2 ** (dropped - 1) - 1)  # to nearest, ties to even
        word = word & (2**layout.bits - 2**dropped)
    if (exponent_bits := op.value("exponent_bits")) < own.nexp:
        bias, reach = 2 ** (layout.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        infinity = (2**layout.nexp - 1) << layout.nmant
        exponent, zero = word & infinity, word & 2 ** (layout.bits - 1)
        word = where(exponent > (bias + reach) << layout.nmant, zero | infinity, word)
        word = where(exponent <= (bias - reach) << layout.nmant, zero, word)
    # Going through the bits even when none is dropped makes a fused chain round to the type here.
    word = word if word is original else where(number.is_nan, original, word)
    return word.bitcast(number.dtype).converted(operand.dtype).value


RULES: Rules = {"stablehlo.bitcast_convert": _bitcast_convert, "stablehlo.reduce_precision": _reduce_precision}
