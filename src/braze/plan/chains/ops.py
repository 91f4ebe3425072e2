"""The operation for one pass over a product that is not stored as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from braze.ir import ops
from braze.ir.expr import Expr
from braze.ir.graph import Graph
from braze.ir.ops import Results, Types
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, DType, Shape, TensorType
from braze.passes.rows.ops import RowOp
from braze.runtime.target import WARP

BLOCK_ROWS = 16
"""The rows of one matrix instruction."""
QUAD = 4
"""The neighbouring threads that share a row in one."""
RESULT_WIDTH = 4
"""The neighbouring results that a thread holds, unless a second product needs more."""
PIVOT_SLACK = 4.0
"""How far a logit may be above the pivot. With none, some row of a warp would move its pivot on most turns."""


def load_width(dtype: DType) -> int:
    return 16 // dtype.itemsize


def depth_vectors(depth: int, dtype: DType) -> int:
    """How many vectors of each row a thread holds."""
    return ceil_div(depth, QUAD * load_width(dtype))


def padded_width(width: int) -> int:
    return round_up(width, QUAD * RESULT_WIDTH)


@dataclass(frozen=True)
class Tiling:
    """A warp keeps its rows of the left operand in registers, while the right one passes through shared memory."""

    warps: int
    blocks: int
    """The blocks of rows that each warp holds."""
    width: int
    """The neighbouring columns that a thread takes on each turn."""
    strips: int
    """How many such runs it takes."""
    staged: int
    """The columns that are in shared memory at once: a tile."""
    tiles: int
    """The tiles that each block takes. If a row has more, several blocks each reduce a part of it."""
    min_blocks: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def rows(self) -> int:
        return self.warps * self.blocks * BLOCK_ROWS

    @property
    def turn(self) -> int:
        """The columns that a warp takes at a time."""
        return self.strips * QUAD * self.width

    def parts(self, columns: int) -> int:
        return ceil_div(columns, self.staged * self.tiles)


@dataclass(frozen=True)
class Reduction:
    combiner: Graph
    identities: tuple[ops.Constant, ...]
    in_order: Graph | None = None
    """A cheaper combiner, for an element that comes after all those in the total."""
    online: bool = False
    """Whether it is a sum that is rescaled when the pivot moves."""

    @property
    def inputs(self) -> int:
        return len(self.identities)


@dataclass(frozen=True)
class Stored:
    type: TensorType
    position: Expr
    """Where an element is stored, in terms of the axes batch, rows and columns."""
    inputs = 1


@dataclass(frozen=True)
class SecondProduct:
    online: bool
    divisor: int | None = None
    """The consumer whose totals divide its own."""
    landing: Stored | None = None
    """Where its results go if they are final, in terms of batch, rows and width."""
    inputs = 1


@dataclass(frozen=True)
class Pivot:
    """Takes logits, and keeps for each row one that is near the largest so far. It precedes all other consumers."""

    inputs = 1


Consumer = Reduction | SecondProduct | Stored | Pivot


@dataclass(frozen=True)
class Consumers:
    """Its graphs have their roundings fixed, so they are kept where no pass looks."""

    map: Graph
    """From scalars of the product, the pivot and each side, to the inputs of all the ends in turn."""
    ends: tuple[Consumer, ...]


@dataclass(frozen=True)
class ChainPass(RowOp):
    """For operands left [batch, rows, depth], right [batch, columns, depth], *sides [batch, rows, columns], and a
    factor [batch, width, columns] for each second product. Reductions and pivots give [batch, parts, rows], and
    second products [batch, parts, rows, width].
    """

    consumers: Consumers
    tiling: Tiling

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        (batch, rows, _), columns = operands[0], operands[1][1]
        return batch * self.tiling.parts(columns) * ceil_div(rows, self.tiling.rows), self.tiling.threads

    def result_types(self, operands: Types) -> Results:
        (batch, rows, _), columns = operands[0].shape, operands[1].shape[1]
        shape = batch, self.tiling.parts(columns), rows
        factors = iter(operands[len(self.consumers.map.parameters) :])
        results: list[TensorType] = []
        for end in self.consumers.ends:
            match end:
                case Reduction():
                    results += [TensorType(shape, result.dtype) for result in end.combiner.results]
                case SecondProduct():
                    in_parts = TensorType((*shape, next(factors).shape[1]), F32)
                    results.append(end.landing.type if end.landing else in_parts)
                case Stored():
                    results.append(end.type)
                case Pivot():
                    results.append(TensorType(shape, F32))
        return tuple(results)
