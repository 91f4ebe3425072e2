"""A loop with a known number of iterations: what in its body depends on the iteration, and how to rebuild it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from braze.ir import build, movement, ops
from braze.ir.expr import Expr, Var, const
from braze.ir.functions import Fn
from braze.ir.graph import Node, Op, Value, inline, make, trace
from braze.ir.indexing import identity_position, start_variables
from braze.ir.types import I32, TensorType, fits, is_float, is_integer
from braze.passes.memory_budget import ALWAYS_ALLOWED_BYTES, MemoryBudget
from braze.passes.patterns import function_of, is_overwrite, is_unmasked, number, rounds_by_context, without_reshape
from braze.passes.simplification.constants import ON_EXPRESSIONS
from braze.passes.simplification.counters import Counter, bounds_in_body, find_counters

_LARGEST_COUNTER = 1 << 29  # so that the distance between two of its values is an int32
_MOST_REPEATED_COST = 16
_COPYING = (ops.Constant, ops.Undefined, ops.Iota, ops.View, ops.Gather)

BodyBuilder = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value]]
"""From the original parameters, the added carries and the added invariants, to all the next carries."""


@dataclass(frozen=True)
class CountedLoop:
    """What all iterations give is kept in rows, one an iteration, in the order in which the loop walks its operands."""

    op: ops.While
    operands: tuple[Value, ...]
    iterations: int
    counters: dict[int, Counter]
    budget: MemoryBudget

    @staticmethod
    def of(op: Op, operands: Sequence[Value], budget: MemoryBudget) -> CountedLoop | None:
        if not isinstance(op, ops.While) or op.trip_count is None or op.trip_count < 2:
            return None
        counters = find_counters(op, operands)
        bounds = bounds_in_body(op, counters)
        small = {i: counters[i] for i, (low, high) in bounds.items() if max(-low, high) <= _LARGEST_COUNTER}
        return CountedLoop(op, tuple(operands), op.trip_count, small, budget) if small else None

    @property
    def carries(self) -> tuple[Value, ...]:
        return self.op.body.parameters[: len(self.op.body.results)]

    @property
    def invariants(self) -> tuple[Value, ...]:
        return self.op.body.parameters[len(self.op.body.results) :]

    @cached_property
    def iteration(self) -> Var:
        return Var("trip", self.iterations)

    @cached_property
    def varying(self) -> set[Value]:
        """The values that may differ from iteration to iteration."""
        found = set(self.carries)
        for node in self.op.body.nodes:
            if node.op.is_effectful or not found.isdisjoint(node.operands):
                found.update(node.results)
        return found

    @cached_property
    def given(self) -> set[Value]:
        """The parameters that are known for every iteration before the loop runs."""
        return {*self.invariants, *(self.carries[index] for index in self.counters)}

    @cached_property
    def repeatable(self) -> dict[Value, int]:
        """The values that are cheap to get from `given`, with the same bits wherever that is done, and their depths."""
        depths = dict.fromkeys(self.given, 0)
        for node in self.op.body.nodes:
            if isinstance(node.op, (*_COPYING, ops.Elementwise)) and all(o in depths for o in node.operands):
                depth = repeated_cost(node) + max([depths[operand] for operand in node.operands], default=0)
                if depth <= _MOST_REPEATED_COST and not rounds_by_context(node.results[0]):
                    depths[node.results[0]] = depth
        return depths

    @cached_property
    def indices(self) -> dict[Value, Expr]:
        """The integer values whose elements are all one function of the iteration."""
        found = {self.carries[index]: self.iteration.expr * c.step + c.start for index, c in self.counters.items()}
        for value in self.repeatable:
            operands, fn = [found[operand] for operand in value.operands if operand in found], function_of(value)
            if not is_integer(value.dtype) or len(operands) < len(value.operands):
                continue
            index = None
            if (fill := number(value)) is not None:
                index = const(int(fill))
            elif isinstance(value.op, ops.View) or fn is Fn.CONVERT:
                index = operands[0]
            elif fn in ON_EXPRESSIONS:
                index = ON_EXPRESSIONS[fn](*operands)
            if index and fits((index.low, index.high), value.dtype):
                found[value] = index
        return found

    def position(self, node: Node) -> Expr | None:
        """Where a Gather reads or a Scatter writes, in terms of the iteration, if nothing else decides that."""
        if not isinstance(node.op, ops.Gather | ops.Scatter):
            return None
        variables, starts = start_variables(node.op.map.starts), {}
        for variable, start in zip(variables, node.operands[len(node.operands) - len(variables) :]):
            index = self.indices.get(start)
            if index is None or index.low < 0 or index.high > variable.high:
                return None
            starts[variable] = index
        return node.op.map.position.substitute(starts)

    @cached_property
    def _steps(self) -> dict[Value, int]:
        """For each parameter that is scanned, how far its position moves on each iteration."""
        positions = ((node.operands[0], at) for node in self.op.body.nodes if (at := self.position(node)))
        parameters = set(self.op.body.parameters)
        return {value: step for value, at in positions if value in parameters and (step := at.stride(self.iteration))}

    @cached_property
    def backwards(self) -> bool:
        return 2 * sum(step < 0 for step in self._steps.values()) > len(self._steps)

    @property
    def most_bytes(self) -> float:
        """The memory that work moved out of the loop may hold. Much more than the loop reads would not pay."""
        return min(self.budget.limit, max(ALWAYS_ALLOWED_BYTES, 2 * bytes_of(self._steps)))

    def flipped(self, index: Expr) -> Expr:
        """The row of an iteration, and equally the iteration of a row."""
        return self.iterations - 1 - index if self.backwards else index

    def row(self, parameters: Sequence[Value]) -> Value:
        """The number of the current row, in a copy of the body that has these parameters."""
        index, counter = min(self.counters.items(), key=lambda item: abs(item[1].step))
        first = counter.after(self.iterations - 1) if self.backwards else counter.start
        now = build.convert(parameters[index], I32)
        ends = (now, first) if (counter.step < 0) == self.backwards else (first, now)
        return build.apply(Fn.DIV, build.apply(Fn.SUB, *ends), abs(counter.step))

    def is_only_updated(self, index: int) -> bool:
        """Whether a carry has one use, and its next value no use but to be carried."""
        body, condition = self.op.body, self.op.condition
        used_once = len(body.users[self.carries[index]]) == 1 and body.users[body.results[index]] == [None]
        return used_once and not condition.users[condition.parameters[index]]

    def filled_at(self, index: int) -> Expr | None:
        """Where each iteration writes a carry, if the loop never reads it and writes each element once."""
        carry, node = self.carries[index], self.op.body.results[index].node
        if not (is_overwrite(node) and node.operands[0] is carry and is_unmasked(node) and self.is_only_updated(index)):
            return None
        position, points = self.position(node), self.iterations * node.operands[1].type.size
        return position if position and points == carry.type.size and reaches_all(position, points) else None

    @cached_property
    def stacks(self) -> dict[int, Value]:
        """The carries that are filled with one row an iteration, and the value that each gets."""
        found = {}
        for index, result in enumerate(self.op.body.results):
            if position := self.filled_at(index):
                update = result.operands[1]
                if position == self.flipped(self.iteration.expr) * update.type.size + identity_position(update.shape):
                    found[index] = without_reshape(update)
        return found


def extended_loop(
    op: ops.While, operands: Sequence[Value], carries: Sequence[Value], invariants: Sequence[Value], body: BodyBuilder
) -> tuple[Value, ...]:
    """The results of a loop with more operands, each kind after the original ones, and another body."""
    count = len(op.body.results)
    given = [*operands[:count], *carries, *operands[count:], *invariants]
    middle, end = count + len(carries), len(given) - len(invariants)

    def parts(inside: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
        return [*inside[:count], *inside[middle:end]], inside[count:middle], inside[end:]

    condition = trace(given, lambda *inside: inline(op.condition, parts(inside)[0]))
    return make(replace(op, condition=condition, body=trace(given, lambda *inside: body(*parts(inside)))), *given)


def reaches_all(position: Expr, size: int) -> bool:
    """Whether `position` takes each value from 0 up to `size` once."""
    reach = 1
    for atom, factor in reversed(position.terms):
        if abs(factor) != reach:
            return False
        reach *= atom.high + 1
    return position.is_affine and position.low == 0 and reach == size


def chain_cost(node: Node) -> int:
    return node.op.fn.cost if isinstance(node.op, ops.Elementwise) else 0


def repeated_cost(node: Node) -> int:
    """The arithmetic of one index is free. Stacking it would give all members of a batch an array to share."""
    result = node.results[0]
    is_index = result.type.size == 1 and not is_float(result.dtype) and function_of(result) is not Fn.THREEFRY
    return 0 if is_index else chain_cost(node)


def bytes_of(values: Iterable[Value]) -> int:
    return sum(value.type.nbytes for value in values)


def read_row(rows: Value, row: Value) -> Value:
    return movement.gather(rows, rows.shape[1:], [row], rows.shape[:1], lambda at, starts: [*starts, *at])


def write_row(rows: Value, row: Value, update: Value) -> Value:
    (written,) = movement.scatter([rows], [update], [row], rows.shape[:1], lambda at, s: [*s, *at], unique=True)
    return written


def empty_rows(count: int, like: Value) -> Value:
    return build.undefined(TensorType((count, *like.shape), like.dtype))
