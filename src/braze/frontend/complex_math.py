"""Complex functions from real ones, without spurious overflow and with C's special values."""

from collections.abc import Callable
from math import inf

import numpy as np

from braze.frontend.formula import Term, call, where
from braze.ir import build
from braze.ir.functions import Fn
from braze.ir.types import F32, F64, dtype_named

Pair = tuple[Term, Term]
_SATURATED = 20.0  # beyond this, exp(-x) is lost beside exp(x) even in float64


def choose(condition: Term, if_true: tuple[Term | float, Term | float], if_false: Pair) -> Pair:
    return where(condition, if_true[0], if_false[0]), where(condition, if_true[1], if_false[1])


def _is_infinite(x: Term) -> Term:
    return abs(x).equals(inf)


def _is_finite(x: Term) -> Term:
    return Term(build.is_finite(x.value))


def _is_zero(z: Pair) -> Term:
    return z[0].equals(0) & z[1].equals(0)


def _flip_sign(x: Term, by: Term) -> Term:
    """Negates `x` wherever the sign bit of `by` is set."""
    return where(by.bitcast(dtype_named(f"int{8 * by.dtype.itemsize}")) < 0, -x, x)


def _magnitudes(z: Pair) -> Pair:
    """The magnitudes of the larger part and of the smaller."""
    return call(Fn.MAX, abs(z[0]), abs(z[1])), call(Fn.MIN, abs(z[0]), abs(z[1]))


def _squared_ratio(large: Term, small: Term) -> Term:
    ratio = where(large.equals(small), 1, small / large)  # also for two zeros and two infinities
    return ratio * ratio


def _or_infinite(z: Pair, size: Term) -> Term:
    """One infinite part makes a number infinite, even if the other is NaN."""
    return where(_is_infinite(z[0]) | _is_infinite(z[1]), inf, size)


def absolute(z: Pair) -> Term:
    large, small = _magnitudes(z)
    return _or_infinite(z, large * call(Fn.SQRT, 1 + _squared_ratio(large, small)))


def _angle(z: Pair) -> Term:
    return call(Fn.ATAN2, z[1], z[0])


def _add(z: Pair, w: Pair) -> Pair:
    return z[0] + w[0], z[1] + w[1]


def _multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def square(z: Pair) -> Pair:
    a, b = z
    return where(_is_finite(a) & abs(a).equals(abs(b)), 0, (a - b) * (a + b)), 2 * (a * b)


def _headroom(z: Pair) -> Term:
    """A power of two that scales `z` so that a few of its parts can be added."""
    large = _magnitudes(z)[0]
    return where(large > float(np.finfo(large.dtype).max) / 4, 0.25, large.like(1))


def _direction(z: Pair) -> Pair:
    """Which way an infinite number points: 1 for an infinite part and 0 for another, with their signs."""
    a, b = (_flip_sign(_is_infinite(part).converted(part.dtype), part) for part in z)
    return a, b


