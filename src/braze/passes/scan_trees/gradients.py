"""Finds the gradient of a linear recurrence's tree, which JAX traces as a second tree, and makes it a scan too.

    h[t] = a[t] * h[t - 1] + b[t]      has, for cotangents g,      db[t] = a[t + 1] * db[t + 1] + g[t]
                                                                   da[t] = db[t] * h[t - 1]

The first is the same recurrence run backwards, for real and for complex numbers. Rather than match the steps of the
second tree, the pass compares its results with these as polynomials. Both scans keep their results in float64, so
that `da` is rounded once, and is finite wherever the exact gradient is. A narrower tree stays, since it passes
unrounded values to its neighbours.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations, product
from typing import Any, NamedTuple

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make
from braze.ir.indexing import axes
from braze.ir.sizes import floor_power_of_two
from braze.ir.types import F32
from braze.passes.expansion.scans import in_float64, views_along
from braze.passes.patterns import function_of, parameters_read
from braze.passes.scan_trees.guess import unsliced
from braze.passes.scan_trees.residues import PRIME, Lines, combined, is_polynomial
from braze.passes.scan_trees.tree import level_of

_LONGEST = 1 << 20
_MOST_PARTS, _MOST_COTANGENTS, _MOST_PADS = 2, 4, 4


@dataclass(frozen=True)
class _OnResidues:
    """The steps of the formulas on one lane of residues, to test a match. `_OnTensors` builds the same in the graph."""

    combiner: Graph
    length: int

    def combine(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return combined(self.combiner, operands)

    def scan(self, elements: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        for step in (1 << level for level in range((self.length - 1).bit_length())):
            later = self.combine([*(each[:-step] for each in elements), *(each[step:] for each in elements)])
            elements = [np.concatenate([each[:step], rest]) for each, rest in zip(elements, later)]
        return elements

    def taken(self, values: Sequence[np.ndarray], index: Callable[[Any], Any]) -> list[np.ndarray]:
        return [each[index(np.arange(self.length))] for each in values]

    def zero_before(self, value: np.ndarray, place: int) -> np.ndarray:
        return value * (np.arange(self.length) >= place)


@dataclass(frozen=True)
class _OnTensors:
    combiner: Graph
    length: int
    axis: int

    def combine(self, operands: Sequence[Value]) -> list[Value]:
        return build.map_scalars(self.combiner, operands)

    def scan(self, elements: Sequence[Value]) -> Sequence[Value]:
        return make(ops.Scan(self.axis, self.combiner, wide=True), *elements)

    def taken(self, values: Sequence[Value], index: Callable[[Any], Any]) -> list[Value]:
        return views_along(values, self.axis, self.length, index)

    def zero_before(self, value: Value, place: int) -> Value:
        if place == self.length:
            return build.full(value.shape, 0, value.dtype)
        return build.select(build.apply(Fn.LE, place, build.iota(value.shape, axes(value.shape)[self.axis])), value, 0)


class Gradient(NamedTuple):
    """Says that `value` equals the recurrence's result with this number, for these cotangents, plus what is `added`."""

    value: Value
    cotangents: Sequence[Value]
    added: Sequence[Value]
    result: int


