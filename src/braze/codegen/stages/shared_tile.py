"""A kernel that passes a tile of each row through shared memory, so that it can reorder it and still use memory in
order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.numbers import Number
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.ir.expr import Expr, const, minimum
from braze.ir.indexing import axis_variables
from braze.ir.types import I32
from braze.passes.rows.ops import StagedOp
from braze.plan.kernels.rows import RowStep


class StagedKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: StagedOp, rows: int = 1) -> None:
        self.row_count, self.length = step.node.operands[0].shape
        tiles = op.tiles(self.length)
        super().__init__(step, site)
        self.tile, self.held, self.capacity = op.tile, op.held, op.tile * rows
        self.first_row, self.tile_start = self.block // tiles * rows, self.block % tiles * op.tile
        self.register = self.builder.variable(ir.UNROLLED, op.held).expr

    def number(self, value: Expr) -> Number:
        return Number(self.builder, self.builder.index(value, I32))

    def put(self, memories: Sequence[Memory], position: Expr, tiles: Sequence[Tile], *conditions: Tile) -> None:
        for memory, tile in zip(memories, tiles, strict=True):
            self.builder.store(ir.Store((memory,), position), [tile], self.builder.mask([], *conditions))

    def take(self, memories: Sequence[Memory], position: Expr) -> list[Tile]:
        return [self.builder.load(memory, position) for memory in memories]

    def layout(self, row: Expr, position: Expr) -> Layout:
        coordinates = zip(axis_variables((self.row_count, self.length)), (row, position))
        excesses = row - (self.row_count - 1), position - (self.length - 1)
        return Layout({axis: minimum(at, const(axis.high)) for axis, at in coordinates}, excesses)

    def staged_layout(self, flat: Expr) -> Layout:
        """The layout of the element that has the place `flat` among the block's."""
        return self.layout(self.first_row + flat // self.tile, self.tile_start + flat % self.tile)

    @contextmanager
    def stripes(self, *, unrolled: bool = True) -> Iterator[Expr]:
        """A step in which neighbouring threads have neighbouring elements. Yields their places among the block's."""
        iterations = nullcontext(self.register) if unrolled else self.builder.loop(const(self.held))
        with self.builder.step(), iterations as iteration:
            yield iteration * self.threads + self.thread
