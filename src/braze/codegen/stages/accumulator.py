"""One thread's share of a reduction, while it is under way."""

import math
from collections.abc import Sequence

import numpy as np

from braze.codegen.stages.collectives import Reducing
from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Digits, Grid, Layout
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import ops
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_power_of_two
from braze.ir.types import is_float
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Access, Stage

_LONGEST_SUM = 1024
"""In iterations of a loop. The error of a running sum of floats grows with its length, so a longer one goes
in chunks.
"""


def _adds_floats(combiner: Combiner) -> bool:
    steps = (op for op, _ in combiner.steps if isinstance(op, ops.Elementwise))
    return any(op.fn in (Fn.ADD, Fn.FMA) and is_float(op.dtype) for op in steps)


class Accumulator:
    def __init__(self, stage: Stage, region: Region, grid: Grid, outside: Elemental, *, keeps_vectors: bool) -> None:
        """`outside` has the layout around its loops. A processor with vector arithmetic `keeps_vectors` apart
        in them.
        """
        assert isinstance(stage.node.op, ops.Reduce)
        self.stage, self.builder, self.combiner = stage, outside.builder, Combiner.of(stage.node.op.combiner)
        self.splits: list[Digits] = [] if stage.reduced_axes.isdisjoint(region.inner_axes) else [grid.inner]
        self.splits += grid.outer if stage in region.column_reductions else []
        product = stage.sources[0]
        self._contracts = stage.sums_products and not outside.is_loaded(product) and product not in region.producers

        registers = {dim for split in self.splits for dim in split.registers}
        self._late = {dim for dim in registers if keeps_vectors and ir.is_vector(dim)}
        self._early = registers - self._late
        self._identities = [outside.tile(Access(value, ZERO)) for value in stage.node.operands[len(stage.outputs) :]]
        self._totals: Sequence[Tile] = self._identities
        self._carried: list[Tile] = []
        self._chunks: list[Tile] = []
        """The totals of the chunks that have ended."""
        self._chunk_iterations = ceil_power_of_two(math.isqrt(grid.inner.split.loop))
        if any(split.split.loop > 1 for split in self.splits):
            dims = {dim for split in (grid.inner, *grid.outer) for dim in split.registers} - self._early
            self._carried = [self.builder.declare(identity, dims) for identity in self._identities]
            if (
                grid.inner.split.loop > _LONGEST_SUM
                and stage not in region.column_reductions
                and _adds_floats(self.combiner)
            ):
                self._chunks = [self.builder.declare(identity, dims) for identity in self._identities]

    def _so_far(self) -> Sequence[Tile]:
        return [self.builder.read(total) for total in self._carried] or self._totals

    def add(self, elemental: Elemental, masking: Layout) -> None:
        builder, stage = self.builder, self.stage
        sources = stage.sources[0].operands if self._contracts else stage.sources
        values = [elemental.tile(Access(source, stage.point)) for source in sources]
        if masking.excesses:  # both factors of a product become zero, since the other could be infinite
            neutral = [builder.literal(np.zeros((), values[0].dtype))] * 2 if self._contracts else self._identities
            values = builder.select(builder.mask(masking.excesses), values, neutral)
        dims = self._early & masking.variables
        if self._contracts:
            self._totals = [builder.contract(values[0], values[1], self._so_far()[0], dims)]
        else:
            folded = builder.fold(self.combiner, values, dims)
            self._totals = builder.combine(self.combiner, self._so_far(), folded)
        for carried, total in zip(self._carried, self._totals):
            builder.assign(carried, total)

    def end_iteration(self, iteration: Expr) -> None:
        """After the last iteration of a chunk, its total joins those before it and the running sum starts again."""
        if self._chunks and iteration.terms:
            with self.builder.when(self._chunk_iterations - 1 - iteration % self._chunk_iterations):
                for declared, total in zip([*self._chunks, *self._carried], [*self._whole(), *self._identities]):
                    self.builder.assign(declared, total)

    def _whole(self) -> Sequence[Tile]:
        ended = [self.builder.read(total) for total in self._chunks]
        return self.builder.combine(self.combiner, ended, self._so_far()) if ended else self._so_far()

    def in_thread(self) -> Reducing:
        return Reducing(self.combiner, self.builder.fold(self.combiner, self._whole(), self._late))
