"""Proves that a combiner is associative. A tree has a meaning even if it is not, which a scan would change.

Both groupings of three elements are brought to a normal form: a polynomial, in exact arithmetic. Booleans are
constants, because the proof goes through every case: each value of a flag, and each order of the numbers that are
compared, NaN included. What has no rule is a symbol, equal only to itself. So a proof may be missed, but not made up.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from braze.ir.functions import COMMUTATIVE, Fn
from braze.ir.graph import Graph, Parameter, Value
from braze.ir.types import BOOL, DType, is_float
from braze.passes.patterns import function_of, number
from braze.passes.polynomials import Coefficient, Monomial, Polynomial, constant, plus, power, symbols, times

_MOST_STEPS = 20_000
_LOGADDEXP = "logaddexp"
_SHIFTED_BY_SUMS = (Fn.MAX, Fn.MIN, _LOGADDEXP)
"""The functions of floats for which adding to the result is the same as adding to every operand."""
_COMPARISONS: dict[Fn, Callable[[float, float], bool]] = {
    Fn.EQ: operator.eq,
    Fn.NE: operator.ne,
    Fn.LT: operator.lt,
    Fn.LE: operator.le,
}
_LOGIC: dict[Fn, Callable[..., bool]] = {
    Fn.NOT: operator.not_,
    **dict.fromkeys((Fn.AND, Fn.MIN), operator.and_),
    **dict.fromkeys((Fn.OR, Fn.MAX), operator.or_),
    Fn.XOR: operator.xor,
    **_COMPARISONS,
}

Term = frozenset[tuple[Monomial, Coefficient]]
"""A polynomial that can be hashed."""


class _TooLongError(Exception):
    pass


@dataclass(frozen=True)
class _Join:
    """A function that is known to be associative and commutative, of some terms, each so many times."""

    kind: Fn | str
    members: frozenset[tuple[Term, int]]


def is_associative(combiner: Graph) -> bool:
    pending: list[list[int]] = [[]]
    dtypes, steps = [result.dtype for result in combiner.results], _MOST_STEPS
    while pending:
        case = _Case(pending.pop(), steps)
        a, b, c = ([case.unknown((name, at), dtype) for at, dtype in enumerate(dtypes)] for name in "abc")
        try:
            first, last = case.combined(combiner, a, b), case.combined(combiner, b, c)
            if case.combined(combiner, first, c) != case.combined(combiner, a, last):
                return False
        except _TooLongError:
            return False
        pending, steps = pending + case.alternatives, case.steps
    return True


class _Case:
    """Follows the `given` choices, and then takes the first of each, noting the alternatives."""

    def __init__(self, given: list[int], steps: int) -> None:
        self.steps = steps
        self.alternatives: list[list[int]] = []
        self._given = given
        self._choices: dict[Hashable, int] = {}
        self._ranks: dict[tuple[Term, DType], float] = {}

    def _choose(self, question: Hashable, count: int) -> int:
        made = self._choices
        if question not in made:
            is_new = len(made) >= len(self._given)
            self.alternatives += [[*made.values(), other] for other in range(1, count) if is_new]
            made[question] = 0 if is_new else self._given[len(made)]
        return made[question]

    def _spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise _TooLongError

    def unknown(self, name: Hashable, dtype: DType) -> Polynomial:
        return constant(self._choose(name, 2)) if dtype == BOOL else power(name)

    def combined(self, combiner: Graph, left: Sequence[Polynomial], right: Sequence[Polynomial]) -> list[Polynomial]:
        @cache
        def form(value: Value) -> Polynomial:
            self._spend(1)
            if isinstance(value.op, Parameter):
                return [*left, *right][value.op.index]
            if (fill := number(value)) is not None and math.isfinite(fill):
                return constant(Fraction(fill))
            if pair := _logaddexp_operands(value):
                return _joined(_LOGADDEXP, [form(operand) for operand in pair])
            if function_of(value) is Fn.SELECT:
                return form(value.operands[1 if form(value.operands[0]) else 2])
            return self._applied(value, [form(operand) for operand in value.operands])

        return [form(result) for result in combiner.results]

    def _applied(self, value: Value, operands: Sequence[Polynomial]) -> Polynomial:
        fn, dtype = function_of(value), value.operands[0].dtype if operands else None
        if dtype == BOOL and fn is Fn.CONVERT:
            return operands[0]
        if dtype == BOOL and fn in _LOGIC:
            return constant(int(_LOGIC[fn](*map(bool, operands))))
        match fn:
            case Fn.EQ | Fn.NE | Fn.LT | Fn.LE:
                ranks = [self._rank(operand, value.operands[0].dtype) for operand in operands]
                return constant(int(_COMPARISONS[fn](*ranks)))
            case Fn.ADD:
                return self._sum(*operands) if is_float(value.dtype) else plus(operands[0], operands[1])
            case Fn.SUB:
                return plus(operands[0], operands[1], -1)
            case Fn.NEG:
                return plus({}, operands[0], -1)
            case Fn.MUL:
                self._spend(len(operands[0]) * len(operands[1]))
                return times(operands[0], operands[1])
            case Fn.MAX | Fn.MIN | Fn.AND | Fn.OR | Fn.XOR:
                return _joined(fn, operands)
        return self.unknown((value.op, dtype, *map(_frozen, operands)), value.dtype)

    def _sum(self, left: Polynomial, right: Polynomial) -> Polynomial:
        self._spend(1)
        for one, other in (left, right), (right, left):
            if (join := _as_join(one)) and join.kind in _SHIFTED_BY_SUMS:
                return _joined(join.kind, [self._sum(member, other) for member in _members(join)])
        return plus(left, right)

    def _rank(self, polynomial: Polynomial, dtype: DType) -> float:
        """A stand-in that compares as the number does: level with one that is known, between two, or NaN."""
        if (join := _as_join(polynomial)) and join.kind in (Fn.MAX, Fn.MIN):
            ranks = [self._rank(member, dtype) for member in _members(join)]
            return math.nan if any(map(math.isnan, ranks)) else (max if join.kind is Fn.MAX else min)(ranks)
        key = _frozen(polynomial), dtype
        if key not in self._ranks:
            known = sorted({rank for (_, of), rank in self._ranks.items() if of == dtype and not math.isnan(rank)})
            gaps = [(low + high) / 2 for low, high in zip([0.0, *known], [*known, 1.0])]
            places = known + gaps + [math.nan] * (is_float(dtype) and bool(symbols(polynomial)))
            self._ranks[key] = places[self._choose(key, len(places))]
        return self._ranks[key]


def _frozen(polynomial: Polynomial) -> Term:
    return frozenset(polynomial.items())


def _as_join(polynomial: Polynomial) -> _Join | None:
    return next((each for each in symbols(polynomial) if type(each) is _Join and polynomial == power(each)), None)


def _members(join: _Join) -> list[Polynomial]:
    return [dict(term) for term, count in join.members for _ in range(count)]


def _joined(kind: Fn | str, operands: Sequence[Polynomial]) -> Polynomial:
    members: Counter[Term] = Counter()
    for operand in operands:
        join = _as_join(operand)
        members.update(map(_frozen, _members(join) if join and join.kind == kind else [operand]))
    counts = members if kind in (Fn.XOR, _LOGADDEXP) else dict.fromkeys(members, 1)
    return power(_Join(kind, frozenset(counts.items())))


def _logaddexp_operands(value: Value) -> Sequence[Value] | None:
    """The operands of `jax.numpy.logaddexp`, if `value` is its result."""
    if function_of(value) is Fn.SELECT and function_of(total := value.operands[1]) is Fn.ADD:
        for pair in total.operands, total.operands[::-1]:
            gap = Fn.SUB, *pair
            usual = Fn.ADD, (Fn.MAX, *pair), (Fn.LOG1P, (Fn.EXP, (Fn.NEG, (Fn.ABS, gap))))
            if _computes(value, (Fn.SELECT, (Fn.NE, gap, gap), total, usual)):
                return pair
    return None


def _computes(value: Value, formula: Value | tuple) -> bool:
    """A formula is a value, or a function and the formulas of its operands."""
    if isinstance(formula, Value):
        return value is formula
    fn, *operands = formula
    orders = [operands, operands[::-1]] if fn in COMMUTATIVE else [operands]
    return function_of(value) is fn and any(all(map(_computes, value.operands, order)) for order in orders)
