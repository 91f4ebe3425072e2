"""Finds independent launches of one kernel, such as an optimiser makes for its tensors, and joins them into one."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from braze.codegen.structure import outline_of, structure_of
from braze.devices.cuda.graphs.dependencies import predecessors
from braze.ir.sizes import ceil_div
from braze.plan.fusion.partition import MOST_BUFFERS
from braze.plan.memory.buffers import Action, Placed
from braze.plan.steps import KernelStep

_MOST_BLOCKS = 1 << 16  # of one twin. A larger kernel gains nothing


def join_twins(actions: Sequence[Action], fewest: int) -> list[Action]:
    """Memory is placed already, so steps are reordered only as far as their slices allow."""
    joined: list[Action] = []
    for are_kernels, run in itertools.groupby(actions, _is_kernel):
        if are_kernels:
            joined += _joined([action for action in run if isinstance(action, Placed)], fewest)
        else:
            joined += (_with_joined_bodies(action, fewest) for action in run)
    return joined


def _is_kernel(action: Action) -> bool:
    return isinstance(action, Placed) and isinstance(action.step, KernelStep)


def _with_joined_bodies(action: Action, fewest: int) -> Action:
    if isinstance(action, Placed) and action.bodies:
        return replace(action, bodies=[join_twins(body, fewest) for body in action.bodies])
    return action


def _kernel(placed: Placed) -> KernelStep:
    assert isinstance(placed.step, KernelStep)
    return placed.step


def _depths(run: Sequence[Placed]) -> list[int]:
    """Steps of one depth do not depend on each other."""
    accesses = (
        [[placed.buffers[value].slice for value in values] for values in (placed.step.reads, _kernel(placed).stored)]
        for placed in run
    )
    depths: list[int] = []
    for direct in predecessors(((reads, writes) for reads, writes in accesses), {}):
        depths.append(max((depths[earlier] + 1 for earlier in direct), default=0))
    return depths


def _joined(run: list[Placed], fewest: int) -> list[Placed]:
    outlines = list(map(outline_of, run)) if len(run) >= fewest else []
    if max(Counter(outlines).values(), default=0) < fewest:
        return run
    keys = list(zip(_depths(run), outlines))
    counts = Counter(keys)
    families: dict[tuple[int, Hashable], list[Placed]] = defaultdict(list)
    for index, (placed, key) in enumerate(zip(run, keys)):
        step = _kernel(placed)
        may_join = counts[key] >= fewest and step.schedule and step.schedule.blocks <= _MOST_BLOCKS
        families[key[0], structure_of(step, placed.parameter_numbers()) if may_join else index].append(placed)
    if all(len(family) < fewest for family in families.values()):
        return run
    ordered = (families[key] for key in sorted(families, key=lambda key: key[0]))
    return [placed for family in ordered for placed in (_launches(family) if len(family) >= fewest else family)]


def _launches(family: list[Placed]) -> Iterator[Placed]:
    """As few as a kernel's parameters allow, of about one size."""
    most = max(MOST_BUFFERS // len(family[0].buffers), 1)
    size = ceil_div(len(family), ceil_div(len(family), most))
    for start in range(0, len(family), size):
        first, *others = family[start : start + size]
        yield replace(first, twins=tuple(others))
        yield from (replace(other, is_twin=True) for other in others)
