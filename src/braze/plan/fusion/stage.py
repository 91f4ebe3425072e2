"""A stage: one loop nest that reads memory, computes inlined operations, and produces stored values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import Expr, Var
from braze.ir.graph import Node, Value
from braze.passes.rows.ops import RowOp

ROOTS = (ops.Reduce, ops.Scatter, ops.Concatenate, RowOp)
"""The operations that are always stages of their own."""


def size_of(axes: Iterable[Var]) -> int:
    return math.prod([axis.extent for axis in axes])


@dataclass(eq=False)
class Stage:
    node: Node
    """A reduction, a scatter, a concatenation (one stage an operand), or any inlinable node (a map)."""
    sources: tuple[Value, ...]
    """The values that it evaluates, all of one shape."""
    point: Expr
    """The position in the sources. Its variables are the stage's axes."""
    outputs: tuple[Value, ...]
    destination: Expr
    """The position in the outputs."""
    reads: list[Access] = field(default_factory=list)
    cost: int = 1
    sums_products: bool = False
    """Whether it sums a product of floats that nothing else uses, so that multiply and add may fuse."""
    ignores_zeros: bool = False
    """Whether it is a scatter that adds floats to an array without negative zeros, which a zero leaves as it is."""
    why_stored: str = field(default="", compare=False)
    """Why a map was not inlined into its users, if it could have been."""

    @property
    def axes(self) -> frozenset[Var]:
        return self.point.variables

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.node.op, ops.Reduce)

    @property
    def is_partial_writer(self) -> bool:
        """Whether its outputs also hold elements that it does not produce."""
        return isinstance(self.node.op, (ops.Scatter, ops.Concatenate))

    @property
    def reduced_axes(self) -> frozenset[Var]:
        return self.axes - self.destination.variables

    @property
    def bases(self) -> tuple[Value, ...]:
        """The operands that a scatter updates in place."""
        return self.node.operands[: len(self.outputs)] if isinstance(self.node.op, ops.Scatter) else ()

    @property
    def evaluated(self) -> tuple[Value, ...]:
        """All the values whose elements it computes or loads."""
        op, operands = self.node.op, self.node.operands
        if isinstance(op, RowOp):
            return tuple(operand for index, operand in enumerate(operands) if index not in op.updated)
        return self.sources + operands[len(self.outputs) :] if self.is_reduction else self.sources

    @property
    def kind(self) -> str:
        return self.node.op.name if isinstance(self.node.op, ROOTS) else "map"

    @property
    def writes(self) -> list[Access]:
        return [Access(output, self.destination) for output in self.outputs]

    def substitute(self, values: Mapping[Var, Expr]) -> Stage:
        return self if self.axes.isdisjoint(values) else self.with_positions(lambda each: each.substitute(values))

    def with_positions(self, changed: Callable[[Expr], Expr]) -> Stage:
        positions = {self.point, self.destination, *[read.position for read in self.reads]}
        new = {position: changed(position) for position in positions}
        reads = list({Access(value, new[position]): None for value, position in self.reads})
        stage = object.__new__(Stage)  # `replace` takes several times as long, and every merge does this
        vars(stage).update(vars(self), point=new[self.point], destination=new[self.destination], reads=reads)
        return stage
