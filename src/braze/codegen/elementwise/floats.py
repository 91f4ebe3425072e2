"""The functions of float32 and float64 that are exact, or that come from the target's library."""

from collections.abc import Callable, Sequence

from braze.codegen.elementwise.emitter import Emitter, library_name
from braze.ir.functions import Fn
from braze.native.builder import Value, constant, element_type

_OPCODES = {Fn.ADD: "fadd", Fn.SUB: "fsub", Fn.MUL: "fmul", Fn.DIV: "fdiv"}
_PREDICATES = {Fn.EQ: "oeq", Fn.NE: "une", Fn.LT: "olt", Fn.LE: "ole"}
_INTRINSICS = {
    Fn.MAX: "maximum",
    Fn.MIN: "minimum",
    Fn.FMA: "fma",
    Fn.FLOOR: "floor",
    Fn.CEIL: "ceil",
    Fn.ROUND_EVEN: "roundeven",
    Fn.SQRT: "sqrt",
}
_LIBRARY = {
    Fn.REM: "fmod",
    Fn.POW: "pow",
    Fn.CBRT: "cbrt",
    Fn.EXP: "exp",
    Fn.EXPM1: "expm1",
    Fn.LOG: "log",
    Fn.LOG1P: "log1p",
    Fn.TANH: "tanh",
    Fn.ERF: "erf",
    Fn.SIN: "sin",
    Fn.COS: "cos",
    Fn.TAN: "tan",
    Fn.ATAN2: "atan2",
}
LIBDEVICE_NAMES = frozenset(
    library_name(name, type, libdevice=True) for name in (*_LIBRARY.values(), "rsqrt") for type in ("float", "double")
)
"""Every function that these rules may call on a GPU without defining it."""


def emit_float(e: Emitter, fn: Fn, operands: Sequence[Value]) -> Value:
    if fn in _OPCODES:
        return e.binary(_OPCODES[fn], *operands)
    if fn in _PREDICATES:
        return e.compare(_PREDICATES[fn], *operands)
    if fn in _INTRINSICS:
        return e.intrinsic(_INTRINSICS[fn], *operands)
    if fn in _LIBRARY:
        return e.library(_LIBRARY[fn], *operands)
    return _RULES[fn](e, *operands)


def _absolute(e: Emitter, x: Value) -> Value:
    """`ptxas` 13.0 forgets that `abs.f32` may give NaN, and folds `abs(x) >= 0` to true.

    It leaves a mask alone, which is written in PTX since LLVM would turn it back into `abs.f32`.
    """
    if not e.has_cuda() or element_type(x.type) != "float":
        return e.abs(x)
    mask = constant("i32", 0x7FFF_FFFF)
    return e.reinterpret(e.each_element_of(lambda bits: e.ptx("and.b32", "i32", bits, mask), e.reinterpret(x)))


def _sign(e: Emitter, x: Value) -> Value:
    return e.select(e.compare("one", x, 0), e.intrinsic("copysign", 1, x), x)


def _round_away(e: Emitter, x: Value) -> Value:
    """Adding a whole half would carry the number just under it up to one."""
    under_half = 0.5 - (2.0**-25 if element_type(x.type) == "float" else 2.0**-54)
    return e.intrinsic("trunc", e.add(x, e.intrinsic("copysign", under_half, x)))


def _rsqrt(e: Emitter, x: Value) -> Value:
    return e.library("rsqrt", x) if e.has_cuda() else e.binary("fdiv", 1, e.intrinsic("sqrt", x))


def logistic(e: Emitter, x: Value, exp: Callable[[Value], Value]) -> Value:
    small = exp(e.neg(e.abs(x)))  # cannot overflow, so the smallest results survive
    return e.binary("fdiv", e.select(e.compare("olt", x, 0), small, 1), e.add(small, 1))


_RULES: dict[Fn, Callable[[Emitter, Value], Value]] = {
    Fn.NEG: Emitter.neg,
    Fn.ABS: _absolute,
    Fn.SIGN: _sign,
    Fn.ROUND_AWAY: _round_away,
    Fn.RSQRT: _rsqrt,
    Fn.LOGISTIC: lambda e, x: logistic(e, x, lambda power: e.library("exp", power)),
}
