"""Schedules the regions of a loop's body for one team."""

import math
from collections.abc import Iterator, Set
from dataclasses import replace

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.accesses import Access
from braze.ir.expr import Lookup
from braze.ir.graph import Parameter
from braze.ir.sizes import ceil_div
from braze.plan.fusion.region import Region
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.kernels.team import PRIVATE_ELEMENTS, Team, is_private
from braze.plan.schedules.schedule import Schedule, Split
from braze.plan.schedules.scheduler import Axes, Scheduler, colliding_axes, dividing_width, is_exact, partition_axes
from braze.plan.schedules.search import Estimator, best_blocked, inner_splits, powers_of_two, reuse_axes
from braze.runtime.target import CORE_REGISTERS, Target

_REPEATED_DOMAIN = 4096  # every block of a team sums this many elements itself, rather than meet the others


def team_tuning(tuning: Tuning, threads: int) -> Tuning:
    """A thread alone keeps what it has computed for free; a team pays a barrier for it."""
    alone = replace(tuning, recompute_cost=0, repeat_cost=0, small_domain=0)
    return (
        alone if threads == 1 else replace(alone, recompute_cost=min(tuning.recompute_cost, 12), small_domain=threads)
    )


def shares_updates(scatter: Stage, tuning: Tuning) -> bool:
    """Whether a team's threads share out updates that may collide, and apply them by atomics."""
    result, is_repeatable = scatter.outputs[0], not tuning.deterministic or is_exact(scatter.node)
    is_many = size_of(colliding_axes(scatter)) > tuning.most_ordered_updates
    return is_many and is_repeatable and result.dtype.itemsize >= 4 and not is_private(result.type)


class TeamScheduler(Scheduler):
    def __init__(self, target: Target, tuning: Tuning, team: Team, resident_bytes: int) -> None:
        """Values of up to `resident_bytes` are taken to be in shared memory."""
        super().__init__(target, team_tuning(tuning, team.threads))
        self.team, self.resident_bytes = team, resident_bytes

    def is_ordered(self, stage: Stage) -> bool:
        return bool(colliding_axes(stage)) and (self.team.threads == 1 or not shares_updates(stage, self.tuning))

    def can_reduce_columns(self, region: Region) -> bool:
        return False

    def wants_split(self, region: Region) -> bool:
        few = size_of(region.axes - region.inner_axes) <= PRIVATE_ELEMENTS
        return self.team.blocks > 1 and few and region.size > _REPEATED_DOMAIN

    def objection_to_merging(self, merged: Region, parts: tuple[Region, Region]) -> str | None:
        return None if self._can_run(merged) else "a team could not run them as one"

    def _can_run(self, merged: Region) -> bool:
        if self.team.threads == 1 or any(map(colliding_axes, merged.stages)) or merged.column_reductions:
            return False
        if merged.size > PRIVATE_ELEMENTS:
            if any(stage.is_partial_writer and is_private(stage.outputs[0].type) for stage in merged.stages):
                return False
            # Where every thread needs a sum, threads repeat each other's work, which would race with any store.
            sums = any(is_private(stage.outputs[0].type) for stage in merged.reductions)
            if sums and self.needs_split(merged) and not self.splits(merged):
                return False
            if sums and not self.needs_split(merged):
                return all(stage.is_reduction or stage.axes != merged.axes for stage in merged.stages)
        return len(merged.stages) <= self.tuning.max_stages

    def is_on_chip(self, access: Access) -> bool:
        looks_up = any(isinstance(atom, Lookup) for atom in access.position.atoms())
        is_given = isinstance(access.value.op, Parameter | ops.Constant)
        return self.team.blocks == 1 and access.value.type.nbytes <= self.resident_bytes and not (looks_up and is_given)

    def _registers(self, region: Region) -> int:
        return max(1, self.tuning.code_budget // region.cost)

    def _alone(self, axes: Axes, most: int) -> Split:
        extent = size_of(axes)
        return Split(axes, unroll=extent) if extent <= max(most, PRIVATE_ELEMENTS) else Split(axes, loop=extent)

    def schedule(self, region: Region) -> Schedule:
        team = self.team
        ordered = self.is_ordered(region.stages[0])
        inner_axes: Set = colliding_axes(region.stages[0]) if ordered else region.inner_axes
        outer, inner = partition_axes(region, inner_axes)
        spanning = [stage for stage in region.stages if stage.axes or not region.axes]
        everyone = team.threads == 1 or any(is_private(stage.outputs[0].type) for stage in spanning)
        if ordered:
            across = self._alone(outer, 1) if everyone else self._shared_out(Split(outer, threads=team.threads))
            return Schedule((across,), Split(inner, loop=size_of(inner)), ordered=True)
        if team.threads == 1 or (everyone and (not inner or region.size <= 2 * PRIVATE_ELEMENTS)):
            along = self._alone(inner, self._registers(region))
            return Schedule((self._alone(outer, self._registers(region) // along.unroll),), along)

        sharers = max(1.0, min(team.slices / self.target.cores, self.target.max_core_items / team.threads))
        estimator = Estimator(region, team.blocks, self.is_on_chip, sharers)
        if not everyone:
            return estimator.best(self._candidates(estimator, outer, inner))
        if self.splits(region):
            along = next(inner_splits(inner, [team.threads], 1), Split(inner, threads=team.threads))
            return Schedule((self._alone(outer, 1),), self._shared_out(along), True)
        kept = self._alone(outer, 1)
        alongs = inner_splits(inner, powers_of_two(team.threads), min(16, self._registers(region) // kept.unroll))
        return estimator.best(Schedule((kept,), along, True) for along in alongs)

    def _shared_out(self, split: Split, blocks: int | None = None) -> Split:
        return replace(split, loop=ceil_div(split.tiles, blocks or self.team.blocks))

    def _candidates(self, estimator: Estimator, outer: Axes, inner: Axes) -> Iterator[Schedule]:
        team, region = self.team, estimator.region
        in_flight = max(1, (CORE_REGISTERS // team.block_threads - 32) // max(len(region.loads), 1))
        registers = max(1, min(self.tuning.code_budget // max(estimator.inner_cost, 1), in_flight))
        share = ceil_div(size_of(outer), team.blocks)
        for along in inner_splits(inner, powers_of_two(team.threads), min(32, registers)):
            room = team.threads // along.threads
            for width in dict.fromkeys((1, dividing_width(outer, min(4, registers // along.registers)))):
                threads = next(
                    count for count in [*powers_of_two(room), room] if count * width >= share or count == room
                )
                unroll = min(ceil_div(share, threads * width), max(1, min(4, registers // (width * along.registers))))
                across = self._shared_out(Split(outer, 1, unroll, threads, width))
                for inner_is_minor in (False, True) if along.threads > 1 else (False,):
                    yield Schedule((across,), along, inner_is_minor)
        if len(reuse_axes(region, outer)) == 2 and region.size >= 16 * team.threads * team.blocks:
            blocked = best_blocked(estimator, self.tuning.code_budget, team.threads, self._within_blocks)
            if blocked.threads <= team.threads:
                yield blocked

    def _within_blocks(self, schedule: Schedule) -> Schedule:
        splits: list[Split] = []
        for split in reversed(schedule.outer):
            splits.insert(0, self._shared_out(split, max(1, self.team.blocks // math.prod(s.blocks for s in splits))))
        return replace(schedule, outer=tuple(splits))
