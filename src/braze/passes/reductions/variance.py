"""Computes a long sum of squared deviations in the same pass over memory as the mean that they deviate from.

For any pivot p, Σ(x - m)² = Σ(x - p)² - (m - p)(2Σ(x - p) - n(m - p)), and neither sum on the right waits for m.
The subtraction cancels little if p is within the spread of the mean. So p is the median of the means of three
samples, which an outlier in one of them does not move. If it cancels much all the same, a branch takes the sums
again as written. The gradient of a variance has a multiple of Σ(x - m), which the same sums give.

    m = div (sum x), n                  p = median of three means of samples of x
    d = sub x, m                =>      s1, s2 = sum (x - p), sum (x - p)²      # in the same pass as sum x
    v = sum (mul d, d)                  v = case (it cancels much): s2 - (m - p)(2 s1 - n (m - p)), or as written
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, delinearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rule, Value, rewrite
from braze.ir.indexing import axes, axis_variables, identity_position
from braze.ir.types import F32, F64, DType, Shape, TensorType, is_float
from braze.passes.fallback import unless_any
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import function_of, keep_axes, number, reduces_by

_LONGEST_ROW_ON_CHIP, _LONGEST_COLUMN_ON_CHIP = 1 << 14, 1 << 11
_LONGEST_CLUSTERED_ROW, _FEWEST_CLUSTERED_ROWS = 1 << 16, 128
_SAMPLES, _SAMPLE_LENGTH = 3, 31
"""Dividing by an odd length fills the pivot's bits. Squares of numbers with few bits would round mostly one way."""
_MOST_CANCELLATION = 2
_LONGEST_MEAN = 16
"""The most values between a sum and the mean that is made from it."""


class _Read(NamedTuple):
    source: Value
    position: Expr
    """The position in the source, in terms of the axes of the reduction's input."""


class _Deviations(NamedTuple):
    """The differences between data and their mean, in the shape and type of the terms of a sum over `axes`."""

    type: TensorType
    axes: tuple[int, ...]
    data: _Read
    mean: _Read


def one_pass_variance(graph: Graph, budget: MemoryBudget, *, has_clusters: bool = False, widens: bool = False) -> Graph:
    """With `widens`, the two sums and their correction are in float64."""

    def rule_for(old: Graph) -> Rule:
        totals: dict[_Deviations, Value] = {}

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            if reduced := _long_sum_axes(op, operands, has_clusters):
                deviations = _squared_deviations(operands[0], reduced)
                if deviations and budget.take(_bytes_to_store(deviations.data.source)):
                    totals[deviations], squares = _sums(deviations, F64 if widens else deviations.type.dtype)
                    return [squares]
                if totals and (total := _multiple_of_known(operands[0], reduced, totals)):
                    return [total]
            return build.remake(op, operands)

        return rule

    for node in graph.all_nodes():
        reduced = _long_sum_axes(node.op, node.operands, has_clusters)
        if reduced and _squared_deviations(node.operands[0], reduced):
            return rewrite(graph, rule_for)
    return graph


def _bytes_to_store(data: Value) -> int:
    """The branch takes the data from memory, so data that both passes could have computed has to be stored."""
    return data.type.nbytes if isinstance(data.op, ops.Elementwise | ops.Gather | ops.Iota | ops.View) else 0


def _read(value: Value, position: Expr, ignored: Sequence[Fn] = ()) -> _Read:
    """Looks through views, conversions that widen a float, and the `ignored` functions of one operand."""
    while True:
        fn = function_of(value)
        if isinstance(value.op, ops.View) and len(position.key) < build.LONGEST_POSITION:
            position = value.op.map.at(position)
        elif not (fn in ignored or (fn is Fn.CONVERT and _widens(value))):
            return _Read(value, position)
        value = value.operands[0]


def _widens(conversion: Value) -> bool:
    narrow, wide = conversion.operands[0].dtype, conversion.dtype
    return is_float(narrow) and wide in (F32, F64) and narrow.itemsize < wide.itemsize


def _long_sum_axes(op: Op, operands: Sequence[Value], has_clusters: bool) -> tuple[int, ...]:
    if not isinstance(op, ops.Reduce) or operands[0].dtype not in (F32, F64):
        return ()
    shape = operands[0].shape
    on_chip = _LONGEST_ROW_ON_CHIP if len(shape) - 1 in op.axes else _LONGEST_COLUMN_ON_CHIP
    are_rows = op.axes == tuple(range(first := len(shape) - len(op.axes), len(shape)))
    if has_clusters and are_rows and math.prod(shape[:first]) >= _FEWEST_CLUSTERED_ROWS:
        on_chip = _LONGEST_CLUSTERED_ROW
    long = math.prod(shape[axis] for axis in op.axes) > on_chip
    return op.axes if long and build.combiner_function(op.combiner) is Fn.ADD and number(operands[1]) == 0 else ()


def _is_uniform(read: _Read, shape: Shape, reduced: Sequence[int]) -> bool:
    return read.position.variables.isdisjoint(axis_variables(shape)[axis] for axis in reduced)


def _for_each_sum(read: _Read, terms: TensorType, reduced: Sequence[int]) -> Value:
    """Drops the `reduced` axes from a value that is uniform along them."""
    kept = [axis for axis in range(len(terms.shape)) if axis not in reduced]
    return build.convert(keep_axes(build.view_at(read.source, terms.shape, read.position), kept), terms.dtype)


def _squared_deviations(terms: Value, reduced: tuple[int, ...]) -> _Deviations | None:
    square, position = _read(terms, identity_position(terms.shape))
    if function_of(square) is not Fn.MUL or square.operands[0] is not square.operands[1]:
        return None
    difference, position = _read(square.operands[0], position, (Fn.ABS, Fn.NEG))
    if function_of(difference) is not Fn.SUB:
        return None
    for data, mean in itertools.permutations(_read(operand, position) for operand in difference.operands):
        if _is_uniform(mean, terms.shape, reduced) and _comes_from_summing(mean.source, data.source):
            return _Deviations(terms.type, reduced, data, mean)
    return None


