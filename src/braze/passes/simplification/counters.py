"""Finds a loop's counters, and from them its trip count and the values that they take."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.graph import Parameter, Value
from braze.ir.sizes import ceil_div
from braze.ir.types import Bounds, fits, is_integer, limits
from braze.passes.patterns import function_of, number
from braze.passes.ranges import hull


@dataclass(frozen=True)
class Counter:
    """An integer scalar carry that starts at a constant and moves by a constant."""

    start: int
    step: int

    def after(self, iterations: int) -> int:
        return self.start + iterations * self.step


def _constant(value: Value, op: ops.While, operands: Sequence[Value]) -> int | None:
    """The integer that a value inside the loop always is."""
    if isinstance(value.op, Parameter) and value.op.index >= len(op.body.results):
        value = operands[value.op.index]
    found = number(value)
    return found if isinstance(found, int) else None


def find_steps(op: ops.While, operands: Sequence[Value]) -> dict[int, int]:
    """For each integer scalar carry that moves by a constant, that constant."""
    steps = {}
    for index, (carry, result) in enumerate(zip(op.body.parameters, op.body.results)):
        fn = function_of(result)
        if carry.shape or not is_integer(carry.dtype) or fn not in (Fn.ADD, Fn.SUB):
            continue
        moved, amount = result.operands[::-1] if fn is Fn.ADD and result.operands[1] is carry else result.operands
        if moved is carry and (step := _constant(amount, op, operands)):
            steps[index] = step if fn is Fn.ADD else -step
    return steps


def find_counters(op: ops.While, operands: Sequence[Value]) -> dict[int, Counter]:
    starts = ((index, number(operands[index]), step) for index, step in find_steps(op, operands).items())
    return {index: Counter(int(start), step) for index, start, step in starts if start is not None}


def _tested(op: ops.While, counters: dict[int, Counter]) -> tuple[int, Value] | None:
    """The index of the counter that the condition compares with a limit that it moves towards, and that limit."""
    test = op.condition.results[0]
    if function_of(test) in (Fn.LT, Fn.LE):
        for (tested, limit), direction in (test.operands, 1), (test.operands[::-1], -1):
            counter = counters.get(tested.op.index) if isinstance(tested.op, Parameter) else None
            if counter and counter.step * direction > 0:
                return op.condition.parameters.index(tested), limit
    return None


def trip_count(op: ops.While, operands: Sequence[Value], counters: dict[int, Counter]) -> int | None:
    """None for a condition with effects, which has to run even if its answers are known."""
    if op.trip_count is not None or op.condition.effects:
        return op.trip_count
    test = op.condition.results[0]
    if number(test) == 0:
        return 0
    if not (tested := _tested(op, counters)) or (limit := _constant(tested[1], op, operands)) is None:
        return None
    counter = counters[tested[0]]
    distance = (limit - counter.start) * (1 if counter.step > 0 else -1) + (function_of(test) is Fn.LE)
    iterations = max(0, ceil_div(distance, abs(counter.step)))
    return iterations if fits((counter.after(iterations),) * 2, tested[1].dtype) else None


def bounds_in_body(op: ops.While, counters: dict[int, Counter]) -> dict[int, Bounds]:
    """The values that counters take at the start of the body, where they cannot have wrapped."""
    if op.trip_count is not None:
        last = op.trip_count - 1
        found = {index: hull((c.start, c.start), (c.after(last), c.after(last))) for index, c in counters.items()}
        return {index: bounds for index, bounds in found.items() if fits(bounds, op.body.results[index].dtype)}
    tested = _tested(op, counters)
    if tested and counters[tested[0]].step == 1 and function_of(op.condition.results[0]) is Fn.LT:
        start, highest = counters[tested[0]].start, limits(tested[1].dtype)[1]
        return {tested[0]: (start, max(start, highest - 1))}
    return {}
