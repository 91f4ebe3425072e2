"""Merges regions greedily, those that save the most memory traffic first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from braze.ir.graph import Value
from braze.plan.fusion.region import Region, join
from braze.plan.fusion.strides import traffic
from braze.plan.schedules.scheduler import Scheduler
from braze.plan.steps import KernelStep, Step, dependencies_of, without_junctions

_SIBLINGS = 4  # how many earlier readers of a value each reader is paired with
_NEGLIGIBLE = 1 << 16  # bytes; below it launches count, and chains merge best in the program's order
_HUGE = 1 << 26  # bytes; a launch is nothing beside the time that they take
_NEAR = 24  # stages further apart in the program stay apart, or one's results would be held for long
_SMALL_PART = 8
_MOST_SEARCHED = 16  # steps, for those that lie between a pair
_APART = "another step must run between them"


def _candidates(kernels: list[KernelStep]) -> list[tuple[tuple[KernelStep, KernelStep], int]]:
    """Producers with their consumers, readers of one value, and last, equal pieces of one concatenation.

    Each pair comes with the bytes that merging it would save.
    """
    producers = {value: step for step in kernels for value in step.writes}
    readers: dict[Value, list[KernelStep]] = defaultdict(list)
    saved: dict[tuple[KernelStep, KernelStep], int] = defaultdict(int)
    ranks = {step: rank for rank, step in enumerate(sorted(kernels, key=lambda step: step.serial))}
    for step in ranks:
        for load in {load.value: load for load in step.region.loads}.values():
            if load.value in producers:
                saved[producers[load.value], step] += 2 * traffic(load)
            if load.position.variables or not step.region.axes:
                for sibling in readers[load.value][-_SIBLINGS:]:
                    if ranks[step] - ranks[sibling] <= _NEAR:
                        saved[sibling, step] += traffic(load)
                readers[load.value].append(step)
    pieces: dict[tuple[Value, int], KernelStep] = {}
    for step in ranks:
        for key in ((value, step.region.size) for value in step.writes):
            if key in pieces:
                saved.setdefault((pieces[key], step), 0)
            pieces[key] = step
    worthwhile = ((pair, size) for pair, size in saved.items() if not _only_costs_memory(pair, size, producers))
    return sorted(worthwhile, key=lambda candidate: -max(candidate[1], _NEGLIGIBLE))


def _only_costs_memory(pair: tuple[KernelStep, KernelStep], saved: int, producers: Mapping[Value, KernelStep]) -> bool:
    """Whether they have huge results of their own, which would then be held at once, and share next to nothing."""
    smaller = min(sum(value.type.nbytes for value in step.writes) for step in pair)
    is_huge = smaller >= max(_HUGE, 64 * saved)
    return is_huge and saved > 0 and not any(producers.get(value) is pair[0] for value in pair[1].reads)


def _joined(first: Region, second: Region, scheduler: Scheduler) -> Region | str:
    """One region for both, or the reason against it."""
    if not (region := join(first, second)):
        return "their axes do not correspond"
    return region.flaw() or scheduler.objection_to_merging(region, (first, second)) or region


def _joined_in_turn(steps: Sequence[Step], scheduler: Scheduler) -> Region | None:
    regions = [step.region for step in steps if isinstance(step, KernelStep) and not step.schedule]
    if len(regions) < len(steps):
        return None
    merged, *others = regions
    for region in others:
        if isinstance(outcome := _joined(merged, region, scheduler), str):
            return None
        merged = outcome
    return merged


def _reads_before_updates(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Each step that reads a small part of a large array, with a step that updates that array in place.

    If the reader merged with anything that follows the update, the whole array would have to be copied.
    """
    updaters = {old: step for step in steps for old, _ in step.updates if old.type.nbytes >= _NEGLIGIBLE}
    for step in (step for step in steps if updaters and isinstance(step, KernelStep)):
        for load in step.region.loads:
            if updaters.get(load.value, step) is not step and _SMALL_PART * traffic(load) <= load.value.type.nbytes:
                yield step, updaters[load.value]


def merge_regions(steps: list[Step], scheduler: Scheduler) -> list[Step]:
    dependencies = dependencies_of(steps)
    for reader, updater in _reads_before_updates(steps):
        dependencies.prefer(reader, updater)
    merged_into: dict[Step, KernelStep] = {}
    refused: set[tuple[Step, ...]] = set()

    def current(step: KernelStep) -> KernelStep:
        while step in merged_into:
            step = merged_into[step]
        return step

    def merge(members: Sequence[Step], region: Region) -> None:
        merged = KernelStep(region)
        dependencies.merge(members[0], members[1], merged)
        for member in members[2:]:
            dependencies.merge(merged, member, merged)
        merged_into.update(dict.fromkeys(members, merged))

    def merge_span(first: KernelStep, second: KernelStep) -> None:
        """Take in the steps between them now. Left for their turn, small ones may join a kernel that parts the two."""
        if (span := tuple(dependencies.span(first, second, _MOST_SEARCHED) or ())) and span not in refused:
            if region := _joined_in_turn(span, scheduler):
                merge(span, region)
            else:
                refused.add(span)

    candidates = _candidates([step for step in steps if isinstance(step, KernelStep) and not step.schedule])
    for _ in range(3):  # one merge can clear the way for another that was refused
        merges = len(merged_into)
        for pair, saved in candidates:
            first, second = map(current, pair)
            if first is second or first.refusals.get(second, _APART) is not _APART:  # Any other refusal is final.
                continue
            if not dependencies.can_merge(first, second):
                first.refusals[second] = _APART
                if saved >= scheduler.tuning.least_spanned_bytes:
                    merge_span(first, second)
            elif isinstance(outcome := _joined(first.region, second.region, scheduler), str):
                first.refusals[second] = outcome
            else:
                merge((first, second), outcome)
        if merges == len(merged_into):
            break
    return without_junctions(dependencies.before)
