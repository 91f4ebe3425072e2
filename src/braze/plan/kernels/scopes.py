"""Chooses the scope at which a loop runs, from a rough estimate of one iteration's cycles at each."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Node, make, trace
from braze.ir.sizes import ceil_div, ceil_power_of_two, floor_power_of_two
from braze.ir.types import I32, TensorType
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch import AllReduce, EachSlice, Sliced, slicings
from braze.plan.fusion.partition import find_stages, is_call
from braze.plan.fusion.stage import size_of
from braze.plan.fusion.strides import traffic
from braze.plan.kernels.team import PRIVATE_ELEMENTS, Team, is_private
from braze.plan.schedules.schedule import Scope
from braze.plan.schedules.scheduler import colliding_axes
from braze.plan.schedules.team import team_tuning
from braze.runtime.target import WARP, Target

_USUAL_ITERATIONS = 8
_MOST_CODE = 60_000
_MOST_SPREAD_COST = 300
_SMALL_TEAMS = 8
"""A team is small if this many of it would fit the multiprocessors."""
_CLEAR_LOSS = 2
# Cycles, from measurements on Hopper.
_LAUNCH = 2600
_CONDITIONAL = 9000
_STEP = {Scope.THREAD: 0, Scope.WARP: 60, Scope.BLOCK: 160, Scope.CLUSTER: 1500, Scope.GRID: 3300}
_DEVICE_BYTES, _CORE_BYTES = 2400, 40  # a cycle
_WATCHDOG_CYCLES = 1e8
"""A watchdog allows two seconds or more. This is a thirtieth of that, because the estimates are rough."""


@dataclass(frozen=True)
class _Work:
    """A stage, and how often it runs in one iteration."""

    runs: float
    domain: int
    reduced: int
    cost: int
    bytes: int
    private: bool
    serial: int
    threads: float
    """The most that it can use of each block."""


@dataclass
class _Profile:
    work: list[_Work]
    conditionals: float = 0
    collectives: float = 0
    diverges: bool = False
    fewest_threads: float = 0
    """What its tiled stages need of each block. If there are any, a block holds one team."""


def _profile(graph: Graph, tuning: Tuning, runs: float, profile: _Profile) -> _Profile:
    staging = find_stages(graph, tuning)
    for stage in staging.stages:
        touched = sum(map(traffic, stage.reads + stage.writes))
        reduced = size_of(stage.reduced_axes) if stage.is_reduction else 1
        private, serial = is_private(stage.outputs[0].type), size_of(colliding_axes(stage))
        cost, threads = stage.cost + len(stage.reads), math.inf
        if isinstance(op := stage.node.op, RowOp):
            cost, threads = cost + op.cost, op.launch([operand.shape for operand in stage.node.operands])[1]
            profile.fewest_threads = max(profile.fewest_threads, math.inf if private else threads)
        profile.work.append(_Work(runs, size_of(stage.axes), reduced, cost, touched, private, serial, threads))
    for node in staging.calls:
        _profile_call(node.op, tuning, runs, profile)
    return profile


def _profile_call(op: object, tuning: Tuning, runs: float, profile: _Profile) -> None:
    if isinstance(op, ops.While):
        runs *= op.trip_count or _USUAL_ITERATIONS
        profile.conditionals += runs * (op.trip_count is None)
        profile.diverges |= isinstance(op, EachSlice)
        for graph in [op.body] if op.trip_count else op.graphs:
            _profile(graph, tuning, runs, profile)
    elif isinstance(op, ops.Case):
        profile.conditionals += runs
        for branch in op.branches:
            _profile(branch, tuning, runs / len(op.branches), profile)
    profile.collectives += runs * isinstance(op, AllReduce)


def _graph_cycles(profile: _Profile, target: Target) -> float:
    bulk = sum(w.runs * max(w.bytes / _DEVICE_BYTES, w.domain * w.cost / (100 * target.cores)) for w in profile.work)
    launches = sum(w.runs * (0.25 if w.domain == 1 else 0.5) for w in profile.work)  # stages merge, and overlap
    return bulk + launches * _LAUNCH + profile.conditionals * _CONDITIONAL


def _team_cycles(profile: _Profile, team: Team, target: Target) -> float:
    latency = issued = streamed = 0.0
    for work in profile.work:
        workers = int(min(team.threads, work.threads)) * team.blocks
        if team.threads == 1 or (work.private and (work.reduced == 1 or work.domain <= 2 * PRIVATE_ELEMENTS)):
            own, busy = work.domain * work.cost * (1 if work.domain <= 64 else 2), team.threads
            latency += work.runs * 2 * own
        else:
            own = max(ceil_div(work.domain, workers), work.serial) * (work.cost + 1) + 8
            busy = min(team.threads, max(work.domain, WARP))
            shuffles = math.log2(min(work.reduced, max(1, workers * work.reduced // work.domain)))
            meets = 0.7 if work.domain > PRIVATE_ELEMENTS or team.blocks == 1 else 0
            latency += work.runs * (
                1.5 * own + meets * (_STEP[team.scope] + team.threads / 2 * (team.blocks == 1)) + 26 * shuffles
            )
        issued += work.runs * own * busy / WARP
        if team.blocks > 1 or work.bytes > target.max_scratch_bytes // 2:
            streamed += work.runs * work.bytes / team.blocks
    per_core = ceil_div(team.kernel_blocks, target.cores) * team.per_block
    waves = max(1.0, per_core * team.threads / 1024)
    latency *= 1.25 if team.blocks == 1 and team.threads > 256 else 1  # it has few registers to hide latency with
    latency += profile.collectives * (2 * _STEP[Scope.BLOCK] + _STEP[team.meeting])
    busy_cycles = max(
        per_core * issued / 3.2, per_core * streamed / _CORE_BYTES, streamed * team.blocks / _DEVICE_BYTES
    )
    return max(latency * waves, busy_cycles) + 0.3 * min(latency * waves, busy_cycles)


def _teams(slices: int, profile: _Profile, target: Target) -> Iterator[Team]:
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
    cluster = min(target.cluster_blocks, target.cores if slices == 1 else floor_power_of_two(target.cores // slices))
    for threads in (256, 512, 1024):
        if slices == 1 and target.cores > 1:
            yield Team(1, threads, threads, target.cores, Scope.GRID)
        if cluster > 1 and not profile.collectives:
            yield Team(slices, threads, threads, cluster, Scope.CLUSTER)


def _pays_to_spread(profile: _Profile) -> bool:
    """A grid barrier saves little over a launch, so it must end a loop on the device, or replace no better kernels."""
    is_short_map = all(work.reduced == 1 for work in profile.work)
    return bool(profile.conditionals) or (is_short_map and sum(work.cost for work in profile.work) <= _MOST_SPREAD_COST)


def _can_run_in_kernel(graph: Graph) -> bool:
    for node in graph.nodes:
        op = node.op
        if is_call(node):
            if not isinstance(op, ops.While | ops.Case | ops.Barrier) or not all(map(_can_run_in_kernel, op.graphs)):
                return False
        elif (isinstance(op, RowOp) and not op.is_nestable) or (isinstance(op, ops.Scatter) and len(node.results) > 1):
            return False
    return True


def is_unbounded(op: ops.Op) -> bool:
    """Whether it is or holds a loop whose number of trips is not known."""
    inner = (node.op for graph in op.graphs for node in graph.nodes)
    return (isinstance(op, ops.While) and op.trip_count is None) or any(map(is_unbounded, inner))


def _whole(node: Node) -> Sliced:
    types = [operand.type for operand in node.operands] + [TensorType((), I32)]
    return Sliced(1, trace(types, lambda *operands: make(node.op, *operands[:-1])), (None,) * len(node.results))


def ranked_teams(node: Node, unused: Set[int], target: Target, tuning: Tuning) -> list[tuple[Sliced, Team]]:
    """The ways to run a loop in one kernel that should beat a kernel a step, the best first."""
    return [(sliced, team) for _, sliced, team in _estimates(node, unused, target, tuning)[1]]


def _saved_by_inner_kernels(loop: ops.While, target: Target, tuning: Tuning) -> float:
    """The cycles that a loop between kernels saves if the loops inside it are kernels of their own."""
    saved = 0.0
    for node in (node for node in loop.body.nodes if isinstance(node.op, ops.While)):
        unused = {result.index for result in node.results if not loop.body.users[result]}
        between_kernels, options = _estimates(node, unused, target, tuning)
        saved += max(between_kernels - options[0][0] - _LAUNCH, 0) if options else 0
    return saved * (loop.trip_count or _USUAL_ITERATIONS)


def _estimates(
    node: Node, unused: Set[int], target: Target, tuning: Tuning
) -> tuple[float, list[tuple[float, Sliced, Team]]]:
    """The cycles of a loop with a kernel for each stage, and the better teams with their cycles."""
    assert isinstance(node.op, ops.While)
    if tuning.loop_scope == "graph" or not tuning.fuse or not all(map(_can_run_in_kernel, node.op.graphs)):
        return math.inf, []
    if target.has_watchdog and is_unbounded(node.op):
        return math.inf, []
    options: list[tuple[float, Sliced, Team]] = []
    limit, longest = math.inf, _WATCHDOG_CYCLES if target.has_watchdog else math.inf
    for sliced in [_whole(node), *slicings(node.op, [operand.type for operand in node.operands], unused)[:2]]:
        profile = _profile(sliced.graph, team_tuning(tuning, WARP), 1, _Profile([]))
        if sliced.count == 1 and not tuning.loop_scope:
            limit = _graph_cycles(profile, target)
        for team in _teams(sliced.count, profile, target):
            code = sum(work.cost * min(work.domain, 16 if team.threads == 1 else 2) for work in profile.work)
            wanted = tuning.loop_scope in (None, team.scope.name.lower()) and code <= _MOST_CODE
            wanted &= tuning.team_threads in (None, team.threads)
            wanted &= not profile.fewest_threads or team.block_threads == team.threads >= profile.fewest_threads
            if team.blocks > 1 and not tuning.loop_scope:  # several slices take clusters only in place of blocks
                wanted &= (
                    _pays_to_spread(profile) if team.slices == 1 else any(each is sliced for _, each, _ in options)
                )
            if wanted and (cycles := _team_cycles(profile, team, target)) < min(limit, longest):
                options.append((cycles, sliced, team))
    options.sort(key=lambda option: (bool(tuning.loop_scope) and option[1].count == 1, option[0]))
    # Inner loops can do much better alone only if the team leaves most of the device idle.
    if options and not tuning.loop_scope and _SMALL_TEAMS * options[0][2].kernel_blocks <= target.cores:
        nested = limit - _saved_by_inner_kernels(node.op, target, tuning)
        options = [option for option in options if option[0] < _CLEAR_LOSS * nested]
    return limit, options
