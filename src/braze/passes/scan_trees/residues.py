"""Evaluates part of a tree modulo a prime, on random inputs. Polynomials that agree there are equal, all but surely.

A tree does the same in each line along its axis. So one array of residues stands for a whole tensor.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from braze.ir import ops
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value
from braze.ir.indexing import axis_variables, identity_position
from braze.ir.types import Shape, row_major_strides
from braze.passes.patterns import as_expression, as_view, function_of, number

PRIME = 2**31 - 1
_RING: dict[Fn | None, Callable[..., np.ndarray]] = {
    Fn.ADD: operator.add,
    Fn.SUB: operator.sub,
    Fn.MUL: operator.mul,
    Fn.NEG: operator.neg,
}
_TESTS: dict[Fn | None, Callable[..., np.ndarray]] = {Fn.LE: operator.le, Fn.EQ: operator.eq}


def is_polynomial(combiner: Graph) -> bool:
    return all(function_of(node.results[0]) in _RING for node in combiner.nodes[len(combiner.parameters) :])


def combined(combiner: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    known = dict(zip(combiner.parameters, operands))
    for node in combiner.nodes[len(known) :]:
        known[node.results[0]] = _RING[function_of(node.results[0])](*map(known.get, node.operands)) % PRIME
    return [known[result] for result in combiner.results]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    bits = numbers.astype(np.uint64)
    for factor in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        bits = bits * np.uint64(factor)
        bits ^= bits >> np.uint64(31)
    return (bits % np.uint64(PRIME)).astype(np.int64)


class Lines:
    """The inputs are views of tensors of the tree's whole `shape`, and whatever is no polynomial of its line."""

    def __init__(self, shape: Shape, axis: int) -> None:
        self._shape, self._axis = shape, axis
        self._residues: dict[Value, np.ndarray] = {}
        self._inputs: dict[Value, frozenset[Value]] = {}
        self._salts: dict[tuple[Value, Expr], int] = {}

    def _along(self, expression: Expr, like: Value) -> np.ndarray | None:
        """Its values along a line, if it is the same in all."""
        place = axis_variables(like.shape)[self._axis]
        if not expression.variables <= {place}:
            return None
        return np.broadcast_to(expression.evaluate({place: np.arange(place.extent)}), place.extent)

    def as_input(self, value: Value) -> np.ndarray:
        """Random residues, which are the same wherever the same elements are read."""
        place = axis_variables(value.shape)[self._axis]
        if number(value) == 0:
            return np.zeros(place.extent, np.int64)
        for source, position in as_view(value), (value, identity_position(value.shape)):
            start = position.substitute({place: ZERO})
            line = start - start.constant
            if (offsets := self._along(position - line, value)) is not None:
                return _scrambled(offsets + (self._salts.setdefault((source, line), len(self._salts) + 1) << 40))
        raise AssertionError("every tensor has lines of its own")

    def _places_read(self, view: Value) -> np.ndarray | None:
        """Where each line reads the same line of a shorter tensor, if that is what it does."""
        (source, position), axis = as_view(view), self._axis
        others = [(shape[:axis], shape[axis + 1 :], len(shape)) for shape in (source.shape, self._shape)]
        if source is view or others[0] != others[1] or source.shape[axis] >= self._shape[axis]:
            return None
        strides, variables = row_major_strides(source.shape), axis_variables(view.shape)
        line = sum((each.expr * stride for each, stride in zip(variables, strides) if each != variables[axis]), ZERO)
        if (offsets := self._along(position - line, view)) is None or (offsets % strides[axis]).any():
            return None
        places = offsets // strides[axis]
        return places if places.min() >= 0 and places.max() < source.shape[axis] else None

    def _answers(self, test: Value) -> np.ndarray | None:
        """For the tests of indices that padding makes."""
        if (fn := function_of(test)) is Fn.AND:
            sides = list(map(self._answers, test.operands))
        elif fn in _TESTS:
            sides = [self._along(each, test) if each else None for each in map(as_expression, test.operands)]
        else:
            return None
        return None if any(side is None for side in sides) else _TESTS.get(fn, operator.and_)(*sides)

    def _step(self, value: Value) -> tuple[Sequence[Value], Callable[..., np.ndarray]] | None:
        """The operands, and the function of their residues. None for an input."""
        if (fn := function_of(value)) in _RING:
            return value.operands, lambda *given: _RING[fn](*given) % PRIME
        if fn is Fn.SELECT and (answers := self._answers(value.operands[0])) is not None:
            return value.operands[1:], lambda *given: np.where(answers, *given)
        if value.op == ops.Concatenate(self._axis):
            return value.operands, lambda *given: np.concatenate(given)
        if (places := self._places_read(value)) is not None:
            return value.operands, lambda given: given[places]
        return None

    def evaluate(self, value: Value) -> tuple[np.ndarray, frozenset[Value]]:
        """Its residues, and the inputs that it depends on."""
        steps, pending = {}, [value]
        for each in pending:
            if each not in self._residues and each not in steps:
                steps[each] = step = self._step(each)
                pending += step[0] if step else ()
        for each in sorted(steps, key=lambda each: each.node.serial):
            if step := steps[each]:
                self._residues[each] = step[1](*(self._residues[operand] for operand in step[0]))
                self._inputs[each] = frozenset().union(*(self._inputs[operand] for operand in step[0]))
            else:
                self._residues[each], self._inputs[each] = self.as_input(each), frozenset([each])
        return self._residues[value], self._inputs[value]
