"""Lists the ways to run a loop in one kernel, and ranks them by their price against a kernel for each step."""

import math
from collections.abc import Hashable, Iterator, Set
from typing import NamedTuple

from braze.cost.machine import Work
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Node, make, trace
from braze.ir.interning import once_a_program
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.ir.types import I32, TensorType
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch import Sliced, slicings
from braze.plan.fusion.partition import is_call
from braze.plan.kernels.estimates import USUAL_ITERATIONS, Profile, between_kernels, in_one_kernel
from braze.plan.kernels.team import Team, is_unbounded
from braze.plan.schedules.schedule import Scope
from braze.plan.schedules.team import team_tuning
from braze.runtime.target import WARP, Target

_MOST_CODE = 60_000
_MOST_SPREAD_COST = 300
_MOST_UNINTERRUPTED_COST = 1 << 30
_SMALL_TEAMS = 8
"""A team is small if this many of it would fit the multiprocessors."""
_CLEAR_GAIN, _CLEAR_LOSS = 1.5, 2
_LEAST_DELAY = 0.1
"""A team of the whole grid runs large stages worse than kernels do, so launches must take this share of the time."""
_WATCHDOG_US = 60_000
"""A watchdog allows two seconds or more. This is a thirtieth of that, because the estimates are rough."""

_Option = tuple[float, Sliced, Team]


class Candidate(NamedTuple):
    sliced: Sliced
    profile: Profile
    team: Team | None
    """None runs the loop between kernels."""
    works: list[Work]