class Recurrence(NamedTuple):
    """A scan whose operands are the parts of `a`, at the indices `factors`, and those of `b`, at `terms`."""

    op: ops.Scan
    operands: Sequence[Value]
    factors: list[int]
    terms: list[int]

    @staticmethod
    def of(op: ops.Scan, operands: Sequence[Value]) -> "Recurrence | None":
        count, length = len(operands), operands[0].shape[op.axis]
        read = [{index % count for index in parameters_read([result.node], set())} for result in op.combiner.results]
        factors, terms = ([i for i in range(count) if (len(read[i]) == count) == flag] for flag in (False, True))
        fits = len(factors) == len(terms) <= _MOST_PARTS and length <= _LONGEST and is_polynomial(op.combiner)
        return Recurrence(op, operands, factors, terms) if fits and operands[0].dtype == F32 else None

    def _elements(self, factors: Sequence[Any], terms: Sequence[Any]) -> list[Any]:
        parts = dict(zip([*self.factors, *self.terms], [*factors, *terms]))
        return [parts[index] for index in range(len(parts))]

    def _results(self, on: Any, operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """The prefixes; then the parts of `db`; then those of `da`, for each way to pair the parts of `a` and `b`."""
        length, prefixes = on.length, on.scan(operands)
        if not cotangents:
            return list(prefixes)
        factors = on.taken([operands[index] for index in self.factors], lambda t: (length - t) % length)
        backwards = on.scan(self._elements(factors, on.taken(cotangents, lambda t: length - 1 - t)))
        adjoints = on.taken([backwards[index] for index in self.terms], lambda t: length - 1 - t)
        before = on.taken(prefixes, lambda t: (t + length - 1) % length)
        results, zeros = [*prefixes, *adjoints], [on.zero_before(each, length) for each in adjoints]
        for parts in permutations(adjoints):
            step = on.combine([*before, *self._elements(parts, zeros)])
            results += [on.zero_before(step[index], 1) for index in self.terms]
        return results

    def _meets_finite_factors(self, operands: Sequence[Value]) -> Value:
        """The tree also adds zero times the other factors to each `da` of its first block, which may give NaN.

        Only the first factor and the first `da` need a test, since any other such `da` is not finite in any case.
        """
        shape, axis = operands[0].shape, self.op.axis
        block, place = floor_power_of_two(shape[axis]) // 2, build.iota(shape, axes(shape)[axis])

        def are_finite(taken: range) -> Value:
            parts = (build.is_finite(movement.slice_axis(operands[index], axis, taken)) for index in self.factors)
            answers = build.reduce(Fn.AND, build.apply_in_turn(Fn.AND, parts), [axis])
            return movement.broadcast(answers, shape, [each for each in range(len(shape)) if each != axis])

        first, rest = are_finite(range(1)), are_finite(range(1, block))
        is_later = build.apply(Fn.LE, block, place)
        return build.select(build.apply(Fn.EQ, place, 0), rest, build.apply(Fn.OR, is_later, first))

    def built(
        self, operands: Sequence[Value], cotangents: Sequence[Value], added: Sequence[Value], index: int
    ) -> Value:
        """One of the results, on these stand-ins for its operands, plus what is `added`."""
        combiner, wide = in_float64(self.op.combiner, [*operands, *cotangents])
        on = _OnTensors(combiner, operands[0].shape[self.op.axis], self.op.axis)
        result = self._results(on, wide[: len(operands)], wide[len(operands) :])[index]
        if cotangents:  # The tree's partial sums make NaN of most infinities.
            is_sound = build.is_finite(result)
            if index >= len(operands) + len(self.terms):
                is_sound = build.apply(Fn.AND, is_sound, self._meets_finite_factors(operands))
            result = build.select(is_sound, result, math.nan)
        for each in added:
            result = build.apply(Fn.ADD, result, build.convert(each, result.dtype))
        rounded = build.convert(result, F32)
        return make(ops.Barrier(), rounded)[0] if cotangents else rounded  # The scan then stores nothing wider.

    @property
    def odd_factors(self) -> Value:
        """A slice that both trees depend on."""
        factor, axis = self.operands[self.factors[0]], self.op.axis
        return movement.slice_axis(factor, axis, range(1, factor.shape[axis], 2))

    def gradients(self, sums: Sequence[Value], lines: Lines) -> Iterator[Gradient]:
        """Yields the `sums` that equal one of the gradients of this recurrence."""
        whole, half, axis = self.operands[0].type, self.odd_factors, self.op.axis
        on, operands = _OnResidues(self.op.combiner, whole.shape[axis]), list(map(lines.as_input, self.operands))
        tried: set[Sequence[Value]] = set()
        known: dict[bytes, tuple[Sequence[Value], int]] = {}

        def match(value: Value, added: Sequence[Value]) -> Gradient | None:
            residues, inputs = lines.evaluate(value)
            for others, their_inputs in map(lines.evaluate, added):
                residues, inputs = (residues - others) % PRIME, inputs - their_inputs
            halves = sorted((each for each in inputs if each.type == half.type), key=lambda each: each.node.serial)
            wholes = dict.fromkeys(unsliced(each, whole.shape, axis, 1) for each in halves)
            options = [each for each in wholes if each and each not in self.operands][:_MOST_COTANGENTS]
            for cotangents in product(options, repeat=len(self.terms)):
                if residues.tobytes() not in known and cotangents not in tried:
                    tried.add(cotangents)
                    results = list(enumerate(self._results(on, operands, list(map(lines.as_input, cotangents)))))
                    known.update((each.tobytes(), (cotangents, index)) for index, each in results[len(operands) :])
            found = known.get(residues.tobytes())
            return Gradient(value, found[0], added, found[1]) if found else None

        for value in (each for each in sums if each.type == whole and half in lines.evaluate(each)[1]):
            yield from islice(filter(None, (match(value, added) for added in _earlier_sums(value))), 1)


def _earlier_sums(value: Value) -> Iterator[Sequence[Value]]:
    """What a tree's pads may have been added to: nothing, or the cotangents from its operand's other uses."""
    yield ()
    for _ in range(_MOST_PADS):
        others = [each for each in value.operands if function_of(each) is not Fn.SELECT]
        if function_of(value) is not Fn.ADD or len(others) != 1:
            return
        (value,) = others
        yield others


def sums_of_pads(graph_values: Sequence[Value]) -> list[Value]:
    """The values that may end a second tree, which adds up the cotangents of an operand's slices."""
    sums = (value for value in graph_values if function_of(value) is Fn.ADD and not level_of(value))
    return [value for value in sums if Fn.SELECT in map(function_of, value.operands)]