def _divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, which divides through by the larger part of `w`."""
    above, below = _headroom(z), _headroom(w)
    upright = abs(w[0]) >= abs(w[1])
    a, b = (part * above for part in choose(upright, z, (z[1], -z[0])))
    c, d = (part * below for part in choose(upright, w, (w[1], -w[0])))
    ratio, rescale = d / c, below / above
    size = c + d * ratio
    quotient = (a + b * ratio) / size * rescale, (b - a * ratio) / size * rescale

    z_finite, w_finite = (_is_finite(x) & _is_finite(y) for x, y in (z, w))
    z_infinite, w_infinite = (_is_infinite(x) | _is_infinite(y) for x, y in (z, w))
    x, y = _multiply(choose(z_infinite, _direction(z), z), choose(w_infinite, _direction((w[0], -w[1])), (w[0], -w[1])))
    pole = _flip_sign(size.like(inf), w[0])
    limit = choose(z_infinite & w_finite, (x * inf, y * inf), quotient)
    limit = choose(z_finite & w_infinite, (_flip_sign(x.like(0), x), _flip_sign(y.like(0), y)), limit)
    limit = choose(_is_zero(w), (pole * z[0], pole * z[1]), limit)
    return choose(quotient[0].is_nan & quotient[1].is_nan, limit, quotient)


def _reciprocal(z: Pair) -> Pair:
    return _divide((z[0].like(1), z[0].like(0)), z)


def _sign(z: Pair) -> Pair:
    large = _magnitudes(z)[0]
    a, b = z[0] / large, z[1] / large
    size = where(large.equals(inf), 1, call(Fn.SQRT, a * a + b * b))  # a finite part of an infinity gives zero
    return choose(_is_zero(z), z, (a / size, b / size))


def _times_exp(factor: Term, x: Term) -> Term:
    """factor * exp(x), which may be finite although exp(x) is not."""
    whole, root = call(Fn.EXP, x), call(Fn.EXP, x * 0.25)
    return where(factor.equals(0), factor, where(whole.equals(inf), factor * root * root * root * root, factor * whole))


def _exp(z: Pair) -> Pair:
    a, b = z
    result = _times_exp(call(Fn.COS, b), a), _times_exp(call(Fn.SIN, b), a)
    limit = call(Fn.MAX, a, 0), where(a < 0, 0, b - b)
    return choose(_is_infinite(a) & ~_is_finite(b), limit, result)


def _expm1(z: Pair) -> Pair:
    a, b = z
    real, imag = choose(_is_finite(b), _exp(z), (b - b, b - b))  # C has no such function, and JAX takes no limit here
    half_sine = call(Fn.SIN, b * 0.5)
    return where(abs(a) < 1, call(Fn.EXPM1, a) * call(Fn.COS, b) - 2 * half_sine * half_sine, real - 1), imag


def _half_log1p(linear: Term, x: Term, y: Term) -> Term:
    """log(1 + linear + x² + y²) / 2. The terms may cancel, so what their sum loses to rounding is added back."""
    total, lost = linear, linear.like(0)
    for part in (x, y):
        square = part * part
        before, total = total, total + square
        added = total - before
        lost = lost + call(Fn.FMA, part, part, -square) + ((before - (total - added)) + (square - added))
    return call(Fn.LOG1P, total + lost) * 0.5


def _log(z: Pair) -> Pair:
    large, small = _magnitudes(z)
    far = call(Fn.LOG, large) + call(Fn.LOG1P, _squared_ratio(large, small)) * 0.5
    near_one = (large > 0.5) & (large < 1.5)
    return _or_infinite(z, where(near_one, _half_log1p(large.like(-1), large, small), far)), _angle(z)


def _log1p(z: Pair) -> Pair:
    a, b = z
    real, imag = _log((a + 1, b))
    return where((abs(a) < 0.5) & (abs(b) < 1), _half_log1p(a + a, b, a), real), imag


def _sqrt(z: Pair) -> Pair:
    a, b = z
    limits = np.finfo(a.dtype)
    is_tiny = _magnitudes(z)[0] < float(limits.tiny / limits.eps)
    root_of_scale = where(is_tiny, 1 / float(limits.eps), _headroom(z))
    x, y = (part * (root_of_scale * root_of_scale) for part in z)
    major = call(Fn.SQRT, (abs(x) + absolute((x, y))) * 0.5) / root_of_scale
    minor = where(major.equals(0), 0, abs(b) / (major + major))
    real, imag = choose(_is_infinite(b), (inf, inf), choose(a < 0, (minor, major), (major, minor)))
    return real, _flip_sign(imag, b)


def _polar(size: Term, angle: Term) -> Pair:
    return size * call(Fn.COS, angle), where(angle.equals(0), angle, size * call(Fn.SIN, angle))


def _cbrt(z: Pair) -> Pair:
    scale = _headroom(z)
    return _polar(call(Fn.CBRT, absolute((z[0] * scale, z[1] * scale))) / call(Fn.CBRT, scale), _angle(z) / 3)


def _power(z: Pair, w: Pair) -> Pair:
    if z[0].dtype == F32:  # the exponent multiplies every error in the angle
        real, imaginary = _power(*((x.converted(F64), y.converted(F64)) for x, y in (z, w)))
        return real.converted(F32), imaginary.converted(F32)
    (log_size, angle), (c, d) = _log(z), w
    turn = c * angle + where(d.equals(0), 0, d * log_size)
    # The real power is the more accurate, but either factor may leave the range alone.
    size = call(Fn.POW, absolute(z), c) * call(Fn.EXP, -(d * angle))
    result = choose((size > 0) & (size < inf), _polar(size, turn), _exp((c * log_size - d * angle, turn)))
    return choose(_is_zero(w) | _is_zero((z[0] - 1, z[1])), (1, 0), result)


def _times_cosh_and_sinh(for_cosh: Term, for_sinh: Term, x: Term) -> Pair:
    size = abs(x)
    grown = call(Fn.EXPM1, size)
    near = for_cosh * ((grown + 1 + 1 / (grown + 1)) * 0.5), for_sinh * ((grown + grown / (grown + 1)) * 0.5)
    even, odd = choose(size < _SATURATED, near, (_times_exp(for_cosh * 0.5, size), _times_exp(for_sinh * 0.5, size)))
    return even, _flip_sign(where(x.equals(0) & for_sinh.is_nan, 0, odd), x)


def _real_cosine(z: Pair) -> Term:
    """An infinite imaginary part makes the sine and cosine infinite, whatever the real part is."""
    return where(_is_infinite(z[1]) & ~_is_finite(z[0]), 1, call(Fn.COS, z[0]))


def _sin(z: Pair) -> Pair:
    return _times_cosh_and_sinh(call(Fn.SIN, z[0]), _real_cosine(z), z[1])


def _cos(z: Pair) -> Pair:
    return _times_cosh_and_sinh(_real_cosine(z), -call(Fn.SIN, z[0]), z[1])


def _tanh(z: Pair) -> Pair:
    """Kahan's formula."""
    a, b = z
    cosh, sinh = _times_cosh_and_sinh(a.like(1), a.like(1), a)
    tangent = call(Fn.TAN, b)
    secant_squared = 1 + tangent * tangent
    size = 1 + secant_squared * sinh * sinh
    fading = where(_is_infinite(a) & ~_is_finite(b), 0, 4 * tangent / secant_squared * call(Fn.EXP, -2 * abs(a)))
    far = where(_is_finite(b) | _is_infinite(a), call(Fn.SIGN, a), b - b), fading
    real, imag = choose(abs(a) > _SATURATED, far, (secant_squared * cosh * sinh / size, tangent / size))
    return where(a.equals(0), a, real), where(b.equals(0), b, imag)


