"""Replaces a loop by parallel scans, if each of its steps is exact and associative.

    while (h, ys; xs):
      next h = ys[i] = xor h, xs[i]      =>      ys = xor h, (scan xs, xor)

Each iteration applies a function to a carry. If two such functions compose into another of the same family, a scan can
compose them all. Nothing here rounds, so the results keep their bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.types import BF16, BOOL, F16, F32, F64, DType, TensorType, is_float, is_integer
from braze.passes.counted_loops.all_iterations import Batch, is_movable, temporary_bytes
from braze.passes.counted_loops.loop import CountedLoop
from braze.passes.patterns import function_of, number, reachable, without_reshape

_FEWEST_ITERATIONS = 128
_LARGEST_CARRY = 256
"""The elements of a larger carry are parallel work enough."""
_LONGEST_STEP = 16
_AFFINE = {Fn.ADD, Fn.SUB, Fn.MUL, Fn.NEG}


class _Step(NamedTuple):
    """The function `carry -> fn(scaled(carry, scale), offset)`, for the `fn` of its family."""

    scale: Value
    offset: Value


@dataclass(frozen=True)
class _Family:
    """Steps that compose: with `Fn.ADD`, affine functions of integers. Otherwise a scale is a flag: keep the carry."""

    fn: Fn
    dtype: DType

    @property
    def scale_type(self) -> DType:
        return self.dtype if self.fn is Fn.ADD else BOOL

    def apply(self, step: _Step, carry: Value) -> Value:
        if self.fn is Fn.ADD:
            return build.apply(Fn.ADD, build.apply(Fn.MUL, carry, step.scale), step.offset)
        return build.select(step.scale, build.apply(self.fn, carry, step.offset), step.offset)

    def compose(self, first: _Step, second: _Step) -> _Step:
        scale = build.apply(Fn.MUL if self.fn is Fn.ADD else Fn.AND, first.scale, second.scale)
        return _Step(scale, self.apply(second, first.offset))

    def prefixes(self, steps: _Step) -> _Step:
        """Composes the steps along the first axis."""
        if number(steps.scale) == 1:
            return _Step(steps.scale, *make(ops.Scan(0, build.combiner(self.fn, self.dtype)), steps.offset))
        types = [TensorType((), self.scale_type), TensorType((), self.dtype)] * 2
        combiner = trace(types, lambda *both: self.compose(_Step(*both[:2]), _Step(*both[2:])))
        return _Step(*make(ops.Scan(0, combiner), *steps))


class _Recurrence(NamedTuple):
    carry: int
    family: _Family
    path: list[Value]
    """The values between the carry and its next value, in order."""


def _family(functions: set[Fn | None], dtype: DType) -> _Family | None:
    if functions <= _AFFINE and is_integer(dtype):
        return _Family(Fn.ADD, dtype)
    exact = {Fn.MAX, Fn.MIN} if is_float(dtype) else {Fn.MAX, Fn.MIN, Fn.AND, Fn.OR, Fn.XOR}
    has_identity = not is_float(dtype) or dtype in (F16, BF16, F32, F64)
    return next((_Family(fn, dtype) for fn in sorted(exact, key=str) if functions <= {fn} and has_identity), None)


def _recurrence(loop: CountedLoop, index: int, unknown: set[Value]) -> _Recurrence | None:
    """Describes a carry, if its next value depends on no other `unknown` one, and on itself by one family's steps."""
    carry, dependent = loop.carries[index], {loop.carries[index]}
    path: list[Value] = []
    functions: set[Fn | None] = set()
    for node in sorted(reachable([loop.op.body.results[index].node], set()), key=lambda node: node.serial):
        value, uses = node.results[0], [operand in dependent for operand in node.operands]
        if value in unknown and value is not carry:
            return None
        if any(uses):
            dependent.add(value)
            path.append(value)
            fn = function_of(value)
            if (fn is Fn.SELECT and uses[0]) or (fn is Fn.MUL and all(uses)):
                return None
            if fn is not Fn.SELECT and without_reshape(value) is value:
                functions.add(fn)
    family = _family(functions, carry.dtype)
    return _Recurrence(index, family, path) if family and len(path) <= _LONGEST_STEP else None


