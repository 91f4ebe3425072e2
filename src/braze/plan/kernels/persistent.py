"""A loop that runs as one kernel: its plan for one slice, and where each of that plan's buffers lives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from braze.ir import ops
from braze.ir.graph import Graph, Module, Node, Value
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import I32, TensorType
from braze.passes.unbatch import AllReduce, Sliced
from braze.plan.fusion.partials import is_partial, placeholder
from braze.plan.fusion.partition import MOST_BUFFERS, storage
from braze.plan.kernels.prefetch import prefetch_inputs
from braze.plan.kernels.team import Team, is_private
from braze.plan.memory.arena import pack_arena
from braze.plan.memory.buffers import Action, Assignment, Buffer, Copy, Placed, placed_steps
from braze.plan.schedules.schedule import EXCHANGE_BYTES, Scope
from braze.plan.schedules.scheduler import Scheduler, bytes_read
from braze.plan.schedules.team import TeamScheduler
from braze.plan.steps import CallStep, KernelStep, Plan

_THREAD_BYTES = 4096  # of private state for a thread that works alone; past its registers that is local memory
_RELOADED_BYTES = 16 * 1024  # of invariants that are worth copying to shared memory for each of many blocks
_COPIED_BYTES = 2048  # that a thread copies in the time of a few launches
_STREAMING_THREADS = 128  # that a multiprocessor needs to copy at speed

Planner = Callable[[Graph, Scheduler, Sequence[tuple[int, int]]], Plan]


@dataclass(frozen=True)
class Home:
    space: Literal["private", "shared", "workspace", "operand", "resident"]
    """ "resident" is an operand that each block copies into its shared memory, for all its teams."""
    offset: int = 0
    value: Value | None = None
    """The operand or result of the kernel."""
    carry: int | None = None
    """If it is one, and so holds every slice."""


@dataclass(eq=False, kw_only=True)
class TeamStep(CallStep):
    sliced: Sliced
    scheduler: TeamScheduler
    actions: list[Action]
    number: Buffer
    """Holds the number of the slice."""
    in_place: list[int]
    """The carries that stay in memory. The others are read once and written once."""
    homes: dict[Buffer, Home] = field(default_factory=dict)
    team_bytes: int = 0
    """Of shared memory or workspace for each team. Resident operands follow those of all a block's teams."""
    shared_bytes: int = 0
    workspace: int = 0
    arrivals: tuple[Value, Value] | None = None
    """A zero, and what it becomes as the counter of grid barriers."""

    @property
    def team(self) -> Team:
        return self.scheduler.team

    @property
    def reads(self) -> list[Value]:
        values = (home.value for home in self.homes.values() if home.value)
        return list(dict.fromkeys(value for value in values if value.node is not self.node))

    @property
    def updates(self) -> list[tuple[Value, Value]]:
        carries = [(storage(self.node.operands[index]), self.node.results[index]) for index in self.in_place]
        return carries + [self.arrivals] if self.arrivals else carries

    @property
    def workspace_bytes(self) -> int:
        return self.workspace