def _tan(z: Pair) -> Pair:
    imag, real = _tanh((z[1], z[0]))
    return real, imag


def _logistic(z: Pair) -> Pair:
    a, b = _exp((-z[0], -z[1]))
    return _reciprocal((a + 1, b))


def _atan2(y: Pair, x: Pair) -> Pair:
    """-i log((x + iy) / sqrt(x² + y²))"""
    a, b = _log(_divide((x[0] - y[1], x[1] + y[0]), _sqrt(_add(_multiply(x, x), _multiply(y, y)))))
    return b, -a


def _ordered(last: Fn) -> Callable[[Pair, Pair], Term]:
    """Complex numbers are ordered by their real parts first."""
    return lambda z, w: (z[0] < w[0]) | (z[0].equals(w[0]) & call(last, z[1], w[1]))


FUNCTIONS: dict[Fn, Callable[..., Pair | Term]] = {
    Fn.NEG: lambda z: (-z[0], -z[1]),
    Fn.ABS: absolute,
    Fn.SIGN: _sign,
    Fn.ADD: _add,
    Fn.SUB: lambda z, w: (z[0] - w[0], z[1] - w[1]),
    Fn.MUL: _multiply,
    Fn.DIV: _divide,
    Fn.POW: _power,
    Fn.MAX: lambda z, w: choose(_ordered(Fn.LE)(w, z), z, w),
    Fn.MIN: lambda z, w: choose(_ordered(Fn.LE)(z, w), z, w),
    Fn.EQ: lambda z, w: z[0].equals(w[0]) & z[1].equals(w[1]),
    Fn.NE: lambda z, w: z[0].differs(w[0]) | z[1].differs(w[1]),
    Fn.LT: _ordered(Fn.LT),
    Fn.LE: _ordered(Fn.LE),
    Fn.SQRT: _sqrt,
    Fn.RSQRT: lambda z: _reciprocal(_sqrt(z)),
    Fn.CBRT: _cbrt,
    Fn.EXP: _exp,
    Fn.EXPM1: _expm1,
    Fn.LOG: _log,
    Fn.LOG1P: _log1p,
    Fn.LOGISTIC: _logistic,
    Fn.TANH: _tanh,
    Fn.SIN: _sin,
    Fn.COS: _cos,
    Fn.TAN: _tan,
    Fn.ATAN2: _atan2,
}
