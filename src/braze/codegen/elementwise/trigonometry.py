"""Sine and cosine of float32: inline for ordinary arguments, and from the target's library for huge ones."""

import math
from collections.abc import Callable

from braze.codegen.elementwise.emitter import Emitter
from braze.codegen.elementwise.primitives import DOUBLE_ROUNDER, ROUNDER
from braze.ir.functions import Fn
from braze.native.builder import Value, mangled, vector_width

_PI_TAIL = 1.2246467991473532e-16  # what math.pi leaves out
_HOST_LIMIT = 2.0**40
"""Up to here two doubles hold enough of pi."""
_WIDE_SINE = (1, -0.16666666626, 0.0083333311031, -0.00019840867551, 2.75253526e-06, -2.388837252e-08)
"""sin(r) / r in r^2, up to r = pi / 2."""

_HALF_PI = (1.5707963, 7.5497894e-08, 5.390303e-15)
"""π/2 as three terms. All are positive, so that taking none of them from negative zero leaves it negative."""
_GPU_LIMIT = 2.0**17
"""Up to here the nearest quarter turn, as float32 finds it, is at most pi / 4 + 0.012 away."""
_SINE = (-0.16666654, 0.0083321, -0.00019506499)
"""(sin(r) - r) / r^3 in r^2, up to that distance."""
_COSINE = (1, -0.5, 0.04166664, -0.001388713, 2.4412086e-05)
"""cos(r) in r^2, likewise."""


def _in_doubles(e: Emitter, x: Value, quarters: int) -> Value:
    """sin(x + phase pi), which is sin(r) or its negative for r = x + (phase - n) pi."""
    x, phase = e.cast("fpext", x, "double"), quarters / 2
    rounded = e.add(e.fma(x, 1 / math.pi, phase), DOUBLE_ROUNDER)
    half_turns = e.sub(e.sub(rounded, DOUBLE_ROUNDER), phase)
    r = e.fma(half_turns, -_PI_TAIL, e.fma(half_turns, -math.pi, x))
    sine = e.reinterpret(e.mul(r, e.polynomial(e.mul(r, r), _WIDE_SINE)))
    sign = e.binary("shl", e.reinterpret(rounded), 63)
    return e.cast("fptrunc", e.reinterpret(e.binary("xor", sine, sign)), "float")


def _in_floats(e: Emitter, x: Value, quarters: int) -> Value:
    """sin(x + quarters pi / 2). The sine and cosine of one argument share all but the last few instructions."""
    rounded = e.fma(x, 2 / math.pi, ROUNDER)
    r, turns = x, e.sub(rounded, ROUNDER)
    for part in _HALF_PI:
        r = e.fma(turns, -part, r)
    square = e.mul(r, r)
    sine = e.fma(e.fma(r, square, 0), e.polynomial(square, _SINE), r)  # adding zero here keeps the sign of sin(-0)
    quadrant = e.add(e.reinterpret(rounded), quarters)
    unsigned = e.select(e.cast("trunc", quadrant, "i1"), e.polynomial(square, _COSINE), sine)
    sign = e.binary("and", e.binary("shl", quadrant, 30), -(2**31))
    return e.reinterpret(e.binary("xor", e.reinterpret(unsigned), sign))


def _periodic(e: Emitter, x: Value, quarters: int, name: str) -> Value:
    """A vector with an element past the limit, or not finite, also calls the library."""
    inline, limit = (_in_floats, _GPU_LIMIT) if e.target.is_gpu else (_in_doubles, _HOST_LIMIT)
    function, result = e.function, e.function.variable(inline(e, x, quarters))
    large = e.compare("uge", e.abs(x), limit)
    reduce = f"llvm.vector.reduce.or.{mangled(large.type)}"
    with function.when(function.call(reduce, "i1", large) if vector_width(x.type) > 1 else large):
        result.set(e.select(large, e.library(name, x), result.get()))
    return result.get()


RULES: dict[Fn, Callable[..., Value]] = {
    Fn.SIN: lambda e, x: _periodic(e, x, 0, "sin"),
    Fn.COS: lambda e, x: _periodic(e, x, 1, "cos"),
}