def _recurrences(loop: CountedLoop) -> list[_Recurrence] | None:
    """Returns one for each carry that is neither a counter nor a stack, after those that it depends on."""
    pending = [index for index in range(len(loop.carries)) if index not in loop.counters and index not in loop.stacks]
    if any(loop.carries[index].type.size > _LARGEST_CARRY for index in pending):
        return None
    found: list[_Recurrence] = []
    while pending:
        unknown = {loop.carries[index] for index in pending}
        ready = [each for index in pending if (each := _recurrence(loop, index, unknown))]
        if not ready:
            return None
        found += ready
        pending = [index for index in pending if all(each.carry != index for each in ready)]
    return found


def _steps(loop: CountedLoop, recurrence: _Recurrence, rows: Callable[[Value], Value]) -> _Step:
    """Returns the step of every iteration. `rows` gives the values that do not depend on the carry."""
    family, carry = recurrence.family, loop.carries[recurrence.carry]
    shape = (loop.iterations, carry.type.size)
    one, zero = (build.full(shape, fill, family.scale_type) for fill in (1, 0))
    steps = {carry: _Step(one, build.full(shape, build.identity(family.fn, family.dtype)))}

    def step_of(value: Value) -> _Step:
        return steps.get(value) or _Step(zero, rows(value))

    for value in recurrence.path:
        fn, parts = function_of(value), [step_of(operand) for operand in value.operands]
        if fn is None:
            steps[value] = parts[0]
        elif fn is Fn.SELECT:
            steps[value] = _Step(*(build.select(parts[0].offset, *sides) for sides in zip(*parts[1:])))
        elif fn is Fn.MUL:
            varying, factor = parts if value.operands[0] in steps else parts[::-1]
            steps[value] = _Step(*(build.apply(Fn.MUL, part, factor.offset) for part in varying))
        else:
            scales, offsets = zip(*parts)
            steps[value] = _Step(_combined_scale(family, fn, scales, zero), build.apply(fn, *offsets))
    return step_of(loop.op.body.results[recurrence.carry])


def _combined_scale(family: _Family, fn: Fn, scales: Sequence[Value], zero: Value) -> Value:
    if fn is family.fn and zero in scales:
        return scales[scales[0] is zero]
    # A carry that is on both sides counts twice in a sum, cancels in an exclusive or, and otherwise counts once.
    return build.apply(fn if fn in _AFFINE or fn is Fn.XOR else Fn.OR, *scales)


def as_scans(loop: CountedLoop) -> Sequence[Value] | None:
    body, count = loop.op.body, loop.iterations
    if count < _FEWEST_ITERATIONS or body.effects or loop.op.condition.effects:
        return None
    recurrences = _recurrences(loop)
    if not recurrences or not any(each.path for each in recurrences):
        return None
    wanted = [*loop.stacks.values(), *(body.results[each.carry] for each in recurrences)]
    nodes = reachable([value.node for value in wanted], {parameter.node for parameter in body.parameters})
    if not all(map(is_movable, nodes)) or 2 * temporary_bytes(nodes, loop) > loop.most_bytes:
        return None
    batch = Batch(loop, {})
    results = {index: build.constant(c.after(count), loop.carries[index].dtype) for index, c in loop.counters.items()}

    def in_order(rows: Value) -> Value:
        """Turns rows into iterations, and equally iterations into rows."""
        return movement.reverse(rows, [0]) if loop.backwards else rows

    def flat_rows(value: Value) -> Value:
        return in_order(movement.reshape(batch.rows(value), (count, value.type.size)))

    for each in recurrences:
        carry, steps = loop.carries[each.carry], _steps(loop, each, flat_rows)
        initial = movement.reshape(loop.operands[each.carry], (1, carry.type.size))
        after = each.family.apply(each.family.prefixes(steps), movement.spread(initial, steps.offset.shape))
        before = movement.concatenate([initial, movement.slice_axis(after, 0, range(count - 1))], 0)
        known = {value: after for value in each.path if without_reshape(body.results[each.carry]) is value}
        for value, rows in (known | {carry: before}).items():
            batch.give(value, movement.reshape(in_order(rows), (count, *value.shape)))
        results[each.carry] = movement.reshape(movement.slice_axis(after, 0, range(count - 1, count)), carry.shape)
    for index, value in loop.stacks.items():
        results[index] = movement.reshape(batch.rows(value), loop.carries[index].shape)
    return [results[index] for index in range(len(loop.carries))]
