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
from braze.plan.kernels.prefetch import read_ahead
from braze.plan.kernels.team import Team, is_private
from braze.plan.memory.arena import pack_arena
from braze.plan.memory.buffers import Action, Assignment, Buffer, Copy, Placed, placed_steps
from braze.plan.schedules.schedule import EXCHANGE_BYTES, Scope
from braze.plan.schedules.scheduler import CostModel, bytes_read
from braze.plan.schedules.team import TeamModel
from braze.plan.steps import CallStep, KernelStep, Plan

_ITEM_BYTES = 4096  # of private state for an item that works alone; past its registers that is local memory
_RELOADED_BYTES = 16 * 1024  # of invariants that are worth copying to shared memory for each of many groups
_COPIED_BYTES = 2048  # that an item copies in the time of a few launches
_STREAMING_ITEMS = 128  # that a multiprocessor needs to copy at speed

Planner = Callable[[Graph, CostModel, Sequence[tuple[int, int]]], Plan]


@dataclass(frozen=True)
class Home:
    space: Literal["private", "scratch", "workspace", "operand", "resident"]
    """ "resident" is an operand that each group copies into its scratch, for all its teams."""
    offset: int = 0
    value: Value | None = None
    """The operand or result of the kernel."""
    carry: int | None = None
    """If it is one, and so holds every slice."""


@dataclass(eq=False, kw_only=True)
class TeamStep(CallStep):
    sliced: Sliced
    model: TeamModel
    actions: list[Action]
    number: Buffer
    """Holds the number of the slice."""
    in_place: list[int]
    """The carries that stay in memory. The others are read once and written once."""
    homes: dict[Buffer, Home] = field(default_factory=dict)
    team_bytes: int = 0
    """Of scratch or workspace for each team. Resident operands follow those of all a group's teams."""
    scratch_bytes: int = 0
    workspace: int = 0
    arrivals: tuple[Value, Value] | None = None
    """A zero, and what it becomes as the counter of grid barriers."""

    @property
    def team(self) -> Team:
        return self.model.team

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


def plan_team(node: Node, sliced: Sliced, team: Team, outer: CostModel, make_plan: Planner) -> TeamStep | None:
    """None if the slice's state does not fit the team."""
    target, graph = outer.target, sliced.graph
    scratch = max(target.max_scratch_bytes - EXCHANGE_BYTES, 0) if team.items > 1 and team.groups == 1 else 0
    groups_per_core = min(ceil_div(team.kernel_groups, target.cores), max(1024 // team.group_items, 1))
    scratch //= groups_per_core
    in_place = _carries_in_memory(sliced, _ITEM_BYTES // 2 if team.items == 1 else scratch // team.per_group // 3)
    if any(graph.parameters[index].type.size * team.slices != node.results[index].type.size for index in in_place):
        return None  # teams would update the same memory

    if team.items == 1 and team.slices <= target.cores * outer.tuning.resident_items:
        graph = read_ahead(graph, outer.tuning.trips_read_ahead)
    reloaded = team.kernel_groups > target.cores
    model = TeamModel(target, outer.tuning, team, min(scratch, _RELOADED_BYTES) if reloaded else scratch)
    aliases = tuple((index, index) for index in in_place)
    takes, gives = (tuple(value.type for value in values) for values in (graph.parameters, graph.results))
    assignment = Assignment(
        Module("slice", graph, takes, gives, aliases), make_plan(graph, model, aliases), in_kernel=True
    )
    if _is_bound_by_copies(assignment.actions, team, target.cores):
        return None
    step = TeamStep(
        node,
        sliced=sliced,
        model=model,
        actions=assignment.actions,
        number=assignment.parameters[-1],
        in_place=in_place,
    )
    _place_operands(step, assignment)
    if len(step.reads) + len(step.writes) > MOST_BUFFERS or not _place_temporaries(step, assignment, scratch):
        return None
    _choose_residents(step, scratch)
    if team.meeting is Scope.GRID:
        step.arrivals = Node(ops.Constant(np.zeros((), I32)), ()).results[0], placeholder(TensorType((), I32))
    return step


def _is_bound_by_copies(actions: Sequence[Action], team: Team, cores: int) -> bool:
    """Whether a small part of the device would spend its time on large copies, which no estimate has foreseen."""
    steps = list(placed_steps(actions))
    inner = (action for placed in steps for body in placed.bodies for action in body)
    copied = sum(action.source.size for action in inner if isinstance(action, Copy))
    regions = (placed.step.region for placed in steps if isinstance(placed.step, KernelStep))
    is_small = team.kernel_groups * team.group_items < cores * _STREAMING_ITEMS
    return is_small and copied > max(4 * sum(map(bytes_read, regions)), _COPIED_BYTES * team.items * team.groups)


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


def _place_temporaries(step: TeamStep, assignment: Assignment, scratch: int) -> bool:
    team = step.team
    partials = {
        buffer.root for placed in placed_steps(step.actions) for v, buffer in placed.buffers.items() if is_partial(v)
    }
    temporaries = [buffer for buffer in assignment.temporaries if not buffer.home]
    private = {b: None for b in temporaries if team.items == 1 or (is_private(b.type) and b not in partials)}
    if sum(buffer.size for buffer in private if not is_private(buffer.type)) > 2 * _ITEM_BYTES:
        return False
    step.homes.update(dict.fromkeys(private, Home("private")))
    shared = [buffer for buffer in temporaries if buffer not in private]
    step.team_bytes = pack_arena(shared, 0, alignment=16, rests=[(1 << 20, 4)])
    if team.per_group > 1 and step.team_bytes % 32 == 0 < step.team_bytes:  # teams of one warp start in other banks
        step.team_bytes += 16
    on_chip = step.team_bytes * team.per_group <= scratch
    step.homes.update((buffer, Home("scratch" if on_chip else "workspace", buffer.slice.offset)) for buffer in shared)
    if on_chip:
        step.scratch_bytes = step.team_bytes * team.per_group
    else:
        step.workspace = step.team_bytes * team.per_group * team.kernel_groups // team.groups
    if team.groups == 1 and team.meeting > Scope.GROUP:
        collectives = [placed.step for placed in placed_steps(step.actions) if is_collective(placed)]
        step.workspace += sum(collective_bytes(value.type, team) for call in collectives for value in call.writes)
    return True


def is_collective(placed: Placed) -> bool:
    return isinstance(placed.step, CallStep) and isinstance(placed.step.node.op, AllReduce)


def collective_bytes(type: TensorType, team: Team) -> int:
    """The workspace in which the groups leave their parts of one result."""
    return round_up(type.nbytes * team.kernel_groups, 16)


def _choose_residents(step: TeamStep, scratch: int) -> None:
    """Keep in shared memory the invariants that the loop reads whole on each trip, the smallest first."""
    reread = {
        placed.buffers[load.value].root: None
        for call in placed_steps(step.actions)
        for body in call.bodies
        for placed in placed_steps(body)
        if isinstance(placed.step, KernelStep)
        for load in placed.step.region.loads
        if not is_private(load.value.type) and step.model.is_on_chip(load)
    }
    for buffer in sorted(reread, key=lambda buffer: buffer.size):
        home = step.homes[buffer]
        if home.space == "operand" and home.carry is None and step.scratch_bytes + buffer.size <= scratch:
            step.homes[buffer] = Home("resident", step.scratch_bytes, home.value)
            step.scratch_bytes += round_up(buffer.size, 16)
