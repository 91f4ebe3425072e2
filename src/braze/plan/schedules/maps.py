"""Schedules for regions that reduce nothing: maps, transposes and scatters."""

import math

from braze.ir import build
from braze.ir.expr import Var, flatten
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.ir.types import BF16, F16, F32
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.fusion.strides import is_transposed, traffic, usual_stride
from braze.plan.schedules.measures import Measures, shared_out
from braze.plan.schedules.schedule import Schedule, Split, Transposition
from braze.plan.schedules.scheduler import Axes, colliding_axes, dividing_width
from braze.plan.schedules.search import LINE_BYTES
from braze.runtime.target import WARP

_LONGEST_HELD = 8
_BINNING_THREADS = 1024


def _picks_slice(batch: Split, scatter: Stage) -> bool:
    """Whether the axes of `batch` alone decide which of equal, contiguous slices of the result an update goes to."""
    size, spare = divmod(scatter.outputs[0].type.size, batch.extent)
    return not spare and scatter.destination // size == flatten(batch.axes)


def _even_shares(slices: int, resident: int) -> int:
    """The blocks to give each slice, so that they fill one or two waves of `resident` blocks."""
    choices = [max(waves * resident // slices, 1) for waves in (1, 2)]
    return min(choices, key=lambda shares: ceil_div(slices * shares, resident) / shares)


class Maps(Measures):
    def schedule(self) -> Schedule:
        return self._transposing_map() or self._map()

    def _map(self) -> Schedule:
        region = self.region
        axes = tuple(region.ordered_axes)
        spare = floor_power_of_two(2 * region.size // self.busy_threads)
        elements = min(self.tuning.map_elements, self.most_elements, spare)
        if colliding := [stage for stage in region.stages if colliding_axes(stage) and stage.node.op.graphs]:
            return self._atomic_map(colliding, elements)
        if holding := self._holding_map():
            return holding
        width = self.width(axes, elements)
        if self._walks_records():
            elements, width = elements // width, 1
        if spare >= 4 * elements and (reusing := self._reusing_map(width)):
            return reusing
        streams = len(self.bulk_accesses)
        unroll = 1 if width * self.element_bytes >= self.target.vector_bytes and streams > 2 else elements // width
        if streams <= 2 and spare >= 4 * elements and width * self.element_bytes < 4:
            affordable = self.most_elements // width
            unroll = max(unroll, min(self.loads_in_flight(unroll, width * self.element_bytes), affordable))
        threads = self.tuning.map_threads if spare > 1 else min(self.tuning.map_threads, 128) if axes else 1
        return Schedule((Split(axes, unroll=unroll, threads=threads, width=width),))

    def _walks_records(self) -> bool:
        """Whether most accesses take one field of neighbouring records, so that vectors would touch more lines."""
        if self.region.size < self.tuning.smallest_tiled_domain or not self.region.axes:
            return False
        minor = self.region.ordered_axes[-1]
        steps = [usual_stride(position, minor) * value.dtype.itemsize for value, position in self.bulk_accesses]
        return 3 * sum(self.target.vector_bytes < step < LINE_BYTES for step in steps) > len(steps)

    def _atomic_map(self, scatters: list[Stage], elements: int) -> Schedule:
        """Atomics coalesce only across threads. A thread takes neighbouring updates, which often share a place."""
        *major, minor = axes = tuple(self.region.ordered_axes)
        if binning := self._binning_map(scatters, elements):
            return binning
        if minor in colliding_axes(scatters[0]) or not major:
            return Schedule(
                (Split(axes, threads=self.tuning.map_threads, width=dividing_width(axes, min(elements, 4))),)
            )
        width = self.width((minor,), self.tuning.atomic_width) if self._adds_vectors(scatters) else 1
        along = Split((minor,), threads=min(ceil_power_of_two(minor.extent // width), WARP), width=width)
        run = (
            min(elements, floor_power_of_two(major[0].extent))
            if len(major) == 1
            else dividing_width(tuple(major), elements)
        )
        return Schedule(
            (Split(tuple(major), threads=self.tuning.map_threads // along.threads, width=run),), along, True
        )

    def _adds_vectors(self, scatters: list[Stage]) -> bool:
        return self.target.has_vector_atomics and all(
            build.combiner_function(stage.node.op.graphs[0]) is Fn.ADD and stage.outputs[0].dtype in (F16, BF16, F32)
            for stage in scatters
        )

    def _binning_map(self, scatters: list[Stage], elements: int) -> Schedule | None:
        """Each block keeps its results in shared memory, if it has many updates for each of their elements.

        If the results are too large for that, it keeps one slice of them, and takes only the updates of that slice.
        """
        bins, axes = tuple(stage.outputs[0] for stage in scatters), tuple(self.region.ordered_axes)
        simple = all(build.combiner_function(stage.node.op.graphs[0]) for stage in scatters)
        if not simple or any(value.dtype.itemsize < 4 for value in bins):
            return None
        for count in range(len(axes)):
            batch, rest = Split(axes[:count]), axes[count:]
            if not all(_picks_slice(batch, stage) for stage in scatters):
                continue
            nbytes = sum(value.type.nbytes // batch.extent + 16 for value in bins)
            blocks = ceil_div(self.target.cores, batch.extent) * batch.extent
            updates_per_bin = self.region.size * batch.extent // (blocks * sum(value.type.size for value in bins))
            fills_block = not count or size_of(rest) >= _BINNING_THREADS
            if (
                nbytes <= self.target.max_scratch_bytes
                and updates_per_bin >= self.tuning.updates_per_bin
                and fills_block
            ):
                width = self.width(rest, elements) if rest[-1] in colliding_axes(scatters[0]) else 1
                split = Split(rest, unroll=min(elements, 4 * width) // width, threads=_BINNING_THREADS, width=width)
                resident = self.target.cores * (2 if 2 * nbytes < self.target.max_scratch_bytes else 1)
                shares = _even_shares(batch.extent, resident)
                return Schedule((batch,) * bool(count) + (shared_out(split, shares),), bins=bins)
        return None

    def _reusing_map(self, width: int) -> Schedule | None:
        """Give each thread several rows of the same columns, if much of what it would load is the same in all."""
        *outer, minor = self.region.ordered_axes
        by_column = sum(load.value.dtype.itemsize for load in self.region.loads if load.position.variables == {minor})
        unroll = min(self.tuning.reuse_unroll, self.most_elements // width)
        if not outer or unroll < 2 or by_column < sum(access.value.dtype.itemsize for access in self.bulk_accesses):
            return None
        vectors = minor.extent // width
        along = Split((minor,), threads=min(vectors & -vectors, self.tuning.map_threads), width=width)
        if along.threads < min(vectors, 8):
            return None
        return Schedule(
            (Split(tuple(outer), unroll=unroll, threads=self.tuning.map_threads // along.threads),), along, True
        )

    def _holding_map(self) -> Schedule | None:
        """A thread takes all of a short axis, if otherwise distant blocks would each use part of the same memory."""
        axes = self.region.ordered_axes
        if self.region.size < self.tuning.smallest_held_domain or len(axes) < 2:
            return None
        for short in (axis for axis in axes if axis.extent <= min(_LONGEST_HELD, 2 * self.most_elements)):
            rest = tuple(axis for axis in axes if axis != short)
            positions = [access.position for access in self.bulk_accesses if short in access.position.variables]
            transposes = all(any(position.stride(axis) == 1 for position in positions) for axis in (short, rest[-1]))
            transposes &= rest[-1].extent >= WARP or short not in axes[-2:]
            rereads = short == axes[0] and any(position.stride(short) is None for position in positions)
            if transposes or (rereads and size_of(rest) >= self.tuning.smallest_held_domain):
                width = 1 if transposes else self.width(rest, min(self.most_elements, 16) // short.extent)
                along = Split(rest, threads=self.tuning.map_threads, width=width)
                return Schedule((Split((short,), unroll=short.extent),), along, inner_is_minor=True)
        return None

    def _stored_minors(self) -> Axes:
        """A tile's rows lie along the stores if those agree, since a scatter's cannot go through the tile.

        Short axes that follow each other there make up a row together, unless the loads run along one of them.
        """
        axes, loads = self.region.ordered_axes, self.region.loads
        stores = [access.position for access in self.bulk_accesses if access not in loads]
        run: Axes = ()
        while size_of(run) < WARP:
            dense = (axis for axis in axes if all(abs(each.stride(axis) or 0) == size_of(run) for each in stores))
            if not (found := [axis for axis in dense if axis not in run]):
                return (axes[-1],)
            run = (found[-1], *run)
        along = (load.position.stride(axis) for load in loads if load in self.bulk_accesses for axis in run)
        return (axes[-1],) if len(run) > 1 and 1 in along else run

    def _transposing_map(self) -> Schedule | None:
        region = self.region
        if region.size < self.tuning.smallest_tiled_domain or len(region.axes) < 2:
            return None
        minor = (minors := self._stored_minors())[-1]
        if not (others := [axis for axis in region.ordered_axes if axis not in minors]):
            return None
        loads = [load for load in region.loads if load in self.bulk_accesses]
        stores = [store for stage in region.stages if not stage.bases for store in stage.writes]
        stores = [store for store in stores if store in self.bulk_accesses]

        def gain(axis: Var) -> int:
            turned = loads + stores * (axis.extent >= WARP)  # A thread can hold a shorter axis of its results.
            return sum(traffic(access) for access in turned if is_transposed(access, minor, axis))

        other = max(others, key=gain)
        if not gain(other) or size_of(minors) * other.extent < 512:
            return None
        threads, row = 256, Var("row", size_of(minors))
        width = [self.width((axis,), min(4, self.most_elements)) for axis in (minor, other)]
        # A short side is taken whole, and the long side grows until the tile divides among the threads.
        short, long = sorted((row, other), key=lambda axis: axis.extent)
        sides = {short: short.extent if (short.extent <= 64 and short.extent % 8 == 0) or short.extent < 16 else 32}
        sides[long] = max(32, threads * max(width) // math.gcd(sides[short], threads * max(width)))
        if sides[short] * sides[long] < 2048 and long.extent > 2 * sides[long]:
            sides[long] *= 2
        if self.element_bytes < 4 and sides[short] * sides[long] <= 2048 and self.most_elements >= 16:
            grown = short if short.extent >= 8 * sides[short] else long  # narrow elements fill sectors only in numbers
            sides[grown] *= 2 if grown.extent > 2 * sides[grown] else 1
        if long.extent <= 64 and any(axis.extent % side for axis, side in sides.items()):  # tiles would be mostly empty
            sides = {axis: axis.extent for axis in sides}
        if sides[short] * sides[long] * self.element_bytes > 32 * 1024:
            return None
        rest = Split(tuple(axis for axis in others if axis != other))
        tile = Split((other,), unroll=sides[other]), Split(minors, unroll=sides[row])
        return Schedule((rest, *tile), transposition=Transposition(threads, *width))
