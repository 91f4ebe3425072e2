"""Works back from a loop's results to the slices of each value that one slice of the loop needs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir import build, ops
from braze.ir.expr import Expr, Var, unflatten
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Value
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch.axes import Axis
from braze.passes.unbatch.digits import WHOLE, Cut, Digit, slice_shape, slice_size
from braze.passes.unbatch.in_place import LARGEST_COPY
from braze.passes.unbatch.nest import CONTROL, Nest
from braze.passes.unbatch.rules import operand_cuts

_LARGEST_UNIFORM = 4096
_NEGLIGIBLE_WORK = 256
_IDEMPOTENT = (Fn.OR, Fn.AND, Fn.MAX, Fn.MIN)
_COMPUTING = (ops.Elementwise, ops.Gather, ops.Scatter, ops.Concatenate, ops.Reduce, RowOp)


class UnsliceableError(Exception):
    """The axes, each of which is independent, cannot be sliced together."""


@dataclass(frozen=True)
class Step:
    """Computes one slice of a node's results."""

    operands: Sequence[Cut]
    is_collective: bool = False


def _merged(cuts: Sequence[Cut]) -> Cut:
    return cuts[0] if len(cuts) == 1 else tuple(sorted([digit for cut in cuts for digit in cut], reverse=True))


def _work(node: Node, cut: Cut, step: Step) -> tuple[int, Cut]:
    """The number of points that a node visits, and the slice of them that `step` does."""
    if isinstance(node.op, ops.Scatter | ops.Reduce):
        index = -1 if isinstance(node.op, ops.Scatter) else 0
        return node.operands[index].type.size, step.operands[index]
    return node.results[0].type.size, cut


def _sizes_along(along: Digit, pieces: Sequence[tuple[int, Cut]]) -> tuple[list[int], list[int]]:
    """The sizes of the pieces that are the same all along an axis, and of those that differ."""
    sizes = [0], [0]
    for size, cut in pieces:
        sizes[any(digit.axis == along.axis for digit in cut)].append(slice_size(size, cut))
    return sizes


class Demand:
    def __init__(self, nest: Nest, axes: Sequence[Axis]) -> None:
        self.nest, self.axes = nest, axes
        self.digits = [next(iter(axis.values())) for axis in axes]
        self.count = math.prod(digit.extent for digit in self.digits)
        self.needed: dict[Value, dict[Cut, Cut]] = defaultdict(dict)
        """For each slice that is needed, the slice that is made: the same, or a larger one to take it from."""
        self.steps: dict[Node, dict[Cut, Step]] = defaultdict(dict)
        for result in nest.wanted:
            self._need(result, self.own(result))
        self._visit(nest.graph)

    def own(self, value: Value) -> Cut:
        """The largest slice of `value` that one slice of the loop can know."""
        return _merged([(axis[value],) if value in axis else WHOLE for axis in self.axes])

    def coordinates(self, number: Expr) -> dict[Var, Expr]:
        """Where a slice lies along each axis."""
        return unflatten(number, [digit.variable for digit in self.digits])

    def made(self, value: Value) -> list[Cut]:
        return list(dict.fromkeys(self.needed[value].values()))

    @property
    def is_worthwhile(self) -> bool:
        """Whether, along each axis, what every slice repeats is small, in itself and beside what is shared out."""
        carries = [(value.type.size, self.own(value)) for value in self.nest.slots]
        work = [
            _work(node, cut, step)
            for node, steps in self.steps.items()
            if isinstance(node.op, _COMPUTING) and not self._is_load(node)
            for cut, step in steps.items()
        ]
        for digit in self.digits:
            repeated, shared = _sizes_along(digit, work)
            if max(_sizes_along(digit, carries)[0]) > _LARGEST_UNIFORM or max(repeated) > max(
                _LARGEST_UNIFORM, *shared
            ):
                return False
            if sum(repeated) > max(_NEGLIGIBLE_WORK, digit.extent * sum(shared)):
                return False
        return True

    def _need(self, value: Value, cut: Cut) -> None:
        if cut not in self.needed[value]:
            if len(cut) > 1 and slice_shape(value.shape, cut) is None:
                raise UnsliceableError
            self.needed[value][cut] = cut

    def _visit(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if isinstance(node.op, CONTROL):
                self._control(node)
            elif isinstance(node.op, Parameter):
                self._parameter(node.results[0])
            else:
                for result in node.results:
                    needed = self.needed[result]
                    for cut in needed:
                        needed[cut] = self._computed(node, cut)

    def _held(self, value: Value, cut: Cut) -> None:
        self.needed[value] = dict.fromkeys(self.needed[value], cut)

    def _control(self, node: Node) -> None:
        for result in node.results:
            self._held(result, self.own(result))
            for source in self.nest.slots[result].sources:
                self._need(source, self.own(result))
        self._need(node.op.condition.results[0] if isinstance(node.op, ops.While) else node.operands[0], WHOLE)
        for graph in node.op.graphs:
            self._visit(graph)

    def _is_load(self, node: Node) -> bool:
        return isinstance(node.op, ops.Gather) and node.operands[0] in self.nest.stored

    def _is_read_in_place(self, value: Value, cut: Cut) -> bool:
        """Otherwise a slice takes its piece of an invariant once, before the loop."""
        return value in self.nest.stored and slice_size(value.type.size, cut) > LARGEST_COPY

    def _parameter(self, value: Value) -> None:
        if value in self.nest.arguments:
            needed = self.needed[value]
            for cut in needed:
                needed[cut] = WHOLE if self._is_read_in_place(value, cut) else cut
                self._need(self.nest.arguments[value], needed[cut])
        elif value in self.nest.slots:
            self._held(value, self.own(value))
        elif value in self.nest.stored:
            self._held(value, WHOLE)

    def _computed(self, node: Node, cut: Cut) -> Cut:
        """Plan the step that gives this slice of the results, and say which slice it makes."""
        if type(node.op) is ops.Elementwise:
            step = Step([cut] * len(node.operands))
        elif across := self._reduced_digits(node):
            cut, step = WHOLE, Step([across] * len(node.results) + [WHOLE] * len(node.results), is_collective=True)
        else:
            passing = {digit: cuts for digit in cut if (cuts := operand_cuts(node, digit)) is not None}
            cuts = [_merged([found[index] for found in passing.values()]) for index in range(len(node.operands))]
            if isinstance(node.op, ops.View | ops.Gather):
                table = node.operands[0]
                if self._is_load(node) or self._is_read_in_place(table, cuts[0]) or isinstance(table.op, ops.Constant):
                    cuts[0] = WHOLE
            cut, step = tuple(passing), Step(cuts)
        self.steps[node][cut] = step
        for operand, operand_cut in zip(node.operands, step.operands):
            self._need(operand, operand_cut)
        return cut

    def _reduced_digits(self, node: Node) -> Cut:
        """The digits of the inputs of a reduction across slices."""
        if not isinstance(node.op, ops.Reduce):
            return WHOLE
        inputs, result = node.operands[: len(node.results)], node.results[0]
        across: set[Digit] = {axis[v] for axis in self.axes for v in inputs if v in axis and result not in axis}
        # A collective joins all slices, so along any other axis it meets each element many times.
        repeats = 0 < len(across) < len(self.axes)
        if repeats and (self.own(result) or build.combiner_function(node.op.combiner) not in _IDEMPOTENT):
            raise UnsliceableError
        return tuple(sorted(across, reverse=True))
