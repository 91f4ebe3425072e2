"""Finds the carries that only accumulate products or sums, and builds their final values after the loop.

The program adds these terms one after another, and another grouping can lose everything: `balance + a.sum() - b.sum()`
may be exact on every iteration although the two totals are not. So the terms of all iterations are computed at once,
but a second, light loop adds them in the program's order:

    while (h, c):                     while (h, hs): hs[i] = h ...
      next c = add c, (sum h)   =>    terms = sum hs, for each i
                                      while (c): next c = add c, terms[i]

The terms of a weight's gradient are whole matrices, and too many to store. As an algorithm rewrite, they become one
long product, which is summed in a wider type and rounded once. No order of narrower additions comes closer to the
exact sum than its nearest float does, so this keeps the error rule while the wide sum's own error is negligible. If
heavy cancellation or an overflow puts that in doubt, a branch multiplies and adds as the program does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.types import BF16, F16, F32, F64, DType
from braze.passes.counted_loops.all_iterations import Batch, work
from braze.passes.counted_loops.loop import CountedLoop, bytes_of, read_row
from braze.passes.fallback import unless_any
from braze.passes.patterns import as_view, function_of, number, reduces_by
from braze.runtime.target import Target

WiderTypes = Mapping[DType, DType]
"""For each type of carry whose products may be joined into one, the type in which that one is summed."""

_FEW_BYTES = 4 << 20
"""Terms that take no more than this over all iterations are stored, and added in order."""
_MOST_FLOAT64_WORK = 1 << 27
"""A product with more multiplications is quicker inside the loop, in its own type, than joined in float64."""


def wider_types(target: Target) -> WiderTypes:
    return {BF16: F32, F16: F32} | ({F32: F64} if target.has_fast_float64 else {})


@dataclass(frozen=True)
class Term:
    """A product or a sum, or a view of one, that each iteration adds to a carry or subtracts from it."""

    fn: Fn
    value: Value
    before: Value
    """The running total before the term is taken in."""
    after: Value

    @property
    def source(self) -> Value:
        return as_view(self.value)[0]

    @property
    def inputs(self) -> Sequence[Value]:
        return self.source.operands[: 2 if isinstance(self.source.op, ops.Dot) else 1]

    def added_to(self, total: Value, source: Value) -> Value:
        """Takes in `source`, which stands for the term's own product or sum."""
        return build.apply(self.fn, total, build.view_at(source, self.value.shape, as_view(self.value)[1]))


@dataclass(frozen=True)
class Accumulation:
    """A carry that nothing in the loop reads, but to add these terms to it in this order."""

    loop: CountedLoop
    carry: int
    terms: Sequence[Term]
    wide: DType | None
    """The type in which the terms are summed as one product, or None if they are added in order."""

    @property
    def inputs(self) -> list[Value]:
        return [value for term in self.terms for value in term.inputs]

    @property
    def bytes_per_iteration(self) -> int:
        """The memory that `total` takes for each iteration, besides the rows of the inputs."""
        if self.wide is None:
            return bytes_of(term.source for term in self.terms)
        return sum(value.type.size * F64.itemsize for value in self.inputs) if self.wide == F64 else 0

    def total(self, batch: Batch) -> Value:
        """Builds the carry's last value from the rows that `batch` has."""
        start = self.loop.operands[self.carry]
        if self.wide is None:
            return self._in_order(start, *(batch.rows(term.source) for term in self.terms))[0]
        self.loop.budget.spent += self.loop.iterations * self.bytes_per_iteration
        rows = [batch.rows(value) for value in self.inputs]
        joined, is_doubtful = self._joined(self.wide, start, rows)
        (total,) = unless_any(is_doubtful, [joined], self._in_order, [start, *rows])
        return total

    def _in_order(self, start: Value, *arrays: Value) -> Sequence[Value]:
        """Builds the loop that adds the terms. `arrays` hold their rows or, in a branch, the rows of their inputs."""

        def step(iteration: Value, total: Value, *arrays: Value) -> list[Value]:
            row = build.apply(Fn.SUB, self.loop.iterations - 1, iteration) if self.loop.backwards else iteration
            if self.wide:  # or else the products would be hoisted, and take memory for a branch that seldom runs
                (row,) = make(ops.Barrier(), row)
            rows = (read_row(array, row) for array in arrays)
            for term in self.terms:
                source = make(term.source.op, next(rows), next(rows))[0] if self.wide else next(rows)
                total = term.added_to(total, source)
            return [total]

        return build.counted_loop(self.loop.iterations, step, start, *arrays)

    def _joined(self, wide: DType, start: Value, rows: Sequence[Value]) -> tuple[Value, Value]:
        """Builds the total from one product for each term, and whether its error may be more than its rounding."""
        total, squared_terms = build.convert(start, wide), build.constant(0, wide)
        for term, left, right in zip(self.terms, rows[::2], rows[1::2]):
            if wide == F64:
                left, right = build.convert(left, wide), build.convert(right, wide)
            operands = movement.group_axes(left, [1], [2], [0, 3]), movement.group_axes(right, [1], [0, 2], [3])
            total = term.added_to(total, make(ops.Dot(wide, "full"), *operands)[0])
            outer_products = build.apply(Fn.MUL, _squares(left, wide, [2]), _squares(right, wide, [3]))
            squared_terms = build.apply(Fn.ADD, squared_terms, build.reduce(Fn.ADD, outer_products, range(3)))
        rounded = build.convert(total, start.dtype)
        size = _squares(rounded, wide, range(len(rounded.shape)))
        # A sum of n terms errs by about sqrt(n) roundings at the size of their 2-norm. A quarter of a rounding of the
        # result is negligible.
        factor = 16 * _length(self.loop, self.terms) / 4.0 ** _extra_bits(wide, start.dtype)
        is_negligible = build.apply(Fn.LE, build.apply(Fn.MUL, squared_terms, factor), size)
        return rounded, build.apply(Fn.NOT, build.apply(Fn.AND, is_negligible, build.is_finite(size)))


