"""The exponential of float64 and its relatives, without branches, for `host`, whose libm takes a vector element at a
time.
"""

import math
from collections.abc import Callable

from braze.codegen.elementwise.floats import logistic
from braze.codegen.elementwise.primitives import DOUBLE_ROUNDER, Primitives
from braze.ir.functions import Fn
from braze.native.builder import Value

_LN_2_TAIL = 2.3190468138462996e-17  # what math.log(2) leaves out
_BIAS, _FRACTION_BITS, _OVERFLOWS = 1023, 52, 710
_EXPM1 = tuple(1 / math.factorial(power) for power in range(2, 15))
"""(expm1(r) - r) / r^2, by its series, up to |r| = 0.41."""
_TANH_SPLIT, _TANH_ABOVE, _TANH_BELOW = 0.875, (11486475, 810810, 12870, 44), (34459425, 16216200, 945945, 13860, 45)
"""(x - tanh(x)) / x^3 as a quotient in x^2, up to the split, from nine levels of Lambert's continued fraction."""


def _reduced(p: Primitives, x: Value, bias: int) -> tuple[Value, Value]:
    """For x = n ln 2 + r: expm1(r), and a word with n + bias in its low bits. The r in [-0.29, 0.41] avoids
    cancellation where n is one.
    """
    rounded = p.add(p.fma(x, 1 / math.log(2), -0.085), DOUBLE_ROUNDER + bias)
    n = p.sub(rounded, DOUBLE_ROUNDER + bias)
    r = p.fma(n, -_LN_2_TAIL, p.fma(n, -math.log(2), x))
    return p.fma(p.mul(p.polynomial(r, _EXPM1), r), r, r), p.reinterpret(rounded)


def _power(p: Primitives, biased: Value) -> Value:
    return p.reinterpret(p.binary("shl", biased, _FRACTION_BITS))


def _exp(p: Primitives, x: Value) -> Value:
    """2^n is applied in two halves, since it may be denormal or infinite."""
    excess, exponents = _reduced(p, p.at_most(p.at_least(x, -746), _OVERFLOWS), 2 * _BIAS)
    half = p.binary("lshr", exponents, 1)
    first = _power(p, half)
    return p.mul(p.fma(excess, first, first), _power(p, p.sub(exponents, half)))


def _expm1(p: Primitives, x: Value) -> Value:
    """Computed at half its size, since n may be 1024."""
    excess, exponent = _reduced(p, p.at_most(p.at_least(x, -40), _OVERFLOWS), _BIAS - 1)
    half_power = _power(p, exponent)
    half = p.fma(excess, half_power, p.sub(half_power, 0.5))
    return p.select(p.is_below(x, 2.0**-54), x, p.add(half, half))


def _tanh(p: Primitives, x: Value) -> Value:
    size, square, near = p.abs(x), p.mul(x, x), p.is_below(x, _TANH_SPLIT)
    above = p.select(near, p.mul(p.mul(size, square), p.polynomial(square, _TANH_ABOVE)), 2)
    below = p.select(near, p.polynomial(square, _TANH_BELOW), p.add(_exp(p, p.add(size, size)), 1))
    return p.intrinsic("copysign", p.sub(p.select(near, size, 1), p.binary("fdiv", above, below)), x)


RULES: dict[Fn, Callable[..., Value]] = {
    Fn.EXP: _exp,
    Fn.EXPM1: _expm1,
    Fn.TANH: _tanh,
    Fn.LOGISTIC: lambda p, x: logistic(p, x, lambda power: _exp(p, power)),
}
