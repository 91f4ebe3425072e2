"""The odd-even tree of a scan: combine neighbours, scan the pairs, and fill in the prefixes between theirs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import BOOL
from braze.passes.patterns import as_view, function_of

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


class Level(NamedTuple):
    axis: int
    elements: Value
    """What this level scans. At the top level, it may be only what the elements are a view of."""
    odd_prefixes: Value
    """The result of the next level."""


def level_of(value: Value) -> Level | None:
    """The parts of `value`, if it looks like the result of a level with three elements or more."""
    if function_of(value) in (Fn.ADD, Fn.OR) and all(function_of(padded) is Fn.SELECT for padded in value.operands):
        halves = [as_view(padded.operands[1])[0] for padded in value.operands]
        for even, odd in halves, halves[::-1]:
            if isinstance(even.op, ops.Concatenate) and len(even.shape) == len(value.shape):
                axis, first = even.op.axis, even.operands[0]
                if first.shape[axis] == 1 and even.shape[axis] == (value.shape[axis] + 1) // 2:
                    return Level(axis, as_view(first)[0], odd)
    return None


def tree_scan(combine: Combine, elements: Sequence[Value], axis: int) -> Sequence[Value]:
    def sliced(values: Sequence[Value], *bounds: int) -> list[Value]:
        return [movement.slice_axis(value, axis, range(*bounds)) for value in values]

    length = elements[0].shape[axis]
    if length < 2:
        return elements
    odd = tree_scan(combine, combine(sliced(elements, 0, length - 1, 2), sliced(elements, 1, length, 2)), axis)
    even = sliced(elements, 1)
    if length > 2:
        later = combine(sliced(odd, (length - 1) // 2), sliced(elements, 2, length, 2))
        even = [movement.concatenate(pieces, axis) for pieces in zip(even, later)]
    return [_interleaved(*pair, axis) for pair in zip(even, odd)]


def _interleaved(even: Value, odd: Value, axis: int) -> Value:
    extra = even.shape[axis] - odd.shape[axis]
    spaced = movement.pad_axis(even, axis, 0, 1 - extra, 1), movement.pad_axis(odd, axis, 1, extra, 1)
    return build.apply(Fn.OR if even.dtype == BOOL else Fn.ADD, *spaced)
