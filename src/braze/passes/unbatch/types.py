"""A loop cut into independent slices, and the operations that only such a loop holds."""

from dataclasses import dataclass
from typing import ClassVar

from braze.ir import ops
from braze.ir.graph import Graph, Op
from braze.ir.indexing import IndexMap


@dataclass(frozen=True)
class AllReduce(Op):
    """For operands *values, *identities (scalars): combines each element across all slices."""

    has_effect: ClassVar[bool] = True
    combiner: Graph

    def result_types(self, operands: ops.Types) -> ops.Results:
        return ops.Reduce((), self.combiner).result_types(operands)


class EachSlice(ops.While):
    """A loop whose trip count may differ from slice to slice. It holds no `AllReduce`."""


@dataclass(frozen=True)
class Sliced:
    count: int
    """The number of slices."""
    graph: Graph
    """The loop on one slice. It takes each carry's slice, each invariant whole, then the slice's number as an
    int32 scalar, and returns each carry's slice.
    """
    carries: tuple[IndexMap | None, ...]
    """Where a slice's elements lie in the whole carry, the one start being the slice's number. None if every
    slice holds the same whole value, as with a counter.
    """
