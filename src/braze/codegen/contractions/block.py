"""What every role in a contraction's block knows: its tiles, its shared memory, and how to compute an element."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from braze.codegen.contractions.rings import PlacedRing
from braze.codegen.stages.elemental import Elemental
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import HALF_OF_TF32, TF32_NAN, Fragment, Panels, Uniform
from braze.codegen.tile.ir import Memory, Tile
from braze.cost.tensor_cores import BARRIER_BYTES, GRANULE, SLAB_BYTES, WARP_ROWS
from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import ZERO, Expr, Lookup, Var, const, delinearise, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import identity_position
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, I32, DType
from braze.passes.contractions.ops import Contraction
from braze.plan.contractions.loads import Operand, operands_of
from braze.plan.contractions.step import ContractionStep
from braze.plan.fusion.stage import size_of
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.target import WARP


class ResultTile(NamedTuple):
    batch: Expr
    row: Expr
    column: Expr
    """These two number tiles, not elements."""
    first: Expr
    steps: Expr
    """The first step along the depth, and how many follow from there."""


def clamped(coordinate: Expr, extent: int) -> Expr:
    return minimum(coordinate, const(extent - 1))


def vector_in(start: Expr, element: Expr, extent: int) -> tuple[Expr, Expr]:
    """The coordinates of a vector that starts at a multiple of its width, kept in bounds, and their excess."""
    width = element.high + 1
    if extent % width:
        return clamped(start + element, extent), start + element - (extent - 1)
    return clamped(start // width, extent // width) * width + element, start // width - (extent // width - 1)


class Block:
    def __init__(self, step: ContractionStep, site: Site) -> None:
        assert step.schedule and isinstance(step.node.op, Contraction)
        self.step, self.site, self.builder, self.op = step, site, site.builder, step.node.op
        self.work, self.tiling, self.blocks, rings = step.schedule
        self.loaded = {value: site.places[value] for value in step.reads}
        stored = {read.value for root in step.roots for read in root.reads}
        self.staying, self.changing = operands_of([root.node for root in step.roots], stored)
        self.depth = step.node.operands[1].shape[2 if self.work.transients else 1]
        self.dtype = step.node.operands[0].dtype
        self.dtypes = self.dtype, step.node.operands[1].dtype

        start = round_up(site.shared_bytes, 1024)
        self.slabs = start + sum(ring.slots * ring.slot_bytes for ring in rings)
        barriers = self.slabs + self.tiling.warps * SLAB_BYTES
        site.shared_bytes, self.rings = barriers + BARRIER_BYTES, list[PlacedRing]()
        for ring in rings:
            self.rings.append(PlacedRing(ring, start, barriers))
            start, barriers = start + ring.slots * ring.slot_bytes, barriers + self.rings[-1].barrier_bytes
        self.turns = barriers
        """Where the two mbarriers lie by which warpgroups that alternate let each other multiply."""
        self.lane = site.thread % WARP
        self.warp = self._uniform(self.builder.index(site.thread // WARP, I32), self.tiling.threads // WARP)

    def _uniform(self, word: Tile, extent: int) -> Expr:
        return self.builder.bind(self.builder.obtain(Uniform(), I32, word), extent)

    @property
    def consumer(self) -> Expr:
        """The number of a consumer's warp."""
        return self.warp % self.tiling.warps

    def shared(self, dtype: DType, *, swizzled: bool = False) -> Memory:
        """All of shared memory. The kernel orders its own accesses, so no barrier is derived for these."""
        return Memory(dtype, "shared", swizzled=swizzled)

    def elemental(
        self,
        layout: Layout,
        held: Mapping[Value, Tile] | None = None,
        early: Callable[[Access], Tile | None] = lambda access: None,
    ) -> Elemental:
        return Elemental(self.builder, layout, self.loaded, {} if held is None else held, early)

    def element(self, value: Value, *coordinates: Expr) -> Tile:
        layout = Layout.at(value.shape, *coordinates)
        return self.elemental(layout).tile(Access(value, identity_position(value.shape)))

    def plain_loads(self, wanted: Sequence[Access], held: Container[Value] = ()) -> list[Access]:
        """The loads that some elements are computed from, but for those that need an index from memory."""
        found = list(dict.fromkeys(wanted))
        for access in found:
            if access.value not in self.loaded and access.value not in held:
                found += [operand for operand in operand_accesses(*access) if operand not in found]
        loads = (access for access in found if access.value in self.loaded)
        return [load for load in loads if not any(isinstance(atom, Lookup) for atom in load.position.atoms())]

    def evaluate(self, wanted: Value, known: dict[Value, Tile], other: Callable[[Value], Tile]) -> Tile:
        """A value of a scalar function. `other` gives those that are neither constants nor elementwise."""
        pending = [wanted]
        while pending:
            value = pending[-1]
            if value in known:
                pending.pop()
            elif missing := [operand for operand in value.operands if operand not in known]:
                pending += missing
            elif isinstance(value.op, ops.Elementwise):
                known[value] = self.builder.apply(value.op, *map(known.__getitem__, value.operands))
            else:
                known[value] = (
                    self.builder.literal(op.array) if isinstance(op := value.op, ops.Constant) else other(value)
                )
        return known[wanted]

    def _coordinates(self, number: Expr) -> list[Expr]:
        """Tiles that run together lie in a band of rows, so that they share operands in the second-level cache."""
        batch, rows, columns = self.tiling.tiles(self.work)
        if self.work.is_symmetric:
            return self._below_diagonal(number)

        def footprint(band: int) -> int:
            across = min(ceil_div(self.blocks, band), columns)
            return ceil_div(self.blocks, across) * self.tiling.rows + across * self.tiling.columns

        band = min((band for band in range(1, min(rows, self.blocks) + 1) if rows % band == 0), key=footprint)
        member, major, column, minor = delinearise(number, [batch, rows // band, columns, band])
        return [member, major * band + minor, column]

    def _chosen(self, excess: Expr, within: Expr, beyond: Expr, extent: int) -> Expr:
        """`within` if the excess is at most zero, and otherwise `beyond`."""
        builder = self.builder
        choices = (builder.index(each, I32) for each in (within, beyond))
        return builder.bind(builder.call(Fn.SELECT, builder.mask([excess]), *choices), extent)

    def _below_diagonal(self, number: Expr) -> list[Expr]:
        """The columns of tiles get shorter evenly, so the first and the last, and so on inwards, make equal pairs."""
        (batch, rows, columns), slope = self.tiling.tiles(self.work), self.tiling.columns // self.tiling.rows
        member, own = delinearise(number, [batch, self.tiling.tile_count(self.work) // batch])
        length = 2 * rows - slope * (columns - 1)
        pair, place = own // length, own % length
        row, last = place + pair * slope, rows - 1
        later_row = self._chosen(row - last, row, place + (rows - length), rows)
        return [member, later_row, self._chosen(row - last, pair, columns - 1 - pair, columns)]

    @contextmanager
    def each_tile(self, consumer: Expr | None = None) -> Iterator[ResultTile]:
        """The loop over this block's tiles. Under a causal mask a tile's work grows with its row, so each block of a
        bounded sweep takes them in pairs, from both ends. A warpgroup that alternates gives its number as `consumer`.
        """
        builder, blocks, (batch, rows, _) = self.builder, self.blocks, self.tiling.tiles(self.work)
        is_paired = self.work.bounded and self.work.transients and rows % 2 == 0 and batch * rows >= 2 * blocks
        count = self.tiling.tile_count(self.work) // (2 if is_paired else 1)
        turns = const(count // blocks) if count % blocks == 0 else (count + blocks - 1 - self.site.block) // blocks
        own = (turns + 1 - consumer) // 2 if consumer else turns * (1 + bool(is_paired))
        with builder.loop(own) as self.turn:
            turn = self.turn * 2 + consumer if consumer else self.turn
            if is_paired:
                member, near = delinearise(clamped(turn // 2 * blocks + self.site.block, count), [batch, rows // 2])
                row, column = self._chosen(turn % 2, rows - 1 - near, near, rows), ZERO
            else:
                member, row, column = self._coordinates(clamped(turn * blocks + self.site.block, count))
            yield ResultTile(member, row, column, *self._steps(member, row))

    def _steps(self, member: Expr, row: Expr) -> tuple[Expr, Expr]:
        builder, depth, steps = self.builder, self.tiling.depth, ceil_div(self.depth, self.tiling.depth)
        if not self.op.bounded:
            return ZERO, const(steps)
        granule = row * self.tiling.rows // GRANULE
        first, stop = (
            builder.call(Fn.MIN, builder.call(Fn.MAX, self.element(bound, member, granule), 0), self.depth)
            for bound in self.op.bounds(self.step.node.operands)
        )
        first, stop = (builder.call(Fn.DIV, each, depth) for each in (first, builder.call(Fn.ADD, stop, depth - 1)))
        count = builder.call(Fn.MAX, builder.call(Fn.SUB, stop, first), 0)
        return self._uniform(first, steps + 1), self._uniform(count, steps + 1)

    def depth_start(self, tile: ResultTile, step: Expr) -> Expr:
        return clamped(tile.first + step, ceil_div(self.depth, self.tiling.depth)) * self.tiling.depth

    def warp_row(self, tile: ResultTile) -> Expr:
        """The first of a consumer warp's rows."""
        return tile.row * self.tiling.rows + self.consumer * WARP_ROWS % self.tiling.rows

    def fragment(self, half: Fragment | None, columns: int) -> Fragment:
        """The variables for so many columns of accumulators. Fragments of the same rows must share their `half`."""
        own = half.half if half else self.builder.variable(ir.UNROLLED, 2)
        return Fragment(own, self.builder.variable(ir.UNROLLED, columns // 8), self.builder.variable(ir.VECTOR, 2))

    def fragment_point(self, fragment: Fragment) -> tuple[Expr, Expr]:
        """The row within the warp's, and the first column of the pair, that a register holds."""
        return self.lane // 4 + fragment.half.expr * 8, fragment.block.expr * 8 + self.lane % 4 * 2

    def matrix(self, placed: PlacedRing, slot: Expr, operand: Operand, *, is_left: bool = False) -> tuple[Expr, Panels]:
        """Where a warpgroup finds an operand. Of a left one it takes its own 64 rows."""
        _, panel_bytes = operand.load.panels(self.tiling)
        own = (
            self.consumer // 4 % (self.tiling.rows // 64) * (64 * LINE_BYTES if operand.depth_is_minor else panel_bytes)
            if is_left
            else ZERO
        )
        return placed.offset(slot) + placed.ring.offsets[operand.load] + own, Panels(
            operand.depth_is_minor, panel_bytes
        )

    def turned(self, placed: PlacedRing, slot: Expr, left: Operand, fragment: Fragment) -> Tile:
        """Loads a warp's rows of a float32 operand whose lines lie along the rows, as `Multiply` takes them."""
        line, (_, panel_bytes) = LINE_BYTES // self.dtype.itemsize, left.load.panels(self.tiling)
        first = self.consumer * WARP_ROWS % self.tiling.rows
        start = (
            placed.offset(slot) + placed.ring.offsets[left.load] + first // line * panel_bytes
        ) // self.dtype.itemsize
        term = fragment.block.expr * 8 + fragment.element.expr * 4 + self.lane % 4
        position = start + term * line + first % line + self.fragment_point(fragment)[0]
        return self.builder.current(self.shared(self.dtype, swizzled=True), position)

    def multiplied_depth(self, depth: int) -> int:
        """Rounds a depth up to whole instructions."""
        return round_up(depth, 32 // self.dtype.itemsize)

    def as_terms(self, tile: Tile, *excesses: Expr) -> Tile:
        """Zeroes a tile where an excess is positive, and rounds a float32, whose low 13 bits `wgmma` ignores."""
        builder = self.builder
        if tile.dtype == F32 and self.tiling.on_hopper:
            rounded = builder.call(Fn.ADD, builder.call(Fn.BITCAST, tile, dtype=I32), HALF_OF_TF32)
            bits = builder.call(Fn.SELECT, builder.call(Fn.EQ, tile, tile), rounded, TF32_NAN)
            tile = builder.call(Fn.BITCAST, bits, dtype=F32)
        return builder.call(Fn.SELECT, builder.mask(excesses), tile, 0) if any(e.high > 0 for e in excesses) else tile


class EarlyLoads:
    """Loads what an iteration needs one iteration ahead, so that the loop does not wait for memory."""

    def __init__(self, block: Block, loads: Sequence[Access], layout: Layout, registers: int) -> None:
        """`layout` is that of the first iteration. The largest loads are taken that fit in so many registers."""
        self.block, self._declared = block, dict[Access, Tile]()

        def dims(access: Access) -> set[Var]:
            coordinates = (layout.coordinates[variable] for variable in access.position.variables)
            return {dim for coordinate in coordinates for dim in coordinate.variables if ir.is_register(dim)}

        def words(access: Access) -> int:
            return ceil_div(access.value.dtype.itemsize * size_of(dims(access)), 4)

        elemental = block.elemental(layout)
        for access in sorted(loads, key=words, reverse=True):
            if words(access) <= registers:
                registers -= words(access)
                self._declared[access] = block.builder.declare(elemental.tile(access), dims(access))

    def advance(self, following: Layout | None) -> Callable[[Access], Tile | None]:
        """Gives this iteration's loads, and starts those of the following one."""
        builder = self.block.builder
        current = {access: builder.read(declared) for access, declared in self._declared.items()}
        if following:
            elemental = self.block.elemental(following)
            for access, declared in self._declared.items():
                builder.assign(declared, elemental.tile(access))
        return current.get
