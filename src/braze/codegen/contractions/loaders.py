"""The roles that fill the rings: one warp that starts the copies of boxes, and workers that compute the rest."""

import math
from collections.abc import Callable, Sequence

from braze.codegen.contractions.block import Block, EarlyLoads, ResultTile, clamped, vector_in
from braze.codegen.contractions.rings import Cursor, PlacedRing
from braze.codegen.stages.layout import Layout
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import ArriveAfterCopies, Elect, Fence, TensorCopy
from braze.codegen.tile.ir import Tile
from braze.ir.accesses import Access
from braze.ir.expr import ZERO, Expr, Lookup, const, delinearise
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables, identity_position
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import BOOL, F32
from braze.passes.contractions.boxes import ALIGNMENT, SWIZZLED_LINES, Boxes, contiguous_axis, window_variables
from braze.passes.contractions.ops import Sweep
from braze.plan.contractions.loads import Along, Load
from braze.plan.schedules.schedule import Scope
from braze.runtime.executable.kernel import LINE_BYTES, TensorMap
from braze.runtime.target import WARP


def copied_loads(placed: PlacedRing) -> list[Load]:
    return [each for each in placed.ring.offsets if isinstance(each, Load) and isinstance(each.source, Boxes)]


def computed_parts(placed: PlacedRing) -> list[Load | Value]:
    return [each for each in placed.ring.offsets if each not in copied_loads(placed)]


def _corner(block: Block, load: Load, tile: ResultTile, step: Expr) -> list[Expr]:
    """Where a load's tile starts along its two axes."""
    numbers = {Along.ROWS: tile.row, Along.COLUMNS: tile.column, Along.WHOLE: ZERO}
    return [
        block.depth_start(tile, step) if along is Along.DEPTH else numbers[along] * size
        for along, size in zip(load.along, load.tile(block.tiling))
    ]


_Filler = Callable[[Expr], None]
"""Fills the next slot of a ring, for the step with this number."""


def _fill_rings(block: Block, rings: Sequence[PlacedRing], filler: Callable[[Cursor, ResultTile], _Filler]) -> None:
    cursors = [Cursor(block.builder, placed, fills=True) for placed in rings]
    with block.each_tile() as tile:
        for cursor in reversed(cursors):
            fill = filler(cursor, tile)
            with block.builder.loop(tile.steps if cursor.placed is block.rings[0] else const(1)) as step:
                fill(step)