def _teams(slices: int, profile: Profile, target: Target) -> Iterator[Team]:
    for threads in (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024):
        if 1 < threads < WARP and (profile.diverges or slices < target.cores):
            continue
        all_threads = slices * threads
        spread = 0 if profile.fewest_threads else min(128, ceil_power_of_two(ceil_div(all_threads, target.cores)))
        if not profile.collectives:
            yield Team(slices, threads, max(threads, WARP, spread) if threads <= WARP else threads)
            continue
        for meeting, most in ((Scope.BLOCK, 1), (Scope.CLUSTER, target.cluster_blocks), (Scope.GRID, target.cores)):
            block_threads = max(threads, WARP, ceil_power_of_two(ceil_div(all_threads, min(most, target.cores))))
            if block_threads <= (512 if threads <= WARP else threads) and (meeting != Scope.CLUSTER or most > 1):
                team = Team(slices, threads, block_threads, 1, meeting)
                if (team.kernel_blocks == 1) == (meeting == Scope.BLOCK):
                    yield team
    usable = target.cores - target.cores // 10  # a cluster lies within one GPC, which leaves some multiprocessors over
    cluster = min(target.cluster_blocks, target.cores if slices == 1 else floor_power_of_two(usable // slices))
    for threads in (256, 512, 1024):
        if slices == 1 and target.cores > 1:
            yield Team(1, threads, threads, target.cores, Scope.GRID)
        if cluster > 1 and not profile.collectives:
            yield Team(slices, threads, threads, cluster, Scope.CLUSTER)


def _pays_to_spread(profile: Profile, team: Team) -> bool:
    """A barrier across blocks saves little over a launch. It must save a conditional, or replace no better kernels."""
    is_short_map = team.slices == 1 and all(task.reduced == 1 for task in profile.tasks)
    return bool(profile.conditionals) or (
        is_short_map and sum(task.cost for task in profile.tasks) <= _MOST_SPREAD_COST
    )


def _can_run_in_kernel(graph: Graph) -> bool:
    for node in graph.nodes:
        op = node.op
        if is_call(node):
            if not isinstance(op, ops.While | ops.Case | ops.Barrier) or not all(map(_can_run_in_kernel, op.graphs)):
                return False
        elif (isinstance(op, RowOp) and not op.is_nestable) or (isinstance(op, ops.Scatter) and len(node.results) > 1):
            return False
    return True


def _whole(node: Node) -> Sliced:
    graph = trace([*node.operands, TensorType((), I32)], lambda *operands: make(node.op, *operands[:-1]))
    return Sliced(1, graph, (None,) * len(node.results))


def _can_run(team: Team, profile: Profile) -> bool:
    code = sum(task.cost * min(task.domain, 16 if team.threads == 1 else 2) for task in profile.tasks)
    has_blocks = not profile.fewest_threads or team.block_threads == team.threads >= profile.fewest_threads
    return code <= _MOST_CODE and has_blocks


def _sources(op: ops.Op) -> Hashable:
    return tuple([node.source for graph in op.graphs for node in graph.all_nodes()])


@once_a_program
def _best_slicings(op: ops.While, types: tuple[TensorType, ...], unused: Set[int], sources: Hashable) -> list[Sliced]:
    """A loop may be priced on trial, as part of an outer one, and then for its own plan."""
    return slicings(op, types, unused)[:2]


def candidates(node: Node, unused: Set[int], target: Target, tuning: Tuning) -> Iterator[Candidate]:
    """The first runs between kernels. The loop's `unused` results need not come out right."""
    assert isinstance(node.op, ops.While)
    types, sources = tuple([operand.type for operand in node.operands]), _sources(node.op)
    for sliced in [_whole(node), *_best_slicings(node.op, types, frozenset(unused), sources)]:
        profile = Profile(team_tuning(tuning, WARP)).add(sliced.graph)
        if sliced.count == 1:
            yield Candidate(sliced, profile, None, between_kernels(profile, target, tuning.machine))
        for team in _teams(sliced.count, profile, target):
            if _can_run(team, profile):
                yield Candidate(sliced, profile, team, in_one_kernel(profile, team, target, tuning.machine))


def ranked_teams(
    node: Node, unused: Set[int], target: Target, tuning: Tuning, free_arithmetic: bool = False
) -> list[tuple[Sliced, Team]]:
    """The ways to run a loop in one kernel that should beat a kernel a step, the best first.

    With `free_arithmetic`, they must clearly beat kernels whose arithmetic takes no time, as if on tensor cores.
    """
    best: dict[Hashable, tuple[Sliced, Team]] = {}
    _, options = _prices(node, unused, target, tuning, free_arithmetic)
    for _, sliced, team in options:  # if one team of blocks fails, so would its like
        best.setdefault((id(sliced), team.meeting) if team.blocks > 1 else (id(sliced), team), (sliced, team))
    return list(best.values())


def lone_thread(node: Node, tuning: Tuning) -> list[tuple[Sliced, Team]]:
    """On `host`, a loop is one kernel if its steps are too small to use vectors, and so to repay their calls.

    Nothing can interrupt a kernel, so the loop must be sure to end soon.
    """
    if not tuning.fuse or is_unbounded(node.op) or not all(map(_can_run_in_kernel, node.op.graphs)):
        return []
    inner, most = [each for graph in node.op.graphs for each in graph.all_nodes()], tuning.largest_scalar_step
    maps = (each.results[0] for each in inner if isinstance(each.op, ops.Elementwise))
    if any(isinstance(each.op, RowOp) for each in inner) or any(value.type.size > most for value in maps):
        return []
    sliced, team = _whole(node), Team(1, 1, 1)
    profile = Profile(team_tuning(tuning, 1)).add(sliced.graph)
    is_small = all(task.domain <= most for task in profile.tasks) and _can_run(team, profile)
    is_short = sum(task.runs * task.domain * task.cost for task in profile.tasks) <= _MOST_UNINTERRUPTED_COST
    return [(sliced, team)] if is_small and is_short else []


def _saved_by_inner_kernels(loop: ops.While, target: Target, tuning: Tuning) -> float:
    """The time that a loop between kernels saves if the loops inside it are kernels of their own."""
    saved = 0.0
    for node in (node for node in loop.body.nodes if isinstance(node.op, ops.While)):
        unused = {result.index for result in node.results if not loop.body.users[result]}
        apart, options = _prices(node, unused, target, tuning)
        saved += max(apart - options[0][0] - tuning.machine.launch_us, 0) if options else 0
    return saved * (loop.trip_count or USUAL_ITERATIONS)


def _prices(
    node: Node, unused: Set[int], target: Target, tuning: Tuning, free_arithmetic: bool = False
) -> tuple[float, list[_Option]]:
    """The price of a loop between kernels, and the better teams with theirs."""
    assert isinstance(node.op, ops.While)
    if tuning.loop_scope == "graph" or not tuning.fuse or not all(map(_can_run_in_kernel, node.op.graphs)):
        return math.inf, []
    if target.has_watchdog and is_unbounded(node.op):
        return math.inf, []
    options: list[_Option] = []
    apart, longest, is_forced = math.inf, _WATCHDOG_US if target.has_watchdog else math.inf, bool(tuning.loop_scope)
    for sliced, profile, team, works in candidates(node, unused, target, tuning):
        price = tuning.machine.price(*works)
        if not team:
            delays = tuning.machine.price(*(Work(work.launches, work.branches) for work in works))
            is_delayed = delays >= _LEAST_DELAY * price
            if free_arithmetic:
                price = tuning.machine.price(*(work._replace(instructions=0) for work in works)) / _CLEAR_GAIN
            apart = math.inf if is_forced else price
            continue
        wanted = tuning.loop_scope in (None, team.scope.name.lower()) and tuning.team_threads in (None, team.threads)
        wanted &= team.blocks == 1 or is_forced or _pays_to_spread(profile, team)
        wanted &= team.blocks < target.cores or team.blocks == 1 or is_forced or is_delayed
        if wanted and price < min(apart, longest):
            options.append((price, sliced, team))
    options.sort(key=lambda option: (is_forced and option[1].count == 1, option[0]))
    # Inner loops can do much better alone only if the team leaves most of the device idle.
    if options and not is_forced and _SMALL_TEAMS * options[0][2].kernel_blocks <= target.cores:
        nested = apart - _saved_by_inner_kernels(node.op, target, tuning)
        options = [option for option in options if option[0] < _CLEAR_LOSS * nested]
    return apart, options
