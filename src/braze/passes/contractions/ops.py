"""The operations that run on tensor cores. Each sums along a depth, for every row of a batch of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from braze.ir.graph import Graph, Op
from braze.ir.ops import Results, Types
from braze.ir.types import F32, DType, TensorType
from braze.passes.rows.ops import RowOp

T = TypeVar("T")

MOST_SIBLINGS = 4
"""The products with one left operand that a kernel holds at once."""


@dataclass(frozen=True)
class Contraction(RowOp):
    """Operands of float32 are multiplied as TF32."""

    bounded: bool
    """Whether its last two operands are int32 matrices, with the first term and the end of the sums for each member of
    the batch and each `GRANULE` rows. Terms outside them may be left out, and those outside their granules are.
    """

    def bounds(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[-2:] if self.bounded else ()


@dataclass(frozen=True)
class TiledDot(Contraction):
    """[batch, rows, depth] times [batch, depth, columns]."""

    dtype: DType
    shared_by: int = 1
    """How many members of the batch the bounds divide the depth between."""
    is_symmetric: bool = False
    """Whether the right operand is the left one transposed, and only the lower half is to be multiplied."""

    def result_types(self, operands: Types) -> Results:
        left, right = operands[:2]
        return (TensorType((*left.shape[:2], right.shape[2]), self.dtype),)


@dataclass(frozen=True)
class Pivot(Op):
    """In a sweep's function: the greatest operand in its row so far, and at least in this step, kept finite."""

    def result_types(self, operands: Types) -> Results:
        return (TensorType((), F32),)


class Total(NamedTuple):
    """What a sweep accumulates along each row."""

    combiner: Graph | None
    """A reduction takes its inputs and then its identities from the function. None takes the left operand of a
    product, whose result is float32.
    """
    online: bool = False
    """Whether it is a sum of multiples of exp(-pivot), and so is rescaled whenever the pivot grows."""
    is_split: bool = False
    """Whether a product takes two left operands, and adds up both."""
    in_order: Graph | None = None
    """A cheaper combiner, which is right if its left operands come from earlier columns."""

    @property
    def arity(self) -> int:
        return len(self.combiner.parameters) if self.combiner else 1 + self.is_split


class SweepBody(NamedTuple):
    """What a sweep computes. Its rounding is decided already, so it is held where no pass enters its graphs."""

    function: Graph
    """It maps an element of each transient and of each side to the elements that the totals take."""
    totals: tuple[Total, ...]
    mask: tuple[int, bool] | None = None
    """For a bounded sweep: the place of its mask among the function's nodes, and the truth of that where it is open."""


@dataclass(frozen=True)
class Sweep(Contraction):
    """Reduces a function of some products along its rows, or multiplies it again, and never stores it.

    The *transients* are those products, and the *sides* are its other inputs. All are [batch, rows, columns].
    The operands are a left and a right one for each transient, a right one for each total that is a product, and the
    sides. A float32 right operand of a total has each eight of its rows in the order 0, 2, 4, 6, 1, 3, 5, 7.
    Before any bounds stand two more like them, between which the mask is open throughout.
    """

    transients: int
    body: SweepBody

    def partition(self, operands: Sequence[T]) -> tuple[list[tuple[T, T]], Sequence[T], Sequence[T]]:
        """The operands of the transients, the right operands of the totals, and the sides."""
        first = 2 * self.transients
        stop = first + sum(total.combiner is None for total in self.body.totals)
        pairs = list(zip(operands[0:first:2], operands[1:first:2]))
        return pairs, operands[first:stop], operands[stop : len(operands) - 4 * self.bounded]

    def result_types(self, operands: Types) -> Results:
        rows, rights = operands[0].shape[:2], iter(self.partition(operands)[1])
        types: list[TensorType] = []
        for combiner, *_ in self.body.totals:
            if combiner:
                types += [TensorType(rows, result.dtype) for result in combiner.results]
            else:
                types.append(TensorType((*rows, next(rights).shape[2]), F32))
        return tuple(types)