def _squares(value: Value, dtype: DType, axes: Sequence[int]) -> Value:
    wide = build.convert(value, dtype)
    return build.reduce(Fn.ADD, build.apply(Fn.MUL, wide, wide), axes)


def _length(loop: CountedLoop, products: Sequence[Term]) -> int:
    """Returns how many multiplications make one element of the total."""
    return loop.iterations * sum(term.inputs[0].shape[2] for term in products)


def _extra_bits(wide: DType, narrow: DType) -> int:
    return ml_dtypes.finfo(wide).nmant - ml_dtypes.finfo(narrow).nmant


def _joined_type(loop: CountedLoop, terms: Sequence[Term], wider: WiderTypes) -> DType | None:
    dtype = terms[0].after.dtype
    if dtype not in wider or not all(isinstance(term.source.op, ops.Dot) for term in terms):
        return None
    is_large = loop.iterations * bytes_of(term.source for term in terms) > _FEW_BYTES
    is_quick = wider[dtype] != F64 or all(work(term.source.node) < _MOST_FLOAT64_WORK for term in terms)
    # Tensor cores round a running sum towards zero, so its error grows with its length even if nothing cancels.
    is_short = _length(loop, terms) <= 8 << _extra_bits(wider[dtype], dtype)
    return wider[dtype] if is_large and is_quick and is_short else None


def _is_sum(value: Value) -> bool:
    return isinstance(value.op, ops.Dot) or (reduces_by(value.node, Fn.ADD) and number(value.operands[1]) == 0)


def _terms_of(loop: CountedLoop, index: int) -> list[Term]:
    """Returns what each iteration adds to a carry, in order, or nothing if the loop has any other use for it."""
    users, total = loop.op.body.users, loop.carries[index]
    terms = []
    while len(users[total]) == 1 and (user := users[total][0]) and isinstance(user.op, ops.Elementwise):
        after, fn = user.results[0], function_of(user.results[0])
        if fn is not Fn.ADD and not (fn is Fn.SUB and user.operands[0] is total):
            break
        terms.append(Term(user.op.fn, user.operands[user.operands[0] is total], total, after))
        total = after
    return terms if total is loop.op.body.results[index] and loop.is_only_updated(index) else []


def find_accumulations(loop: CountedLoop, wider: WiderTypes) -> list[Accumulation]:
    """Accumulations of products come first, since a sum may then share what they store."""
    users = loop.op.body.users

    def is_movable(term: Term) -> bool:
        private = len(users[term.value]) == len(users[term.source]) == 1
        return private and _is_sum(term.source) and all(v in loop.varying and v.type.size for v in term.inputs)

    found = [
        Accumulation(loop, index, terms, _joined_type(loop, terms, wider))
        for index in range(len(loop.carries))
        if (terms := _terms_of(loop, index)) and all(map(is_movable, terms))
    ]
    return sorted(found, key=lambda accumulation: isinstance(accumulation.terms[0].source.op, ops.Reduce))
