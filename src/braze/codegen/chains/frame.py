"""Which rows and columns each thread of a pass holds, and what the pass's consumers share."""

from typing import NamedTuple

import numpy as np

from braze.codegen.chains.fragments import Run, Staged
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Tile
from braze.ir.expr import Expr, delinearise
from braze.ir.sizes import ceil_div
from braze.ir.types import F32
from braze.plan.chains.ops import BLOCK_ROWS, QUAD, ChainPass
from braze.plan.kernels.rows import RowStep
from braze.runtime.target import WARP


class Turn(NamedTuple):
    number: Expr
    """The number of the turn within the staged tile."""
    column: Expr
    excess: Expr
    """Positive in the registers that are past the end of the row."""


class ChainFrame(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: ChainPass) -> None:
        left, right, *_ = operands = step.node.operands
        tiling = self.tiling = op.tiling
        (self.batches, self.rows, _), self.columns = left.shape, right.shape[1]
        grid = self.batches, tiling.parts(self.columns), ceil_div(self.rows, tiling.rows)
        super().__init__(step, site)
        builder, site.settings["min_blocks"] = self.builder, tiling.min_blocks
        self.batch, self.part, row_tile = delinearise(self.block, grid)

        block, self.half = builder.variable(ir.UNROLLED, tiling.blocks), builder.variable(ir.UNROLLED, 2)
        self.row_registers = {*block.expr.variables, self.half}
        first_row = row_tile * tiling.rows + (self.thread // WARP * tiling.blocks + block.expr) * BLOCK_ROWS
        self.row = first_row + self.half.expr * (BLOCK_ROWS // 2) + self.thread % WARP // QUAD
        self.strip, self.element = (
            builder.variable(ir.UNROLLED, tiling.strips),
            builder.variable(ir.VECTOR, tiling.width),
        )
        self.column_registers = {*self.strip.expr.variables, self.element}
        self.zero = builder.literal(np.zeros((), F32))

        self.free_results, self.free_factors = iter(step.writes), iter(operands[len(op.consumers.map.parameters) :])
        """The results and factors that no consumer has taken yet."""
        self.factors: list[Staged] = []
        self.pivot: Tile | None = None
        self.online_totals: list[Tile] = []
        self.row_totals: dict[int, Tile] = {}
        """The totals of each reduction that has finished, by its number among the consumers."""

    def run_from(self, first: Expr) -> Run:
        """A thread's columns on the turn that starts at `first`."""
        return Run(first + (self.strip.expr * QUAD + self.thread % QUAD) * self.element.extent, self.element)
