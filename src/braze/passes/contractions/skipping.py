"""Bounds a sweep to the columns that its mask leaves open, whenever the others add exactly nothing.

Whether they do depends on the data. A fill of -10,000 hides a key only from rows whose other scores are well above
that, and a weight of zero does not hide a value that is NaN. So the program finds the ranges of the sweep's inputs, and
takes them through the function by interval arithmetic. If that proves nothing, the bounds are the whole row.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from braze.cost.tensor_cores import GRANULE
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make, trace
from braze.ir.indexing import axes
from braze.ir.types import BOOL, F32, I32, TensorType, is_float
from braze.passes.contractions.functions import Varies, part_of
from braze.passes.contractions.magnitudes import elements, magnitude, over_all
from braze.passes.contractions.ops import Pivot
from braze.passes.patterns import function_of, number

_MOST_MASK_COST = 16
_VANISHING = -100
"""A fill is at most this, or else it is zero."""


class Mask(NamedTuple):
    condition: Value
    open_if: bool


def _is_sparse(condition: Value, truth: bool) -> bool:
    """Whether it has this truth only where two numbers are equal, as on a diagonal, and so in no whole tile."""
    fn = function_of(condition)
    if fn is Fn.NOT or fn is (Fn.AND if truth else Fn.OR):
        return any(_is_sparse(operand, truth != (fn is Fn.NOT)) for operand in condition.operands)
    return fn is (Fn.EQ if truth else Fn.NE)


def find_mask(function: Graph, varies: dict[Value, Varies]) -> Mask | None:
    """The first cheap choice between a fill and something else, that is made before any product is known."""
    for node in function.nodes:
        if function_of(node.results[0]) is Fn.SELECT and is_float(node.results[0].dtype):
            condition, *branches = node.operands
            fills = [(fill, index) for index, fill in enumerate(map(number, branches)) if fill is not None]
            fill, index = min(fills, default=(1, 0))
            is_early = Varies.COLUMNS in varies[condition] and Varies.MULTIPLIED not in varies[condition]
            is_early = is_early and (Varies.MULTIPLIED in varies[node.results[0]] or fill != 0)
            is_early = is_early and not (fill != 0 and function.users[node.results[0]] == [None])
            if is_early and (fill <= _VANISHING or fill == 0) and not _is_sparse(condition, index == 0):
                steps = (each.op for each in part_of(function, [condition])[0].nodes)
                if sum(op.fn.cost for op in steps if isinstance(op, ops.Elementwise)) <= _MOST_MASK_COST:
                    return Mask(condition, index == 1)
    return None


def _reduced_together(along: int, *operands: tuple[Fn, Value]) -> Sequence[Value]:
    functions = [fn for fn, _ in operands]

    def combine(*both: Value) -> list[Value]:
        return [build.apply(*each) for each in zip(functions, both, both[len(functions) :])]

    op = ops.Reduce((along,), trace([TensorType((), I32)] * 2 * len(functions), combine))
    return make(op, *(value for _, value in operands), *(build.constant(build.identity(fn, I32)) for fn in functions))


def open_columns(is_open: Value, *, empty_rows_are_open: bool) -> Sequence[Value]:
    """For each member of the batch and each granule of rows: the first and the end of the columns that are open in all
    its rows, and then the same of those that are open in any.
    """
    (batch, rows, columns), column = is_open.shape, axes(is_open.shape)[2]
    first, stop, count = _reduced_together(
        2,
        (Fn.MIN, build.select(is_open, build.iota(is_open.shape, column, I32), columns)),
        (Fn.MAX, build.select(is_open, build.iota(is_open.shape, column + 1, I32), 0)),
        (Fn.ADD, build.convert(is_open, I32)),
    )
    has_gaps = build.apply(Fn.NE, build.apply(Fn.ADD, first, count), stop)
    solid = first, build.select(has_gaps, 0, stop)
    if empty_rows_are_open:
        is_empty = build.apply(Fn.EQ, count, 0)
        first, stop = build.select(is_empty, 0, first), build.select(is_empty, columns, stop)

    def by_granule(fn: Fn, bound: Value) -> tuple[Fn, Value]:
        padded = movement.pad_axis(bound, 1, 0, -rows % GRANULE, fill=build.identity(fn, I32))
        return fn, movement.reshape(padded, (batch, padded.shape[1] // GRANULE, GRANULE))

    return _reduced_together(2, *map(by_granule, (Fn.MAX, Fn.MIN, Fn.MIN, Fn.MAX), (*solid, first, stop)))


class Interval(NamedTuple):
    """The bounds on a value, as float32 scalars. A bound that is NaN says that nothing is known."""

    low: Value
    high: Value


def _exactly(value: float) -> Interval:
    return Interval(*[build.constant(value, F32)] * 2)


def _hull(values: Sequence[Value]) -> Interval:
    return Interval(*(build.apply_in_turn(fn, dict.fromkeys(values)) for fn in (Fn.MIN, Fn.MAX)))


def _corners(fn: Fn) -> Callable[[Interval, Interval], Interval]:
    """The rule for the intervals of a function that is monotonic in each operand."""
    return lambda left, right: _hull([build.apply(fn, a, b) for a in left for b in right])


def _rising(fn: Fn) -> Callable[..., Interval]:
    return lambda *operands: Interval(*(build.apply(fn, *ends) for ends in zip(*operands)))


def _negated(operand: Interval) -> Interval:
    return Interval(*(build.apply(Fn.NEG, end) for end in reversed(operand)))


def _divided(dividend: Interval, divisor: Interval) -> Interval:
    is_apart = build.apply(Fn.OR, build.apply(Fn.LT, 0, divisor.low), build.apply(Fn.LT, divisor.high, 0))
    return _corners(Fn.DIV)(dividend, Interval(*(build.select(is_apart, end, math.nan) for end in divisor)))


_RULES: dict[Fn, Callable[..., Interval]] = {
    **{fn: _rising(fn) for fn in (Fn.ADD, Fn.MAX, Fn.MIN, Fn.EXP, Fn.EXP2, Fn.TANH, Fn.LOGISTIC)},
    Fn.NEG: _negated,
    Fn.SUB: lambda left, right: _rising(Fn.ADD)(left, _negated(right)),
    Fn.MUL: _corners(Fn.MUL),
    Fn.DIV: _divided,
    Fn.FMA: lambda left, right, addend: _rising(Fn.ADD)(_corners(Fn.MUL)(left, right), addend),
}


class Proof:
    """Builds the test that a sweep may leave out the elements that its mask closes."""

    def __init__(
        self, function: Graph, mask: Mask, inputs: Sequence[tuple[Value, Value] | Value], caches: Container[Value]
    ) -> None:
        """`inputs` are the operands of each transient, and then the sides."""
        self.mask, self._inputs = mask, dict(zip(function.parameters, inputs, strict=True))
        self._magnitude = partial(magnitude, caches=caches)
        self._known: dict[tuple[Value, bool], Interval] = {}

    def interval(self, value: Value, is_open: bool) -> Interval:
        if (value, is_open) not in self._known:
            self._known[value, is_open] = self._interval(value, is_open)
        return self._known[value, is_open]

    def _interval(self, value: Value, is_open: bool) -> Interval:
        fn, operands = function_of(value), value.operands
        if value.dtype == BOOL:
            is_mask = value is self.mask.condition
            return _exactly(is_open == self.mask.open_if) if is_mask else Interval(_exactly(0).low, _exactly(1).low)
        if (fill := number(value)) is not None:
            return _exactly(fill)
        if isinstance(given := self._inputs.get(value), Value):
            return Interval(*(over_all(fn, elements(given)) for fn in (Fn.MIN, Fn.MAX)))
        if given:  # Twice the bound of the exact product allows for its rounding.
            most = build.apply(Fn.MUL, build.apply(Fn.MUL, *map(self._magnitude, given)), 2 * given[0].shape[2])
            return self._rounded(Interval(build.apply(Fn.NEG, most), most), value)
        if isinstance(value.op, Pivot):  # It ends as the greatest of a row that has an open element.
            return self.interval(operands[0], True)
        if fn is Fn.SELECT and operands[0] is self.mask.condition:
            return self.interval(operands[1 if is_open == self.mask.open_if else 2], is_open)
        if fn is Fn.SELECT:
            return _hull([end for branch in operands[1:] for end in self.interval(branch, is_open)])
        if fn is Fn.CONVERT and is_float(value.dtype):
            return self._rounded(self.interval(operands[0], is_open), value)
        if fn in _RULES and (value.dtype == F32 or fn is Fn.NEG) and is_float(value.dtype):
            return _RULES[fn](*(self.interval(operand, is_open) for operand in operands))
        return _exactly(math.nan)

    def _rounded(self, interval: Interval, like: Value) -> Interval:
        return Interval(*(build.convert(build.convert(end, like.dtype), F32) for end in interval))

    def adds_nothing(self, term: Value, factor: Value | None) -> list[Value]:
        """The tests for a sum of `term`, or of its products with the elements of `factor`."""
        tests = [build.apply(Fn.EQ, end, 0) for end in self.interval(term, False)]
        return tests + ([build.apply(Fn.LT, self._magnitude(factor), np.inf)] if factor else [])

    def is_never_greatest(self, term: Value) -> list[Value]:
        return [build.apply(Fn.LE, self.interval(term, False).high, self.interval(term, True).low)]
