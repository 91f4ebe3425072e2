"""One thread's share of a reduction, while it is under way.

The error of a running sum of floats grows with its length, and in proportion to it if the terms are alike. So a long
sum is taken in chunks of iterations, the totals of those in chunks again, and so on.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from braze.codegen.stages.collectives import Reducing
from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Digits, Grid, Layout
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_div
from braze.ir.types import is_float
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of

# The most iterations in a chunk. Each level of chunks takes as many registers as the sum does, which a thread on a
# GPU cannot spare when it holds many results of a matrix product.
_LONGEST_ON_HOST, _LONGEST_ON_GPU, _LONGEST_IN_PRODUCT = 32, 64, 1024
_FEW_RESULTS = 8
_FEWEST_APART = 8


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
        self._levels: list[list[Tile]] = []
        """The totals of the chunks that have ended, then those of the chunks of chunks, and so on."""
        self._longest = max(self.splits, key=lambda digits: digits.split.loop, default=grid.inner)
        self._chunk = iterations = self._longest.split.loop
        self._sums_apart = False
        """Whether each iteration sums its own products first. Otherwise a chunk would be a chain of all their terms."""
        if self.splits and iterations > 1:
            dims = {dim for split in (grid.inner, *grid.outer) for dim in split.registers} - self._early
            is_product = self._contracts and size_of(dims) > _FEW_RESULTS
            terms = size_of(self._early)
            self._sums_apart = not is_product and terms >= _FEWEST_APART and iterations * terms > _LONGEST_ON_GPU
            most = _LONGEST_ON_HOST if keeps_vectors else _LONGEST_IN_PRODUCT if is_product else _LONGEST_ON_GPU
            depth = ceil_div((iterations - 1).bit_length(), most.bit_length() - 1) if _adds_floats(self.combiner) else 1
            self._chunk = 1 << ceil_div((iterations - 1).bit_length(), depth)
            self._carried, *self._levels = (
                [self.builder.declare(identity, dims) for identity in self._identities] for _ in range(depth)
            )

    def _so_far(self) -> Sequence[Tile]:
        return self._read(self._carried) or self._totals

    def add(self, elemental: Elemental, masking: Layout) -> None:
        builder, stage = self.builder, self.stage
        sources = stage.sources[0].operands if self._contracts else stage.sources
        values = [elemental.tile(Access(source, stage.point)) for source in sources]
        if masking.excesses:  # both factors of a product become zero, since the other could be infinite
            neutral = [builder.zero(values[0].dtype)] * 2 if self._contracts else self._identities
            values = builder.select(builder.mask(masking.excesses), values, neutral)
        dims = self._early & masking.variables
        if self._contracts and not self._sums_apart:
            self._totals = [builder.contract(values[0], values[1], self._so_far()[0], dims)]
        else:
            if self._contracts:
                folded: Sequence[Tile] = [builder.contract(values[0], values[1], self._identities[0], dims)]
            else:
                folded = builder.fold(self.combiner, values, dims)
            self._totals = builder.combine(self.combiner, self._so_far(), folded)
        for carried, total in zip(self._carried, self._totals):
            builder.assign(carried, total)

    def end_iteration(self, digits: Digits, iteration: Expr) -> None:
        """Ends an iteration of the loop over `digits`. A full chunk joins the level above it, and starts again."""
        builder, lower = self.builder, self._carried
        with ExitStack() as branches:
            for upper in self._levels if digits is self._longest else ():
                if iteration.high < self._chunk - 1:
                    break
                branches.enter_context(builder.when(self._chunk - 1 - iteration % self._chunk))
                totals = builder.combine(self.combiner, self._read(upper), self._read(lower))
                for declared, total in zip([*upper, *lower], [*totals, *self._identities]):
                    builder.assign(declared, total)
                lower, iteration = upper, iteration // self._chunk

    def _read(self, declared: Sequence[Tile]) -> list[Tile]:
        return [self.builder.read(total) for total in declared]

    def in_thread(self) -> Reducing:
        whole = self._so_far()
        for level in self._levels:
            whole = self.builder.combine(self.combiner, self._read(level), whole)
        return Reducing(self.combiner, self.builder.fold(self.combiner, whole, self._late))
