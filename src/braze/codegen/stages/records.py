"""Emits a kernel of records. A block reads and writes them in memory's order, and deals them out through
shared memory.
"""

import math
from functools import partial

from braze.codegen.stages.elemental import Place
from braze.codegen.stages.layout import Grid
from braze.codegen.stages.region import RegionEmitter
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Memory
from braze.ir.expr import Atom, Expr, Minimum, const, minimum
from braze.ir.factors import fresh_axis
from braze.ir.graph import Value
from braze.plan.fusion.stage import size_of
from braze.plan.kernels.records import RecordStep, record_values
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import partition_axes
from braze.plan.steps import KernelStep
from braze.runtime.target import Target


class _Dealing:
    """The two layouts of one array's records: neighbouring threads hold neighbouring vectors, or each whole records."""

    def __init__(self, builder: TileBuilder, step: RecordStep, value: Value, block: Expr, thread: Expr, target: Target):
        size = step.share(value)
        width = math.gcd(size, value.type.size, target.vector_bytes // value.dtype.itemsize)
        self.vectors = vectors = size // width
        iteration, element = builder.variable(ir.UNROLLED, vectors).expr, builder.variable(ir.VECTOR, width).expr
        vector, last = iteration * step.threads + thread, value.type.size // width - 1
        in_array = block * step.threads * vectors + vector
        self.in_memory, self.excess = minimum(in_array, const(last)) * width + element, in_array - last
        self.in_record = iteration * width + element
        pitch = vectors | 1  # spreads the records over the banks
        self.as_stored = (vector // vectors * pitch + vector % vectors) * width + element
        self.as_held = thread * pitch * width + self.in_record


def _in_registers(last: Expr, size: int, position: Expr) -> Expr:
    """A record past the `last` still has registers of its own, so that their numbers are constants."""

    def unclamped(atom: Atom) -> Expr | None:
        return atom.left if isinstance(atom, Minimum) and atom.right == last else None

    return position.map_atoms(unclamped) % size


def emit_records(step: RecordStep, site: Site) -> None:
    builder, block, thread, target, places = site.builder, site.block, site.thread, site.target, dict(site.places)
    blocks, buffers = block.high + 1, site.places
    in_memory = {value: place.memory for value, place in places.items()}
    records, last = record_values(step.regions, step.batch), const(step.batch.high)
    for number, value in enumerate(records):
        size = step.share(value)
        memory = Memory(value.dtype, "private", number, size=size * value.dtype.itemsize)
        places[value] = Place(memory, partial(_in_registers, last, size))
    dealings = {value: _Dealing(builder, step, value, block, thread, target) for value in records if value in buffers}
    always = builder.mask([])

    loaded = {v: builder.load(in_memory[v], dealings[v].in_memory) for v in step.reads if v in records}
    for value, tile in loaded.items():
        dealing = dealings[value]
        held = builder.exchange([tile], always, dealing.as_stored, dealing.as_held) if dealing.vectors > 1 else [tile]
        builder.store(ir.Store((places[value].memory,), dealing.in_record), held, always)
    needed = {*step.stored, *(load.value for region in step.regions for load in region.loads)}
    # Records past the end need no mask: they take the last one's number, and are never stored.
    holder = fresh_axis(blocks * step.threads)
    record = minimum(holder.expr * step.per_thread + fresh_axis(step.per_thread).expr, last)
    for region in (region.substitute({step.batch: record}) for region in step.regions):
        outer, inner = (
            Split(axes, unroll=size_of(axes))
            for part in partition_axes(region, region.inner_axes)
            for axes in [tuple(axis for axis in part if axis != holder)]
        )
        schedule = Schedule((Split((holder,), threads=step.threads), outer), inner)
        one = KernelStep(region, schedule, [value for value in region.producers if value in needed])
        with builder.step():
            RegionEmitter(builder, one, Grid(builder, schedule, block, thread), places, target).emit()
    for value in step.stored:
        dealing = dealings[value]
        tile = builder.load(places[value].memory, dealing.in_record)
        tiles = builder.exchange([tile], always, dealing.as_held, dealing.as_stored) if dealing.vectors > 1 else [tile]
        builder.store(ir.Store((in_memory[value],), dealing.in_memory), tiles, builder.mask([dealing.excess]))
