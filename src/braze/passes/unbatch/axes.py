"""Finds a loop's independent axes, by supposing that a carry is sliced and following the consequences."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator

from braze.ir import ops
from braze.ir.graph import Node, Value
from braze.ir.types import row_major_strides
from braze.passes.unbatch.digits import Digit
from braze.passes.unbatch.nest import Nest
from braze.passes.unbatch.rules import operand_cuts, result_cut

Axis = dict[Value, Digit]
"""The digit of each value that depends on a sliced carry. The other values can be computed in any slices."""
Fact = tuple[Value, Digit]

_MOST_SWEEPS = 12
"""The search ends when it has done about as much work as this many passes over the loop."""


class _CoupledError(Exception):
    """The slices would depend on each other, though perhaps not if the digit were split at `radix`."""

    def __init__(self, radix: int | None = None) -> None:
        self.radix = radix


def _radix(node: Node, operand: Value, digit: Digit) -> int | None:
    """Where `node` takes a digit of its operand apart, if it does."""
    strides = list(row_major_strides(operand.shape))
    if isinstance(node.op, ops.View | ops.Gather | ops.Scatter):
        strides += [abs(factor) for _, factor in node.op.map.position.terms]
    inside = (s for s in strides if digit.stride < s < digit.span and s % digit.stride == digit.span % s == 0)
    return next((stride // digit.stride for stride in inside), None)


class _Search:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.steps_left = _MOST_SWEEPS * (len(nest.nodes) + len(nest.slots))
        self.tried: set[tuple[Value, int, int]] = set()
        """Carries with a stride and an extent from which a search would only find the same again."""

    def is_new(self, carry: Value, digit: Digit) -> bool:
        return (carry, digit.stride, digit.extent) not in self.tried

    def extended(self, known: Axis, carry: Value, digit: Digit) -> Axis:
        """`known`, with all that follows from slicing `carry` too.

        What reads a sliced value must be sliced. What a slice reads need not be, but a carry then is.
        """
        axis = dict(known)
        varying: deque[Fact] = deque([(carry, digit)])
        wanted: deque[Fact] = deque()
        visited: set[Fact] = set()
        while varying or wanted:
            if varying:
                value, digit = varying.popleft()
                if value not in axis:
                    axis[value] = digit
                    self.steps_left -= 1
                    self._forwards(axis, value, varying, wanted)
                elif axis[value] != digit:
                    raise _CoupledError
            elif (fact := wanted.popleft()) not in visited and fact[0] not in axis:
                visited.add(fact)
                self.steps_left -= 1
                if fact[0] in self.nest.slots:
                    varying.append(fact)
                else:
                    wanted += self._read_by(*fact)
        return axis

    def _forwards(self, axis: Axis, value: Value, varying: deque[Fact], wanted: deque[Fact]) -> None:
        digit = axis[value]
        if slot := self.nest.slots.get(value):
            self.tried.add((value, digit.stride, digit.extent))
            varying += [(other, digit) for other in slot.values]
            wanted += [(source, digit) for source in slot.sources]
        else:
            wanted += self._read_by(value, digit)
        varying += [(other, digit) for other in self.nest.feeds.get(value, ())]
        for node, index in self.nest.readers.get(value, ()):
            cut = result_cut(node, index, digit)
            if cut is None:
                raise _CoupledError(_radix(node, value, digit))
            if isinstance(node.op, ops.Reduce) and any(axis.get(other, digit) != digit for other in node.operands):
                raise _CoupledError
            if cut:
                varying += [(result, cut[0]) for result in node.results]
            else:
                wanted += [(other, digit) for other in node.operands[: len(node.results)]]

    def _read_by(self, value: Value, digit: Digit) -> list[Fact]:
        if value in self.nest.arguments:
            return [(self.nest.arguments[value], digit)]
        cuts = operand_cuts(value.node, digit) or ()
        return [(operand, cut[0]) for operand, cut in zip(value.operands, cuts) if cut]


def _candidates(carries: tuple[Value, ...]) -> list[tuple[Value, int, int]]:
    """Each axis of each carry, as a stride and an extent; first the extents that most carries have."""
    found = [(c, stride, n) for c in carries for stride, n in zip(row_major_strides(c.shape), c.shape) if n > 1]
    votes = Counter(extent for _, _, extent in found)
    return sorted(found, key=lambda candidate: (-votes[candidate[2]], -candidate[2]))


def independent_axes(nest: Nest) -> Iterator[Axis]:
    search, numbers = _Search(nest), itertools.count()
    candidates = _candidates(nest.graph.results)
    pending = deque(candidates)
    candidates += _candidates(
        tuple(value for value in nest.slots if value.op.graphs and value not in nest.graph.results)
    )
    while pending and search.steps_left > 0:
        carry, stride, extent = pending.popleft()
        digit = Digit(stride, extent, next(numbers))
        if not search.is_new(carry, digit):
            continue
        try:
            axis = search.extended({}, carry, digit)
        except _CoupledError as error:
            if error.radix:
                pending += [(carry, stride * error.radix, extent // error.radix), (carry, stride, error.radix)]
            continue
        # Carries that have nothing to do with these, here or in inner loops, may be sliced alongside them.
        for other, other_stride, other_extent in candidates:
            if other_extent == extent and other not in axis and search.is_new(other, digit.at(other_stride)):
                tried = set(search.tried)
                try:
                    axis = search.extended(axis, other, digit.at(other_stride))
                except _CoupledError:
                    search.tried = tried  # it may yet be an axis of its own
        yield axis
