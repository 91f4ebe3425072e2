"""The elementwise functions, with the kinds of type that each accepts.

Each has the meaning that the StableHLO specification gives it. Where that is silent they follow XLA:
integer x / 0 is -1 and x % 0 is x, MIN / -1 is MIN, a shift by the width or more shifts every bit
out, and a float converts to an integer with saturation, NaN becoming 0.
"""

from enum import Enum

from braze.ir.types import BOOL, U64, DType, Kind

_INTEGER: frozenset[Kind] = frozenset({"signed", "unsigned"})
_BITS: frozenset[Kind] = _INTEGER | {"bool"}
_FLOAT: frozenset[Kind] = frozenset({"float"})
_NUMBER: frozenset[Kind] = _INTEGER | _FLOAT
_ANY: frozenset[Kind] = _BITS | _FLOAT


class Fn(Enum):
    """Members are (name, arity, accepted kinds, rough cost in instructions)."""

    NEG = "neg", 1, _NUMBER, 1
    ABS = "abs", 1, _NUMBER, 1
    SIGN = "sign", 1, _NUMBER, 3
    ADD = "add", 2, _NUMBER, 1
    SUB = "sub", 2, _NUMBER, 1
    MUL = "mul", 2, _NUMBER, 1
    DIV = "div", 2, _NUMBER, 4
    REM = "rem", 2, _NUMBER, 16
    POW = "pow", 2, _NUMBER, 48
    MAX = "max", 2, _NUMBER, 1
    MIN = "min", 2, _NUMBER, 1
    FMA = "fma", 3, _FLOAT, 1

    NOT = "not", 1, _BITS, 1
    AND = "and", 2, _BITS, 1
    OR = "or", 2, _BITS, 1
    XOR = "xor", 2, _BITS, 1
    SHIFT_LEFT = "shift_left", 2, _INTEGER, 1
    SHIFT_RIGHT_LOGICAL = "shift_right_logical", 2, _INTEGER, 1
    SHIFT_RIGHT_ARITHMETIC = "shift_right_arithmetic", 2, _INTEGER, 1
    POPCOUNT = "popcount", 1, _INTEGER, 1
    LEADING_ZEROS = "leading_zeros", 1, _INTEGER, 1
    THREEFRY = "threefry", 4, frozenset({"unsigned"}), 116
    """Takes the uint32 words of a key and of a counter. Returns two as a uint64, with the first in the low half."""

    EQ = "eq", 2, _ANY, 1
    NE = "ne", 2, _ANY, 1
    LT = "lt", 2, _ANY, 1
    LE = "le", 2, _ANY, 1

    FLOOR = "floor", 1, _FLOAT, 1
    CEIL = "ceil", 1, _FLOAT, 1
    ROUND_EVEN = "round_even", 1, _FLOAT, 1
    ROUND_AWAY = "round_away", 1, _FLOAT, 3
    SQRT = "sqrt", 1, _FLOAT, 4
    RSQRT = "rsqrt", 1, _FLOAT, 4
    CBRT = "cbrt", 1, _FLOAT, 16
    EXP = "exp", 1, _FLOAT, 6
    EXP2 = "flushing_exp2", 1, _FLOAT, 2
    """One instruction of a GPU, for float32 alone: a power of two, or zero if that is denormal. No program names it."""
    EXPM1 = "expm1", 1, _FLOAT, 16
    LOG = "log", 1, _FLOAT, 16
    LOG1P = "log1p", 1, _FLOAT, 24
    LOGISTIC = "logistic", 1, _FLOAT, 10
    TANH = "tanh", 1, _FLOAT, 12
    ERF = "erf", 1, _FLOAT, 16
    SIN = "sin", 1, _FLOAT, 32
    COS = "cos", 1, _FLOAT, 32
    TAN = "tan", 1, _FLOAT, 32
    ATAN2 = "atan2", 2, _FLOAT, 32

    SELECT = "select", 3, _ANY, 1
    """Takes a boolean, then the values for true and for false."""
    CONVERT = "convert", 1, _ANY, 1
    BITCAST = "bitcast", 1, _NUMBER, 0
    """Reinterprets the bits as another type of the same width."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and every node is looked up by its op

    def __init__(self, label: str, arity: int, kinds: frozenset[Kind], cost: int) -> None:
        self.label, self.arity, self.kinds, self.cost = label, arity, kinds, cost

    def __repr__(self) -> str:
        return self.label

    def result_type(self, last_operand: DType) -> DType:
        """This holds for every function but the two casts, whose result type is free."""
        return BOOL if self in COMPARISONS else U64 if self is Fn.THREEFRY else last_operand


COMPARISONS = frozenset({Fn.EQ, Fn.NE, Fn.LT, Fn.LE})
CASTS = frozenset({Fn.CONVERT, Fn.BITCAST})
COMMUTATIVE = frozenset({Fn.ADD, Fn.MUL, Fn.MAX, Fn.MIN, Fn.AND, Fn.OR, Fn.XOR, Fn.EQ, Fn.NE})
