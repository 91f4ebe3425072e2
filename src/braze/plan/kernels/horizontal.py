"""Horizontal fusion: one launch runs several steps side by side, each in blocks of its own.

It comes after buffers are placed, so it sees the copies that those need, and reorders only as their memory allows.

- Independent launches of one kernel, such as an optimiser makes for its tensors, keep that kernel. It then takes a
  table of all their addresses.
- Small steps that differ, such as fills, copies, counters and flags, become the parts of a new kernel. Those that fit a
  single block may depend on each other: they form a *chain*, and a barrier stands where a launch did.

    copy a; i = i + 1; go = i < n; fill b      =>      one launch: [copy a] [i = i + 1; go = i < n] [fill b]
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from braze.devices.cuda.graphs.dependencies import predecessors
from braze.ir.sizes import ceil_div
from braze.plan.fusion.partition import MOST_BUFFERS
from braze.plan.kernels.launches import is_generated, launch_of, outline_of, slices_of, threads_for_one_block
from braze.plan.kernels.tree import copy_region
from braze.plan.memory.buffers import Action, Copy, Joint, Placed
from braze.plan.schedules.scheduler import Scheduler, bytes_moved
from braze.plan.steps import KernelStep

_MOST_BLOCKS = 1 << 16  # Equal launches that are larger gain nothing from being joined.
_FEWEST_APART = 12  # small equal steps that are fewer than this rather join those that differ
_LONGEST_PART, _LONGEST_KERNEL = 400, 2000  # in instructions


def fuse_horizontally(actions: Sequence[Action], scheduler: Scheduler, *, in_loop: bool = False) -> list[Action]:
    fused: list[Action] = []
    flat = (each for action in actions for each in _with_fused_bodies(action, scheduler, in_loop))
    for are_launches, group in itertools.groupby(flat, _is_launch):
        run = list(group)
        fused += _fused(run, scheduler, in_loop) if are_launches else run
    return fused


def _is_launch(action: Action) -> bool:
    return isinstance(action, Copy) or is_generated(action)


def _with_fused_bodies(action: Action, scheduler: Scheduler, in_loop: bool) -> list[Action]:
    """A loop's test moves before the loop and to the end of its body, where it can join the steps that feed it."""
    if not (isinstance(action, Placed) and action.bodies):
        return [action]
    before, bodies = [], action.bodies
    if action.private and all(map(_is_launch, bodies[0])):
        before, bodies = bodies[0], [[], bodies[1] + bodies[0]]
    in_loop = in_loop or bool(action.private) or action.repeats is not None
    return [*before, replace(action, bodies=[fuse_horizontally(body, scheduler, in_loop=in_loop) for body in bodies])]


def _as_step(action: Action, scheduler: Scheduler) -> Placed:
    if not isinstance(action, Copy):
        assert isinstance(action, Placed)
        return action
    region, source, destination = copy_region(action.source.type)
    step = KernelStep(region, scheduler.schedule(region), [destination])
    return Placed(step, {source: action.source, destination: action.destination})


