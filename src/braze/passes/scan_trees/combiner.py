"""A scan's combiner, held as the nodes of one place where the graph applies it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from braze.ir import build, ops
from braze.ir.graph import Graph, Value, trace
from braze.ir.movement import spread
from braze.ir.types import Shape, TensorType


class Leaf(NamedTuple):
    operand: int
    side: int
    """0 for the earlier element, and 1 for the later."""


def can_spread(shape: Shape, wider: Shape) -> bool:
    return len(shape) <= len(wider) and all(extent in (1, wide) for extent, wide in zip(shape, wider))


@dataclass(frozen=True)
class Combiner:
    """Between its leaves and its results are only elementwise functions, scalar constants and broadcasts."""

    axis: int
    types: Sequence[TensorType]
    """The type of each operand, at any level."""
    results: Mapping[int, Value] = field(default_factory=dict)
    """The result for each operand, by the operand's index."""
    leaves: Mapping[Value, Leaf] = field(default_factory=dict)

    def resized(self, shape: Shape, length: int) -> Shape:
        return tuple(length if axis == self.axis else extent for axis, extent in enumerate(shape))

    def fits(self, operands: Sequence[Value], shape: Shape) -> bool:
        """Whether it keeps the types of `operands`, and all of them spread to `shape`."""
        results = [self.results[operand] for operand in range(len(operands))]
        kept = all(
            TensorType(self.resized(result.shape, shape[self.axis]), result.dtype) == operand.type
            for result, operand in zip(results, operands)
        )
        read = all(
            operands[operand].dtype == leaf.dtype
            and can_spread(operands[operand].shape, self.resized(leaf.shape, shape[self.axis]))
            for leaf, (operand, _) in self.leaves.items()
        )
        return kept and read and all(can_spread(operand.shape, shape) for operand in operands)

    def on_tensors(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        length = left[0].shape[self.axis]
        return self._applied(left, right, lambda shape: self.resized(shape, length))

    def on_scalars(self) -> Graph:
        count = len(self.types)
        scalars = [TensorType((), type.dtype) for type in self.types]
        return trace(scalars * 2, lambda *both: self._applied(both[:count], both[count:], lambda shape: ()))

    def _applied(self, left: Sequence[Value], right: Sequence[Value], shaped: Callable[[Shape], Shape]) -> list[Value]:
        made = {
            value: spread((left, right)[side][operand], shaped(value.shape))
            for value, (operand, side) in self.leaves.items()
        }

        def copy(value: Value) -> Value:
            if value not in made:
                operands = [copy(operand) for operand in value.operands]
                broadcasts = isinstance(value.op, ops.View)
                made[value] = (
                    spread(operands[0], shaped(value.shape)) if broadcasts else build.remake(value.op, operands)[0]
                )
            return made[value]

        return [copy(self.results[operand]) for operand in range(len(self.types))]