def plan_team(node: Node, sliced: Sliced, team: Team, outer: Scheduler, make_plan: Planner) -> TeamStep | None:
    """None if the slice's state does not fit the team."""
    target, graph = outer.target, sliced.graph
    shared = max(target.max_scratch_bytes - EXCHANGE_BYTES, 0) if team.threads > 1 and team.blocks == 1 else 0
    blocks_per_core = min(ceil_div(team.kernel_blocks, target.cores), max(1024 // team.block_threads, 1))
    shared //= blocks_per_core
    in_place = _carries_in_memory(sliced, _THREAD_BYTES // 2 if team.threads == 1 else shared // team.per_block // 3)
    if any(graph.parameters[index].type.size * team.slices != node.results[index].type.size for index in in_place):
        return None  # teams would update the same memory

    if team.threads == 1 and team.slices <= target.cores * outer.tuning.resident_threads:
        graph = prefetch_inputs(graph, outer.tuning.prefetched_iterations)
    reloaded = team.kernel_blocks > target.cores
    scheduler = TeamScheduler(target, outer.tuning, team, min(shared, _RELOADED_BYTES) if reloaded else shared)
    aliases = tuple((index, index) for index in in_place)
    takes, gives = (tuple(value.type for value in values) for values in (graph.parameters, graph.results))
    assignment = Assignment(
        Module("slice", graph, takes, gives, aliases), make_plan(graph, scheduler, aliases), in_kernel=True
    )
    if _is_bound_by_copies(assignment.actions, team, target.cores):
        return None
    step = TeamStep(
        node,
        sliced=sliced,
        scheduler=scheduler,
        actions=assignment.actions,
        number=assignment.parameters[-1],
        in_place=in_place,
    )
    _place_operands(step, assignment)
    if len(step.reads) + len(step.writes) > MOST_BUFFERS or not _place_temporaries(step, assignment, shared):
        return None
    _choose_residents(step, shared)
    if team.meeting is Scope.GRID:
        step.arrivals = Node(ops.Constant(np.zeros((), I32)), ()).results[0], placeholder(TensorType((), I32))
    return step


def _is_bound_by_copies(actions: Sequence[Action], team: Team, cores: int) -> bool:
    """Whether a small part of the device would spend its time on large copies, which no estimate has foreseen."""
    steps = list(placed_steps(actions))
    inner = (action for placed in steps for body in placed.bodies for action in body)
    copied = sum(action.source.size for action in inner if isinstance(action, Copy))
    regions = (placed.step.region for placed in steps if isinstance(placed.step, KernelStep))
    is_small = team.kernel_blocks * team.block_threads < cores * _STREAMING_THREADS
    return is_small and copied > max(4 * sum(map(bytes_read, regions)), _COPIED_BYTES * team.threads * team.blocks)


def _carries_in_memory(sliced: Sliced, room: int) -> list[int]:
    """The smallest carries go on the chip, except those that the loop only adds to, such as stacked outputs."""
    loop = next((node for node in reversed(sliced.graph.nodes) if isinstance(node.op, ops.While)), None)
    written_only = set()
    if loop and isinstance(loop.op, ops.While):
        body = loop.op.body
        for operand, carry in zip(loop.operands[: len(loop.results)], body.parameters):
            if all(user and isinstance(user.op, ops.Scatter) for user in body.users[carry]):
                written_only.add(storage(operand))
    in_memory = []
    for index in sorted(range(len(sliced.carries)), key=lambda index: sliced.graph.parameters[index].type.nbytes):
        carry = sliced.graph.parameters[index]
        if not is_private(carry.type):
            if carry.type.nbytes > room or (carry in written_only and (sliced.carries[index] or sliced.count == 1)):
                in_memory.append(index)
            else:
                room -= carry.type.nbytes
    return sorted(in_memory)


def _place_operands(step: TeamStep, assignment: Assignment) -> None:
    node, homes = step.node, step.homes
    for index, (buffer, operand) in enumerate(zip(assignment.parameters, node.operands)):
        homes[buffer] = Home("operand", value=storage(operand), carry=index if index < len(node.results) else None)
    for index, (buffer, result) in enumerate(zip(assignment.results, node.results)):
        homes[buffer] = Home("operand", value=result, carry=index)
    for constant, buffer in assignment.constants.items():
        homes[buffer] = Home("operand", value=Node(constant, ()).results[0])
    homes[step.number] = Home("private")


def _place_temporaries(step: TeamStep, assignment: Assignment, shared: int) -> bool:
    team = step.team
    partials = {
        buffer.root for placed in placed_steps(step.actions) for v, buffer in placed.buffers.items() if is_partial(v)
    }
    temporaries = [buffer for buffer in assignment.temporaries if not buffer.home]
    private = {b: None for b in temporaries if team.threads == 1 or (is_private(b.type) and b not in partials)}
    if sum(buffer.size for buffer in private if not is_private(buffer.type)) > 2 * _THREAD_BYTES:
        return False
    step.homes.update(dict.fromkeys(private, Home("private")))
    common = [buffer for buffer in temporaries if buffer not in private]
    step.team_bytes = pack_arena(common, 0, alignment=16, rests=[(1 << 20, 4)])
    if team.per_block > 1 and step.team_bytes % 32 == 0 < step.team_bytes:  # teams of one warp start in other banks
        step.team_bytes += 16
    on_chip = step.team_bytes * team.per_block <= shared
    step.homes.update((buffer, Home("shared" if on_chip else "workspace", buffer.slice.offset)) for buffer in common)
    if on_chip:
        step.shared_bytes = step.team_bytes * team.per_block
    else:
        step.workspace = step.team_bytes * team.per_block * team.kernel_blocks // team.blocks
    if team.blocks == 1 and team.meeting > Scope.BLOCK:
        collectives = [placed.step for placed in placed_steps(step.actions) if is_collective(placed)]
        step.workspace += sum(collective_bytes(value.type, team) for call in collectives for value in call.writes)
    return True


def is_collective(placed: Placed) -> bool:
    return isinstance(placed.step, CallStep) and isinstance(placed.step.node.op, AllReduce)


def collective_bytes(type: TensorType, team: Team) -> int:
    """The workspace in which the blocks leave their parts of one result."""
    return round_up(type.nbytes * team.kernel_blocks, 16)


def _choose_residents(step: TeamStep, shared: int) -> None:
    """Keep in shared memory the invariants that the loop reads whole on each iteration, the smallest first."""
    reread = {
        placed.buffers[load.value].root: None
        for call in placed_steps(step.actions)
        for body in call.bodies
        for placed in placed_steps(body)
        if isinstance(placed.step, KernelStep)
        for load in placed.step.region.loads
        if not is_private(load.value.type) and step.scheduler.is_on_chip(load)
    }
    for buffer in sorted(reread, key=lambda buffer: buffer.size):
        home = step.homes[buffer]
        if home.space == "operand" and home.carry is None and step.shared_bytes + buffer.size <= shared:
            step.homes[buffer] = Home("resident", step.shared_bytes, home.value)
            step.shared_bytes += round_up(buffer.size, 16)
