"""The functions of integers and booleans. No input traps or is undefined."""

from collections.abc import Callable, Sequence
from functools import partial

from braze.codegen.elementwise.emitter import Emitter
from braze.codegen.elementwise.storage import sign_extend, wrap, zero_extend
from braze.ir.functions import Fn
from braze.ir.threefry import threefry
from braze.ir.types import DType, bit_width, kind
from braze.native.builder import Module, Value, constant, element_type

_FALSE = Value("i1", "false")

# Pairs hold the spelling for unsigned and then for signed operands.
_OPCODES = {Fn.ADD: "add", Fn.SUB: "sub", Fn.MUL: "mul", Fn.AND: "and", Fn.OR: "or", Fn.XOR: "xor"}
_PREDICATES = {Fn.EQ: ("eq", "eq"), Fn.NE: ("ne", "ne"), Fn.LT: ("ult", "slt"), Fn.LE: ("ule", "sle")}
_EXTREMES = {Fn.MAX: ("umax", "smax"), Fn.MIN: ("umin", "smin")}


def emit_integer(e: Emitter, fn: Fn, operands: Sequence[Value], dtype: DType) -> Value:
    if fn in _PREDICATES:
        return e.compare(_PREDICATES[fn][_is_signed(dtype)], *operands)
    if fn in _EXTREMES:
        return e.intrinsic(_EXTREMES[fn][_is_signed(dtype)], *operands)
    result = e.binary(_OPCODES[fn], *operands) if fn in _OPCODES else _RULES[fn](e, dtype, *operands)
    return wrap(e.function, result, dtype)


def _is_signed(dtype: DType) -> bool:
    return kind(dtype) == "signed"


def _abs(e: Emitter, dtype: DType, x: Value) -> Value:
    return e.intrinsic("abs", x, _FALSE) if _is_signed(dtype) else x


def _sign(e: Emitter, dtype: DType, x: Value) -> Value:
    return e.intrinsic("smax", e.intrinsic("smin", x, 1), -1) if _is_signed(dtype) else e.intrinsic("umin", x, 1)


def _safe_divisor(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    """One where the division would trap, which also gives the right results for MIN / -1."""
    traps = e.compare("eq", y, 0)
    if _is_signed(dtype):
        overflows = e.binary("and", e.compare("eq", x, -(1 << bit_width(dtype) - 1)), e.compare("eq", y, -1))
        traps = e.binary("or", traps, overflows)
    return e.select(traps, 1, y)


def _divide(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    quotient = e.binary("sdiv" if _is_signed(dtype) else "udiv", x, _safe_divisor(e, dtype, x, y))
    return e.select(e.compare("eq", y, 0), -1, quotient)


def _remainder(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    remainder = e.binary("srem" if _is_signed(dtype) else "urem", x, _safe_divisor(e, dtype, x, y))
    return e.select(e.compare("eq", y, 0), x, remainder)


def _power(e: Emitter, dtype: DType, base: Value, exponent: Value) -> Value:
    power = e.call(_define_power(e.function.module, element_type(base.type)), base, exponent)
    if not _is_signed(dtype):
        return power
    # Only 1 and -1 have whole reciprocals, and for them only the exponent's lowest bit counts.
    vanishes = e.binary("and", e.compare("slt", exponent, 0), e.compare("ne", _abs(e, dtype, base), 1))
    return e.select(vanishes, 0, power)


def _define_power(module: Module, type: str) -> str:
    """The name of a function that raises to an unsigned power by repeated squaring."""
    name = f"braze_power_{type}"
    if name not in module.functions:
        f = module.function(name, type, [type, type], "internal", "nounwind willreturn memory(none)")
        square, exponent, product = map(f.variable, [*f.parameters, constant(type, 1)])
        with f.while_(lambda: f.compare("ne", exponent.get(), 0)):
            product.set(f.mul(product.get(), f.select(f.cast("trunc", exponent.get(), "i1"), square.get(), 1)))
            square.set(f.mul(square.get(), square.get()))
            exponent.set(f.binary("lshr", exponent.get(), 1))
        f.ret(product.get())
    return name


def _shift_in_zeros(e: Emitter, opcode: str, dtype: DType, x: Value, amount: Value) -> Value:
    if bit_width(dtype) == 64 and e.has_cuda():
        # LLVM turns the choice below into PTX's clamping shift, and gives that only the amount's low word.
        amount = e.intrinsic("umin", amount, 64)
    shifted = e.binary(opcode, zero_extend(e.function, x, dtype), amount)
    return e.select(e.compare("ult", amount, bit_width(dtype)), shifted, 0)


def _shift_in_sign(e: Emitter, dtype: DType, x: Value, amount: Value) -> Value:
    return e.binary("ashr", sign_extend(e.function, x, dtype), e.intrinsic("umin", amount, bit_width(dtype) - 1))


def _leading_zeros(e: Emitter, dtype: DType, x: Value) -> Value:
    count = e.intrinsic("ctlz", zero_extend(e.function, x, dtype), _FALSE)
    return e.sub(count, 8 * dtype.itemsize - bit_width(dtype))


def _threefry(e: Emitter, dtype: DType, *words: Value) -> Value:
    halves = threefry(words, e.add, partial(e.binary, "xor"), lambda word, by: e.intrinsic("fshl", word, word, by))
    low, high = (e.cast("zext", half, "i64") for half in halves)
    return e.binary("or", low, e.binary("shl", high, 32))


_RULES: dict[Fn, Callable[..., Value]] = {
    Fn.NEG: lambda e, dtype, x: e.sub(0, x),
    Fn.ABS: _abs,
    Fn.SIGN: _sign,
    Fn.DIV: _divide,
    Fn.REM: _remainder,
    Fn.POW: _power,
    Fn.NOT: lambda e, dtype, x: e.binary("xor", x, -1),
    Fn.SHIFT_LEFT: lambda e, *arguments: _shift_in_zeros(e, "shl", *arguments),
    Fn.SHIFT_RIGHT_LOGICAL: lambda e, *arguments: _shift_in_zeros(e, "lshr", *arguments),
    Fn.SHIFT_RIGHT_ARITHMETIC: _shift_in_sign,
    Fn.POPCOUNT: lambda e, dtype, x: e.intrinsic("ctpop", zero_extend(e.function, x, dtype)),
    Fn.LEADING_ZEROS: _leading_zeros,
    Fn.THREEFRY: _threefry,
}
