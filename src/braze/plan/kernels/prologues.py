"""Moves a tiny reduction into the start of each kernel that uses it, where every block computes it for itself.

That saves a launch between, say, a normalisation and the products after it. All copies have one schedule, and so the
same bits. If each block uses only one *slice* of the results, as in a batch, it computes only that.
"""

import math
from collections.abc import Iterator, Set
from dataclasses import replace

from braze.ir.expr import ZERO, flatten, unflatten
from braze.ir.factors import fresh_axis
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, ceil_power_of_two, round_up
from braze.plan.fusion.partials import is_partial
from braze.plan.fusion.partition import MOST_BUFFERS
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import size_of
from braze.plan.kernels.tree import POSITION, Body, Home, Leaf
from braze.plan.schedules.schedule import Schedule, Scope, Split
from braze.plan.schedules.scheduler import Scheduler, bytes_read, dividing_width, partition_axes
from braze.plan.steps import KernelStep, Step, users_and_writers
from braze.runtime.target import WARP

_MOST_THREADS = 256
_MOST_USERS = 4
_MOST_SHARED = 16 << 10


def _block_for_each(region: Region, slices: int, threads: int) -> Schedule:
    outer, inner = partition_axes(region, region.inner_axes)
    along = Split(inner, width=dividing_width(inner, 8))
    along = replace(along, threads=min(threads, ceil_power_of_two(along.tiles)))
    rows, room = size_of(outer) // slices, threads // along.threads
    across = room if slices == 1 else math.gcd(room, rows)
    kept = Split(outer, unroll=ceil_div(rows, across), threads=across)
    return Schedule((kept,), replace(along, unroll=along.tiles), inner_is_minor=True)


def _may_move(step: KernelStep, scheduler: Scheduler) -> bool:
    region = step.region
    return (
        bool(region.reductions)
        and region.size <= scheduler.tuning.largest_prologue * scheduler.target.cores
        and not (region.column_reductions or step.prologue or any(stage.is_partial_writer for stage in region.stages))
        and not any(map(is_partial, region.producers))
    )


def _writes_slices(step: KernelStep, slices: int) -> bool:
    """Whether each slice of its outer axes makes that slice of what it stores."""
    outer, _ = partition_axes(step.region, step.region.inner_axes)
    rows, rest = divmod(size_of(outer), slices)
    if rest or any(value.type.size % slices for value in step.stored):
        return False
    number = fresh_axis(slices).expr
    digits = unflatten(number * rows + fresh_axis(rows).expr, outer)
    return all(
        step.region.producers[value].destination.substitute(digits) // (value.type.size // slices) == number
        for value in step.stored
    )


def _slicings(step: KernelStep, user: KernelStep) -> Iterator[tuple[int, int]]:
    """Each outer split of `user` that gives a block one slice of the step's results: its number and its extent."""
    loads = [load for load in user.region.loads if load.value in step.stored]
    for index, split in enumerate(user.schedule.outer if user.schedule and not user.schedule.transposition else ()):
        if split.blocks == split.extent > 1 and _writes_slices(step, split.extent):
            number = flatten(split.axes)
            if all(position // (value.type.size // split.extent) == number for value, position in loads):
                yield index, split.extent


def _can_take(user: KernelStep, step: KernelStep, slices: int, scheduler: Scheduler) -> bool:
    """Its blocks must run in one wave, or each wave would wait for the prologue."""
    if not (schedule := user.schedule) or user.prologue or schedule.bins:
        return False
    tuning, updated = scheduler.tuning, {old for old, _ in user.updates}
    most = min(tuning.largest_prologue, tuning.prologue_elements * min(schedule.threads, _MOST_THREADS))
    return (
        schedule.threads >= WARP
        and schedule.blocks * schedule.threads <= scheduler.target.cores * scheduler.target.max_core_items // 2
        and step.region.size <= most * slices
        and sum(value.type.unpacked_bytes for value in step.stored) <= _MOST_SHARED * slices
        and schedule.blocks * bytes_read(step.region) // slices <= max(bytes_read(user.region) // 4, 2 << 20)
        and len({*step.reads, *user.reads, *user.writes}) <= MOST_BUFFERS
        and updated.isdisjoint([*step.reads, *step.writes])
    )


def _absorb(step: KernelStep, users: list[KernelStep], scheduler: Scheduler) -> bool:
    sliced_by, slices = next(_slicings(step, users[0]), (None, 1)) if len(users) == 1 else (None, 1)
    if not all(_can_take(user, step, slices, scheduler) for user in users):
        return False
    threads = min(user.schedule.threads for user in users if user.schedule)
    step.schedule = _block_for_each(step.region, slices, min(threads, _MOST_THREADS))
    for user in users:
        user.prologue, user.sliced_by = step, sliced_by
    return True


def absorb_prologues(steps: list[Step], results: Set[Value], scheduler: Scheduler) -> list[Step]:
    movable = [step for step in steps if isinstance(step, KernelStep) and _may_move(step, scheduler)]
    users_of = users_and_writers(steps)[0] if movable else {}
    absorbed: set[Step] = set()
    for step in movable:
        users = {user: None for value in step.stored for user in users_of[value]}
        kernels = [user for user in users if isinstance(user, KernelStep) and user not in absorbed]
        is_free = not step.prologue and results.isdisjoint(step.stored)
        if is_free and 0 < len(kernels) == len(users) <= _MOST_USERS and _absorb(step, kernels, scheduler):
            absorbed.add(step)
    return [step for step in steps if step not in absorbed]


def with_prologue(leaf: Leaf) -> tuple[Body, int]:
    """The prologue and then the leaf, and the shared memory that the prologue's results take."""
    step = leaf.step
    assert isinstance(step, KernelStep) and step.schedule and step.prologue
    homes, end = dict(leaf.homes), 0
    for value in step.prologue.stored:
        elements = value.type.size // step.prologue.launch[0]
        size = round_up(elements * value.dtype.itemsize, 16)
        homes[value], end = Home("shared", 0, end, size, Scope.BLOCK, POSITION.expr % elements), end + size
    block = ZERO if step.sliced_by is None else step.schedule.block_digits(leaf.block)[1 + step.sliced_by]
    first = Leaf(step.prologue, homes, block, leaf.thread, loads_early=True)
    return [first, leaf._replace(homes=homes, loads_early=True)], end
