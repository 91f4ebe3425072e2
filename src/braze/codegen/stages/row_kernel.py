"""What the kernel of every row operation has: a builder, its operands' elements, and its results' memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Memory, Tile
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import Expr, Var
from braze.ir.graph import Value
from braze.ir.indexing import identity_position
from braze.ir.types import DType
from braze.plan.fusion.stage import Stage
from braze.plan.kernels.rows import POSITION_IN_RESULT, RowStep


class RowKernel:
    def __init__(self, step: RowStep, site: Site) -> None:
        self.step, self.site, self.builder = step, site, site.builder
        self.block, self.thread = site.block, site.thread
        self.blocks, self.threads = step.launch

    def memory(self, value: Value) -> Memory:
        """Only for a stage that is a whole kernel, since inside a tree a value may lie elsewhere in its memory."""
        return self.site.places[value].memory

    def _elemental(self, layout: Layout, known: Mapping[Value, Tile]) -> Elemental:
        return Elemental(self.builder, layout, {value: self.site.places[value] for value in self.step.reads}, known)

    def elements(self, operands: Sequence[Value], layout: Layout) -> list[Tile]:
        """`layout` gives a coordinate for each of the `axis_variables` of the operands' shape."""
        elemental = self._elemental(layout, {})
        return [elemental.tile(Access(operand, identity_position(operand.shape))) for operand in operands]

    def store_results(self, tiles: Sequence[Tile], layout: Layout) -> None:
        """`layout` is over the results' axes. The step's consumers are computed here, from the tiles."""
        step, like = self.step, self.step.node.results[0]
        position = identity_position(like.shape).substitute(layout.coordinates)
        known = {v: self.builder.convert(tile, v.dtype) for v, tile in zip(step.node.results, tiles, strict=True)}
        stores = [(result, position, tile) for result, tile in known.items()]
        elemental = self._elemental(Layout({Var(POSITION_IN_RESULT, like.type.size): position}), known)
        for stage in step.consumers:
            (output,) = stage.outputs
            if isinstance(stage.node.op, ops.Scatter):
                self._scatter(stage, stage.node.op, elemental, layout.excesses)
                continue
            stores.append((output, elemental.locate(stage.destination), elemental.tile(Access(output, stage.point))))
        for value, at, tile in stores:
            if value not in step.unstored:
                place = self.site.places[value]
                mask = self.builder.mask(layout.excesses + place.excesses)
                self.builder.store(ir.Store((place.memory,), place.locate(at)), [tile], mask)

    def _scatter(self, stage: Stage, op: ops.Scatter, elemental: Elemental, excesses: tuple[Expr, ...]) -> None:
        update, allowed, *_ = (elemental.tile(Access(source, stage.point)) for source in stage.sources)
        place, combiner = self.site.places[stage.outputs[0]], Combiner.of(op.combiner) if op.combiner else None
        collides, position = bool(combiner) and not op.unique, place.locate(elemental.locate(stage.destination))
        store = ir.Store((place.memory,), position, combiner, collides, by_warp=collides, may_collide=not op.unique)
        self.builder.store(store, [update], self.builder.mask(excesses + place.excesses, allowed))

    def unstack(self, tiles: Sequence[Tile], register: Expr) -> list[list[Tile]]:
        """The tiles at each value of a register variable, which is a constant if it has only one."""
        if not register.variables:
            return [list(tiles)]
        (dim,) = register.variables
        return [[self.builder.pick(tile, dim, index) for tile in tiles] for index in range(dim.extent)]

    def stack(self, parts: Sequence[Sequence[Tile]], register: Expr) -> list[Tile]:
        if not register.variables:
            return list(parts[0])
        (dim,) = register.variables
        return [self.builder.stack(tiles, dim) for tiles in zip(*parts)]

    def declare(self, dtypes: Iterable[DType], dims: Collection[Var]) -> list[Tile]:
        return [self.builder.declare(self.builder.zero(dtype), dims) for dtype in dtypes]

    def assign(self, declared: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        for pair in zip(declared, tiles, strict=True):
            self.builder.assign(*pair)

    def read(self, declared: Sequence[Tile]) -> list[Tile]:
        return [self.builder.read(each) for each in declared]