def _is_small(placed: Placed, scheduler: Scheduler) -> bool:
    """Whether it takes about as long as its launch, and asks nothing of its kernel that would hinder other parts."""
    if not isinstance(step := placed.step, KernelStep) or step.prologue or step.region.column_reductions:
        return False
    schedule, tuning = placed.schedule, scheduler.tuning
    return (
        not (schedule.clustered or schedule.bins or schedule.transposition or schedule.ordered)
        and (schedule.blocks <= scheduler.target.cores or not schedule.meets_in_shared_memory)
        and step.code_length <= _LONGEST_PART
        and max(bytes_moved(step.region), step.region.size * step.region.cost // tuning.machine.byte_cost)
        <= tuning.largest_joined_bytes
    )


def _levels(before: Sequence[Sequence[int]], chainable: Sequence[bool]) -> tuple[list[int], list[int]]:
    """For each step, its level and the first step of its chain. In a level, only steps of a chain are ordered."""
    levels: list[int] = []
    heads = list(range(len(before)))

    def head(index: int) -> int:
        while heads[index] != index:
            heads[index] = index = heads[heads[index]]
        return index

    for index, direct in enumerate(before):
        level = max((levels[other] + (not (chainable[index] and chainable[other])) for other in direct), default=0)
        levels.append(level)
        for other in (other for other in direct if levels[other] == level):
            low, high = sorted((head(other), head(index)))
            heads[high] = low
    return levels, list(map(head, range(len(before))))


def _fused(run: list[Action], scheduler: Scheduler, in_loop: bool) -> list[Action]:
    """Outside loops a few small steps stay apart, since each of their kernels serves other programs and lengths too."""
    fewest_equal = scheduler.tuning.fewest_joined
    if len(run) < (fewest := 2 if in_loop else fewest_equal):
        return run
    steps = [_as_step(action, scheduler) for action in run]
    small = [_is_small(placed, scheduler) for placed in steps]
    before = predecessors(((slices_of([placed]), placed.written) for placed in steps), {})
    chainable = [is_small and bool(threads_for_one_block(each.schedule)) for each, is_small in zip(steps, small)]
    levels: dict[int, dict[int, list[Placed]]] = defaultdict(lambda: defaultdict(list))
    for placed, level, head in zip(steps, *_levels(before, chainable)):
        levels[level][head].append(placed)

    launches: list[Placed | Joint] = []
    for _, chains in sorted(levels.items()):
        alone = {head: chain[0] for head, chain in chains.items() if len(chain) == 1}
        for family in _equal_families(alone, fewest_equal):
            if not small[family[0]] or len(family) >= min(_FEWEST_APART, sum(small[head] for head in chains)):
                launches += _equal_launches([chains.pop(head)[0] for head in family])
        launches += [chain[0] for head, chain in chains.items() if not small[head]]
        launches += _mixed_launches([chain for head, chain in chains.items() if small[head]], fewest)
    if len(launches) == len(run):
        return run
    originals = {id(placed): action for placed, action in zip(steps, run)}
    return [originals.get(id(launch), launch) for launch in launches]


def _equal_families(steps: dict[int, Placed], fewest: int) -> list[list[int]]:
    outlines = {
        index: outline_of(placed)
        for index, placed in steps.items()
        if len(steps) >= fewest and isinstance(placed.step, KernelStep) and placed.schedule.blocks <= _MOST_BLOCKS
    }
    counts = Counter(outlines.values())
    families: dict[Hashable, list[int]] = defaultdict(list)
    for index, outline in outlines.items():
        if counts[outline] >= fewest:
            families[launch_of(steps[index]).key()].append(index)
    return [family for family in families.values() if len(family) >= fewest]


def _equal_launches(family: list[Placed]) -> Iterator[Joint]:
    """Joins them into as few launches as a kernel's parameters allow, of about one size."""
    most = max(MOST_BUFFERS // len(family[0].buffers), 1)
    size = ceil_div(len(family), ceil_div(len(family), most))
    for start in range(0, len(family), size):
        yield Joint([[placed] for placed in family[start : start + size]], are_equal=True)


def _pieces(chain: list[Placed]) -> Iterator[list[Placed]]:
    """Cuts a chain where one kernel cannot hold more. Nor may two of a kernel's buffers overlap, as reused ones do."""
    piece: list[Placed] = []
    for placed in chain:
        parts = sorted(slices_of([*piece, placed]), key=lambda part: (part.allocation, part.offset))
        overlap = any(
            a.allocation == b.allocation and a.offset + a.size > b.offset for a, b in itertools.pairwise(parts)
        )
        if piece and (overlap or not _fit_one_kernel([*piece, placed])):
            yield piece
            piece = []
        piece.append(placed)
    yield piece


def _fit_one_kernel(members: list[Placed]) -> bool:
    length = sum(cast(KernelStep, each.step).code_length + 20 for each in members)
    return length <= _LONGEST_KERNEL and sum(len(each.buffers) for each in members) <= MOST_BUFFERS


def _mixed_launches(chains: list[list[Placed]], fewest: int) -> Iterator[Placed | Joint]:
    if sum(map(len, chains)) < fewest:
        yield from itertools.chain(*chains)
        return
    for pieces in itertools.zip_longest(*map(_pieces, chains)):
        groups: list[list[list[Placed]]] = []
        for piece in filter(None, pieces):
            if not groups or not _fit_one_kernel([*itertools.chain(*groups[-1]), *piece]):
                groups.append([])
            groups[-1].append(piece)
        yield from (group[0][0] if len(group) == len(group[0]) == 1 else Joint(group) for group in groups)
