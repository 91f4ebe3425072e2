"""What each elementwise function computes, in NumPy: on 64-bit values, then rounded or wrapped once."""

import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from braze.ir.functions import Fn
from braze.ir.threefry import threefry
from braze.ir.types import BOOL, F64, I64, U8, U64, DType, bit_width, is_float, is_integer, kind

Array = np.ndarray
_WIDEST = {"bool": BOOL, "signed": I64, "unsigned": U64, "float": F64}
_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def widen(array: Array) -> Array:
    return array.astype(_WIDEST[kind(array.dtype)], copy=False)


def convert(array: Array, dtype: DType) -> Array:
    wide = widen(array)
    if is_float(array.dtype) and is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        too_large = wide >= float(limits.max + 1)
        inside = np.where(too_large | np.isnan(wide), 0, np.maximum(wide, float(limits.min)))
        widest = _WIDEST[kind(dtype)]
        wide = np.where(too_large, widest.type(limits.max), inside.astype(widest))
    return _narrow(wide, dtype)


def _narrow(wide: Array, dtype: DType) -> Array:
    """Converts as `astype` does, but alike on every processor and with every version of ml_dtypes."""
    if is_float(dtype) and bit_width(dtype) < 8:  # which have no NaN
        wide = np.where(np.isnan(wide), -0.0, wide)
    elif dtype == _POWERS_OF_TWO:  # before 0.7, what is just above the least is rounded up
        wide = np.where((wide > 0) & (wide < 1.5 * 2.0**-127), 2.0**-127, wide)
    return wide.astype(dtype, copy=False)


def _bitcast(array: Array, dtype: DType) -> Array:
    if bit_width(dtype) < 8:
        array = array.view(U8) & (2 ** bit_width(dtype) - 1)
    return array.view(dtype)


def _float_extreme(left: Array, right: Array, largest: bool) -> Array:
    """NumPy leaves the order of the two zeros open."""
    among_equals = np.where(np.signbit(left) == largest, right, left)
    return np.where(left == right, among_equals, (np.maximum if largest else np.minimum)(left, right))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _integer_remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (y == -1), 1, y)))


def _integer_quotient(x: Array, y: Array) -> Array:
    exact = (x - _integer_remainder(x, y)) // np.where((y == 0) | (y == -1), 1, y)
    return np.where(y == 0, ~np.zeros_like(x), np.where(y == -1, -x, exact))


def _integer_power(x: Array, y: Array) -> Array:
    power = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, power)


def _shift_right_arithmetic(bits: Array, amount: Array, width: int) -> Array:
    signed = (bits << (64 - width)).astype(I64) >> (64 - width)
    return signed >> np.minimum(amount, 63).astype(I64)


def _leading_zeros(bits: Array, width: int) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> shift
    return width - np.bitwise_count(bits)


_ON_VALUES: dict[Fn, Callable[..., Array]] = {
    Fn.NEG: np.negative,
    Fn.ABS: np.abs,
    Fn.SIGN: lambda x: np.asarray(np.where(x == 0, x, np.sign(x))),
    Fn.ADD: np.add,
    Fn.SUB: np.subtract,
    Fn.MUL: np.multiply,
    Fn.DIV: np.divide,
    Fn.REM: np.fmod,
    Fn.POW: np.float_power,  # np.power turns a scalar exponent of 0.5 into a square root
    Fn.MAX: lambda x, y: _float_extreme(x, y, largest=True),
    Fn.MIN: lambda x, y: _float_extreme(x, y, largest=False),
    Fn.FMA: lambda x, y, z: x.astype(np.longdouble) * y + z,
    Fn.NOT: np.invert,
    Fn.AND: np.bitwise_and,
    Fn.OR: np.bitwise_or,
    Fn.XOR: np.bitwise_xor,
    Fn.EQ: np.equal,
    Fn.NE: np.not_equal,
    Fn.LT: np.less,
    Fn.LE: np.less_equal,
    Fn.FLOOR: np.floor,
    Fn.CEIL: np.ceil,
    Fn.ROUND_EVEN: np.rint,
    Fn.ROUND_AWAY: _round_away,
    Fn.SQRT: np.sqrt,
    Fn.RSQRT: lambda x: 1 / np.sqrt(x),
    Fn.CBRT: np.cbrt,
    Fn.EXP: np.exp,
    Fn.EXP2: np.exp2,
    Fn.EXPM1: np.expm1,
    Fn.LOG: np.log,
    Fn.LOG1P: np.log1p,
    Fn.LOGISTIC: _logistic,
    Fn.TANH: np.tanh,
    Fn.ERF: np.vectorize(math.erf, otypes=[F64]),
    Fn.SIN: np.sin,
    Fn.COS: np.cos,
    Fn.TAN: np.tan,
    Fn.ATAN2: np.arctan2,
}

_ON_INTEGERS: dict[Fn, Callable[..., Array]] = _ON_VALUES | {
    Fn.DIV: _integer_quotient,
    Fn.REM: _integer_remainder,
    Fn.POW: _integer_power,
    Fn.MAX: np.maximum,
    Fn.MIN: np.minimum,
}

_ON_BITS: dict[Fn, Callable[..., Array]] = {
    Fn.SHIFT_LEFT: lambda bits, amount, width: np.where(amount < width, bits << (amount & 63), 0),
    Fn.SHIFT_RIGHT_LOGICAL: lambda bits, amount, width: np.where(amount < width, bits >> (amount & 63), 0),
    Fn.SHIFT_RIGHT_ARITHMETIC: _shift_right_arithmetic,
    Fn.POPCOUNT: lambda bits, width: np.bitwise_count(bits),
    Fn.LEADING_ZEROS: _leading_zeros,
}
"""These take the operands' bits as unsigned numbers, and the width of the type."""


def compute(fn: Fn, operands: Sequence[Array], dtype: DType) -> Array:
    """Apply `fn` to arrays that broadcast together. NumPy's warnings are the caller's to silence."""
    source = operands[-1].dtype
    if fn is Fn.SELECT:
        return np.where(*operands)
    if fn is Fn.CONVERT:
        return convert(operands[0], dtype)
    if fn is Fn.BITCAST:
        return np.asarray(_bitcast(operands[0], dtype))
    if fn is Fn.THREEFRY:
        low, high = threefry(operands, np.add, np.bitwise_xor, lambda word, by: word << by | word >> 32 - by)
        return np.asarray(low.astype(U64) | high.astype(U64) << 32)
    wide = [widen(operand) for operand in operands]
    if fn in _ON_BITS:
        width = bit_width(source)
        result = _ON_BITS[fn](*[operand.astype(U64) & (2**width - 1) for operand in wide], width)
    else:
        result = (_ON_VALUES if is_float(source) else _ON_INTEGERS)[fn](*wide)
    return _narrow(np.asarray(result), dtype)
