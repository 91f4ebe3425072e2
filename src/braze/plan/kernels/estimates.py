"""Describes a loop as `Work` for the machine model: run between kernels, or in one kernel by a given team."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from braze.cost.machine import Machine, Work
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Op
from braze.ir.sizes import ceil_div
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch import AllReduce, EachSlice
from braze.plan.fusion.partition import outline_stages
from braze.plan.fusion.stage import size_of
from braze.plan.fusion.strides import bytes_touched, scattered_traffic, traffic
from braze.plan.kernels.team import PRIVATE_ELEMENTS, Team, is_private
from braze.plan.schedules.schedule import Scope
from braze.plan.schedules.scheduler import colliding_axes
from braze.plan.schedules.search import SHUFFLE_CYCLES
from braze.plan.schedules.team import shares_updates
from braze.runtime.target import H100, WARP, Target

USUAL_ITERATIONS = 8
_SHUFFLE_COST, _ATOMIC_COST = 4, 24
_CYCLES_EACH = 1.5
"""The time of an instruction, in a thread that has little else to do."""
_KERNELS_PER_STAGE, _BARRIERS_PER_STAGE = 0.37, 0.7  # since stages merge


class Task(NamedTuple):
    """A stage, and how often it runs in the whole loop."""

    runs: float
    domain: int
    reduced: int
    cost: int
    bytes: int
    stacked: int
    """The bytes that it writes to arrays which are too large for the chip, as stacked outputs are."""
    private: bool
    serial: int
    """The updates that one thread must make in turn."""
    blocks: float
    threads: float
    """The most that it can use, of blocks and of each block's threads."""


@dataclass
class Profile:
    """What one slice of a loop does, found before its stages are merged or scheduled."""

    tuning: Tuning
    tasks: list[Task] = field(default_factory=list)
    conditionals: float = 0
    collectives: float = 0
    scattered: float = 0
    """The bytes of the sectors that its scattered reads move."""
    diverges: bool = False
    fewest_threads: float = 0
    """What its tiled stages need of each block. If there are any, a block holds one team."""

    def add(self, graph: Graph, runs: float = 1) -> "Profile":
        staging = outline_stages(graph, self.tuning)
        for stage in staging.stages:
            self.scattered += runs * sum(map(scattered_traffic, stage.reads))
            touched = bytes_touched(stage.reads + stage.writes)
            reduced = size_of(stage.reduced_axes) if stage.is_reduction else 1
            private, serial = is_private(stage.outputs[0].type), size_of(colliding_axes(stage))
            cost, threads = stage.cost + len(stage.reads), math.inf
            if serial > 1 and shares_updates(stage, self.tuning):
                cost, serial = cost + _ATOMIC_COST, 1
            blocks = math.inf if private else size_of(stage.axes) // reduced  # only a few long rows are split
            if isinstance(op := stage.node.op, RowOp):
                cost, (blocks, threads) = cost + op.cost, op.launch([each.shape for each in stage.node.operands])
                self.fewest_threads = max(self.fewest_threads, math.inf if private else threads)
            stacked = sum(traffic(write) for write in stage.writes if write.value.type.nbytes > H100.max_scratch_bytes)
            domain = size_of(stage.axes)
            self.tasks.append(Task(runs, domain, reduced, cost, touched, stacked, private, serial, blocks, threads))
        for node in staging.calls:
            self._add_call(node.op, runs)
        return self

    def _add_call(self, op: Op, runs: float) -> None:
        if isinstance(op, ops.While):
            runs *= op.trip_count or USUAL_ITERATIONS
            self.conditionals += runs * (op.trip_count is None)
            self.diverges |= isinstance(op, EachSlice)
            for graph in [op.body] if op.trip_count else op.graphs:
                self.add(graph, runs)
        elif isinstance(op, ops.Case):
            self.conditionals += runs
            for branch in op.branches:
                self.add(branch, runs / len(op.branches))
        self.collectives += runs * isinstance(op, AllReduce)


def between_kernels(profile: Profile, target: Target, machine: Machine) -> list[Work]:
    works = [Work(branches=profile.conditionals)]
    for task in profile.tasks:
        launches = task.runs * _KERNELS_PER_STAGE / (2 if task.domain == 1 else 1)  # scalar work runs beside the rest
        instructions = task.runs * task.domain * task.cost / (WARP * target.cores)
        is_cached = task.bytes <= machine.cache_bytes
        cycles = task.runs * _CYCLES_EACH * task.domain * task.cost / (task.blocks * task.threads)  # if it is tiled
        works.append(Work(launches, 0, (), cycles, instructions, 0, task.runs * task.bytes, is_cached))
    return works


def in_one_kernel(profile: Profile, team: Team, target: Target, machine: Machine) -> list[Work]:
    own: float
    cycles = issued = streamed = through_one = 0.0
    barriers = [0.0] * len(Scope)
    for task in profile.tasks:
        blocks = int(min(team.blocks, task.blocks))
        workers = int(min(team.threads, task.threads)) * blocks
        if team.threads == 1 or (task.private and (task.reduced == 1 or task.domain <= 2 * PRIVATE_ELEMENTS)):
            own, busy = task.domain * task.cost * (1 if task.domain <= 64 else 2), team.threads
            cycles += task.runs * own * (1 + 1 / min(task.domain, 4))  # the elements' instructions overlap
        else:
            own = max(ceil_div(task.domain, workers), task.serial) * (task.cost + 1) + 8
            busy = min(team.threads, max(task.domain, WARP))
            shuffles = math.log2(min(task.reduced, max(1, workers * task.reduced // task.domain)))
            own += _SHUFFLE_COST * shuffles * ceil_div(task.domain // task.reduced, workers)
            meetings = task.runs * _BARRIERS_PER_STAGE * (task.domain > PRIVATE_ELEMENTS or team.blocks == 1)
            barriers[team.scope] += meetings
            cycles += task.runs * (_CYCLES_EACH * own + SHUFFLE_CYCLES * shuffles)
            cycles += meetings * team.threads / 2 * (team.blocks == 1)  # the warps of a block reach a barrier in turn
        issued += task.runs * own * busy / WARP
        if team.blocks > 1 or task.bytes > target.max_scratch_bytes // 2:
            streamed += task.runs * task.bytes
            through_one += task.runs * task.bytes / blocks
        else:
            through_one += task.runs * task.stacked
    through_one += profile.scattered / team.blocks
    per_core = ceil_div(team.kernel_blocks, target.cores) * team.per_block
    slowdown = max(1.0, per_core * team.threads / 1024)  # the blocks run in waves
    slowdown *= 1.25 if team.blocks == 1 and team.threads > 256 else 1  # there are few registers to hide latency with
    barriers = [count * slowdown for count in barriers]
    barriers[Scope.BLOCK] += 2 * profile.collectives
    barriers[team.meeting] += profile.collectives * (1.5 if team.meeting is Scope.GRID else 1)  # it reads every part
    is_cached = max((task.bytes for task in profile.tasks), default=0) <= machine.cache_bytes
    core_bytes, all_bytes = per_core * through_one, streamed * (team.slices if team.blocks > 1 else 1)
    return [Work(0, 0, barriers[1:], cycles * slowdown, per_core * issued, core_bytes, all_bytes, is_cached)]
