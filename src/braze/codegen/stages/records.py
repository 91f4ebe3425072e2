"""Emits a kernel of records. A block reads and writes them in memory's order, and deals them out through
shared memory.
"""

import math
from dataclasses import replace

from braze.codegen.stages.elemental import Place
from braze.codegen.stages.layout import Grid
from braze.codegen.stages.region import RegionEmitter
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.factors import fresh_axis
from braze.ir.graph import Value
from braze.plan.fusion.partition import updates_of
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.kernels.records import RecordStep, operands_of
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import partition_axes
from braze.plan.steps import KernelStep


class _Held:
    """One array's records, in two layouts: neighbouring threads hold neighbouring vectors, or each whole records."""

    def __init__(self, step: RecordStep, site: Site, value: Value, number: int) -> None:
        self.builder = builder = site.builder
        self.in_array, thread = site.places.get(value), site.thread
        self.size, self.plane_size = size, plane_size = [
            step.pitches[value] * n for n in (step.per_thread, step.batch.extent)
        ]
        planes = value.type.size // plane_size
        self.memory = Memory(
            value.dtype, "private", number, size=planes * size * value.dtype.itemsize, in_registers=True
        )
        self._first_thread = dict.fromkeys(site.block.variables | thread.variables, ZERO)

        width = math.gcd(size, plane_size, site.target.vector_bytes // value.dtype.itemsize)
        self.vectors = vectors = size // width
        plane, iteration = (builder.variable(ir.UNROLLED, extent).expr for extent in (planes, vectors))
        element = builder.variable(ir.VECTOR, width).expr
        vector, last = iteration * step.threads + thread, plane_size // width - 1
        in_plane = site.block * step.threads * vectors + vector
        self.in_memory = plane * plane_size + minimum(in_plane, const(last)) * width + element
        self.excess, self.in_record = in_plane - last, plane * size + iteration * width + element
        pitch = vectors | 1  # spreads the records over the banks
        first = plane * step.threads * pitch
        self.as_stored = (first + vector // vectors * pitch + vector % vectors) * width + element
        self.as_held = (first + thread * pitch + iteration) * width + element

    def in_registers(self, position: Expr) -> Expr:
        """Every thread keeps an element in the same register as the first thread does."""
        first = position.substitute(self._first_thread)
        return (
            first // self.plane_size * self.size + first % self.plane_size if first.high >= self.plane_size else first
        )

    def _exchanged(self, tile: Tile, source: Expr, target: Expr) -> Tile:
        return self.builder.exchange([tile], self.builder.mask([]), source, target)[0] if self.vectors > 1 else tile

    def _set(self, tile: Tile) -> None:
        self.builder.store(ir.Store((self.memory,), self.in_record), [tile], self.builder.mask([]))

    def load(self) -> Tile:
        assert self.in_array
        return self.builder.load(self.in_array.memory, self.in_memory)

    def deal(self, loaded: Tile) -> None:
        self._set(self._exchanged(loaded, self.as_stored, self.as_held))

    def copy(self, other: "_Held") -> None:
        self._set(self.builder.current(other.memory, self.in_record))

    def store(self) -> None:
        assert self.in_array
        tile = self._exchanged(self.builder.current(self.memory, self.in_record), self.as_held, self.as_stored)
        self.builder.store(ir.Store((self.in_array.memory,), self.in_memory), [tile], self.builder.mask([self.excess]))


def emit_records(step: RecordStep, site: Site) -> None:
    builder = site.builder
    held = {value: _Held(step, site, value, number) for number, value in enumerate(step.pitches)}
    past_end = site.block * step.threads + site.thread - step.batch.high
    places = {value: replace(place, excesses=(past_end,)) for value, place in site.places.items()}
    places |= {value: Place(each.memory, each.in_registers) for value, each in held.items()}
    places |= {table: replace(places[table], entries=entries) for table, entries in step.tables.items()}
    # Records past the end take the last one's number, so that their loads need no mask.
    holder = fresh_axis((site.block.high + 1) * step.threads)
    record = minimum(holder.expr * step.per_thread + fresh_axis(step.per_thread).expr, const(step.batch.high))

    def run(stage: Stage) -> None:
        region = Region([stage.substitute({step.batch: record})])
        outer, inner = (
            Split(axes, unroll=size_of(axes))
            for part in partition_axes(region, region.inner_axes)
            for axes in [tuple(axis for axis in part if axis != holder)]
        )
        schedule = Schedule((Split((holder,), threads=step.threads), outer), inner, ordered=bool(stage.bases))
        grid = Grid(builder, schedule, site.block, site.thread)
        with builder.step():
            RegionEmitter(builder, KernelStep(region, schedule, list(stage.outputs)), grid, places, site.target).emit()

    unloaded = {value for value in step.reads if value in held}

    def load(values: list[Value]) -> None:
        for value, tile in {value: held[value].load() for value in values if value in unloaded}.items():
            held[value].deal(tile)
        unloaded.difference_update(values)

    last_writers = {output: stage for stage in step.stages for output in stage.outputs}
    load(step.early)
    for stage in step.stages:
        load(operands_of(stage))
        for base, new in updates_of([stage]):
            held[new].copy(held[base])
        run(stage)
        for output in stage.outputs:
            if last_writers[output] is stage and output in held and output in step.stored:
                held[output].store()