class Copier:
    def __init__(self, block: Block) -> None:
        self.block, self.maps = block, dict[TensorMap, None]()
        _fill_rings(block, [placed for placed in block.rings if copied_loads(placed)], self._filler)

    def _filler(self, cursor: Cursor, tile: ResultTile) -> _Filler:
        builder, placed = self.block.builder, cursor.placed

        def fill(step: Expr) -> None:
            # Indices are looked up before the wait, which hides their latency.
            copies = [copy for load in copied_loads(placed) for copy in self._copies(load, placed, tile, step)]
            slot = cursor.acquire()
            with builder.branch(builder.obtain(Elect(), BOOL), uniform=False):
                for view, minor, major, plane, offset in copies:
                    builder.issue(
                        TensorCopy(view, minor, major, plane, placed.offset(slot) + offset, placed.full(slot))
                    )
                builder.issue(ArriveAfterCopies(placed.full(slot), sum(view.lines for view, *_ in copies) * LINE_BYTES))

        return fill

    def _copies(
        self, load: Load, placed: PlacedRing, tile: ResultTile, step: Expr
    ) -> list[tuple[TensorMap, Expr, Expr, Expr, int]]:
        """For each box: its map, its coordinates there, and its offset in a slot.

        Each window is a plane of the map. A box past the last one lies outside that plane, where TMA reads zeros.
        """
        block, boxes, size = self.block, load.source, load.itemsize
        assert isinstance(boxes, Boxes)
        (panels, panel_bytes), height = load.panels(block.tiling), load.tile(block.tiling)[1]
        if load.along[1] is Along.ROWS:  # Whatever stays in the other rows reaches no result.
            height = min(height, round_up(load.extents[1], SWIZZLED_LINES))
        counts = [extent // window for extent, window in zip(load.extents, boxes.windows)]
        lines = height if counts[1] == 1 else math.gcd(height, boxes.windows[1])
        unit = boxes.start.alignment or ALIGNMENT // size
        view = TensorMap(
            block.loaded[boxes.base].memory.number,
            0,
            size,
            (*boxes.windows, boxes.start.high // unit + 1),
            (boxes.pitch * size, unit * size),
            lines,
            block.dtype == F32,
        )
        self.maps[view], corner, copies = None, _corner(block, load, tile, step), []
        for panel in range(panels):
            for line in range(0, height, lines):
                point = corner[0] + panel * (LINE_BYTES // size), corner[1] + line
                windows = [clamped(at // window, count) for at, window, count in zip(point, boxes.windows, counts)]
                minor, major = (at - each * window for at, each, window in zip(point, windows, boxes.windows))
                offset = placed.ring.offsets[load] + panel * panel_bytes + line * LINE_BYTES
                layout = Layout(dict(zip(window_variables(block.work.batch, *counts), (tile.batch, *windows))))
                copies.append((view, minor, major, self._located(boxes, boxes.start // unit, layout), offset))
        return copies

    def _located(self, boxes: Boxes, position: Expr, layout: Layout) -> Expr:
        elemental, named = self.block.elemental(layout), {repr(index): index for index in boxes.indices}
        for atom in position.atoms():
            if isinstance(atom, Lookup):
                elemental.tile(Access(named[atom.source], atom.position))
        return elemental.locate(position)


class Workers:
    def __init__(self, block: Block, worker: Expr) -> None:
        self.block, self.builder, self.worker = block, block.builder, worker
        _fill_rings(block, [placed for placed in block.rings if computed_parts(placed)], self._filler)

    def _filler(self, cursor: Cursor, tile: ResultTile) -> _Filler:
        placed, builder = cursor.placed, self.builder
        parts = computed_parts(placed)
        computers = [self._operand(part, tile) for part in parts if isinstance(part, Load)]

        def fill(step: Expr) -> None:
            stores = [compute(step) for compute in computers]
            stores += self._staged([part for part in parts if isinstance(part, Value)], tile, step)
            slot = cursor.acquire()
            for part, (values, position, excess) in zip(parts, stores, strict=True):
                memory = self.block.shared(values.dtype, swizzled=isinstance(part, Load))
                start = (placed.offset(slot) + placed.ring.offsets[part]) // values.dtype.itemsize
                builder.store(ir.Store((memory,), start + position), [values], builder.mask([excess]))
            builder.issue(Fence())
            builder.issue(ir.Barrier(Scope.WARP))
            cursor.release(slot, builder.mask([self.worker % WARP]))

        return fill

    def _dealt(self, count: int) -> tuple[Expr, Expr]:
        """Deals so many items out to the workers. Returns the item of each register, and its excess."""
        workers = self.block.tiling.workers
        item = self.builder.variable(ir.UNROLLED, ceil_div(count, workers)).expr * workers + self.worker
        return clamped(item, count), item - (count - 1)

    def _operand(self, load: Load, tile: ResultTile) -> Callable[[Expr], tuple[Tile, Expr, Expr]]:
        assert not isinstance(load.source, Boxes)
        (operand, minor), (length, height), line = (
            load.source,
            load.tile(self.block.tiling),
            LINE_BYTES // load.itemsize,
        )
        width = ALIGNMENT // load.itemsize
        element, (vector, surplus) = self.builder.variable(ir.VECTOR, width).expr, self._dealt(length * height // width)
        # Neighbouring threads go along the axis on which the source is contiguous, even if their vectors do not.
        is_turned = contiguous_axis(operand) != minor
        across, along = (
            (vector % height, vector // height) if is_turned else delinearise(vector, [height, length // width])
        )
        along *= width
        variables, whole = axis_variables(operand.shape), Access(operand, identity_position(operand.shape))

        def layout(step: Expr) -> Layout:
            start, first_line = _corner(self.block, load, tile, step)
            points = (
                vector_in(start + along, element, load.extents[0]),
                vector_in(first_line + across, ZERO, load.extents[1]),
            )
            coordinates = {variables[0]: tile.batch, variables[minor]: points[0][0], variables[3 - minor]: points[1][0]}
            return Layout(coordinates, tuple(excess for _, excess in points))

        early = EarlyLoads(self.block, self.block.plain_loads([whole]), layout(ZERO), self.block.tiling.registers // 3)

        def compute(step: Expr) -> tuple[Tile, Expr, Expr]:
            loads = early.advance(layout(step + 1) if Along.DEPTH in load.along else None)
            values = self.block.elemental(now := layout(step), early=loads).tile(whole)
            position = (along // line * height + across) * line + along % line + element
            return self.block.as_terms(values, *now.excesses), position, surplus

        return compute

    def _staged(self, values: Sequence[Value], tile: ResultTile, step: Expr) -> list[tuple[Tile, Expr, Expr]]:
        block, op = self.block, self.block.op
        if not values or not isinstance(op, Sweep):
            return []
        (own, surplus), function = self._dealt(block.tiling.depth), op.body.function
        column = clamped(block.depth_start(tile, step) + own, block.depth)
        sides = dict(zip(function.parameters[op.transients :], op.partition(block.step.node.operands)[2]))
        known: dict[Value, Tile] = {}

        def side(parameter: Value) -> Tile:
            return block.element(sides[parameter], tile.batch, ZERO, column)

        return [(block.evaluate(value, known, side), own, surplus) for value in values]