def _multiple_of_known(terms: Value, reduced: tuple[int, ...], totals: Mapping[_Deviations, Value]) -> Value | None:
    """The sum of `terms`, if they are deviations with a known total, times factors that are uniform in each sum."""
    (value, position), constant = _read(terms, identity_position(terms.shape)), 1
    factors: list[_Read] = []
    while (fn := function_of(value)) in (Fn.NEG, Fn.ADD, Fn.MUL, Fn.SUB):
        reads = [_read(operand, position) for operand in value.operands]
        if fn is Fn.SUB:
            if not (total := totals.get(_Deviations(terms.type, reduced, *reads))):
                return None
            for factor in reversed(factors):
                scale = _for_each_sum(factor, terms.type, reduced)
                # Deviations have both signs, so an infinite multiple of them sums to NaN.
                total = build.apply(Fn.FMA, total, scale, build.apply(Fn.SUB, scale, scale))
            return build.apply(Fn.MUL, total, constant)
        reads.sort(key=lambda read: _is_uniform(read, terms.shape, reduced))
        if fn is Fn.MUL and _is_uniform(reads[1], terms.shape, reduced):
            factors.append(reads[1])
        elif fn is Fn.NEG or (fn is Fn.ADD and reads[0] == reads[1]):
            constant *= -1 if fn is Fn.NEG else 2
        else:
            return None
        value, position = reads[0]
    return None


def _comes_from_summing(mean: Value, data: Value) -> bool:
    reached = [mean]
    for value in itertools.islice(reached, _LONGEST_MEAN):
        if reduces_by(value.node, Fn.ADD) and _read(value.operands[0], ZERO).source is data:
            return True
        if isinstance(value.op, ops.Elementwise | ops.View):
            reached += value.operands
    return False


def _sums(deviations: _Deviations, dtype: DType) -> tuple[Value, Value]:
    """Builds the sum of the deviations, and the sum of their squares."""
    terms, reduced, data, mean = deviations
    shape = terms.shape
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    count = float(math.prod(shape[axis] for axis in reduced))
    elements = build.view_at(data.source, shape, data.position)
    sums = [build.reduce(Fn.ADD, build.convert(sample, dtype), [0]) for sample in _samples(elements, reduced, kept)]
    # Everything is halved, at no cost, so that the sum around the pivot does not overflow before the true one.
    less_pivot = build.apply(Fn.MUL, _median(*sums), -0.5 / _SAMPLE_LENGTH)
    offsets = build.apply(Fn.FMA, build.convert(elements, dtype), 0.5, movement.broadcast(less_pivot, shape, kept))
    linear = build.reduce(Fn.ADD, offsets, reduced)
    quadratic = build.reduce(Fn.ADD, build.apply(Fn.MUL, offsets, offsets), reduced)
    shift = build.apply(Fn.FMA, build.convert(_for_each_sum(mean, terms, reduced), dtype), 0.5, less_pivot)
    total = build.apply(Fn.FMA, shift, -count, linear)
    # A finite correction leaves a sum that overflows infinite, rather than NaN.
    correction = build.apply(Fn.MUL, shift, build.apply(Fn.ADD, linear, total))
    largest = float(np.finfo(dtype).max)
    squares = build.apply(Fn.SUB, quadratic, build.apply(Fn.MIN, correction, largest))
    # A sum that overflows around a poor pivot may be finite around the mean.
    allowed = build.apply(Fn.MIN, build.apply(Fn.MUL, squares, _MOST_CANCELLATION), largest)
    cancels = build.apply(Fn.LT, allowed, quadratic)
    whole = build.apply(Fn.MUL, total, 2), build.apply(Fn.MUL, build.apply(Fn.MAX, squares, 0), 4)
    quick = [build.convert(each, terms.dtype) for each in whole]

    def again(*spread: Value) -> list[Value]:
        offsets = build.apply(Fn.SUB, *(build.convert(value, terms.dtype) for value in spread))
        return [build.reduce(Fn.ADD, term, reduced) for term in (offsets, build.apply(Fn.MUL, offsets, offsets))]

    spread = [build.view_at(read.source, terms.shape, read.position) for read in (data, mean)]
    total, squares = unless_any(cancels, quick, again, spread)
    return total, squares


def _samples(elements: Value, reduced: Sequence[int], kept: Sequence[int]) -> list[Value]:
    """Returns the samples for the pivot. Each has an axis for its elements, followed by the `kept` axes."""
    extents: Shape = tuple(elements.shape[axis] for axis in reduced)
    count = math.prod(extents)
    # A step with a factor in common with an axis would meet only a few places along it, such as an image's border.
    step = next(step for step in range(count // (_SAMPLES * _SAMPLE_LENGTH), 0, -1) if math.gcd(step, count) == 1)
    shape = (_SAMPLE_LENGTH, *(elements.shape[axis] for axis in kept))
    index, *others = axes(shape)

    def sample(first: int) -> Value:
        inner = delinearise((index * _SAMPLES + first) * step + step // 2, extents)
        coordinates = dict(zip([*reduced, *kept], [*inner, *others]))
        return movement.view(elements, shape, [coordinates[axis] for axis in sorted(coordinates)])

    return [sample(first) for first in range(_SAMPLES)]


def _median(a: Value, b: Value, c: Value) -> Value:
    return build.apply(Fn.MAX, build.apply(Fn.MIN, a, b), build.apply(Fn.MIN, build.apply(Fn.MAX, a, b), c))
