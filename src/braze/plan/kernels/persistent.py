"""A loop that runs as one kernel: a persistent kernel, in which a team of threads runs the plan of one slice."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from braze.ir import ops
from braze.ir.graph import Graph, Module, Node, Value, inline, make, trace
from braze.ir.sizes import ceil_div
from braze.ir.types import I32, TensorType, is_integer
from braze.passes.rows.ops import RowOp
from braze.passes.unbatch import Sliced
from braze.plan.fusion.partials import placeholder
from braze.plan.fusion.partition import MOST_BUFFERS, storage
from braze.plan.kernels.placement import Placement
from braze.plan.kernels.prefetch import prefetch_inputs
from braze.plan.kernels.team import Team, TeamStep, is_private
from braze.plan.kernels.tree import Kernel
from braze.plan.memory.buffers import Action, Assignment, Copy, placed_steps
from braze.plan.schedules.schedule import EXCHANGE_BYTES, Scope
from braze.plan.schedules.scheduler import Scheduler, bytes_read
from braze.plan.schedules.team import TeamScheduler
from braze.plan.steps import KernelStep, Plan

_THREAD_BYTES = 4096  # The state of a thread that works alone. Past its registers, that is local memory.
_RELOADED_BYTES = 16 * 1024  # The invariants that are worth copying to shared memory for each of many blocks.
_COPIED_BYTES = 2048  # A thread copies this much in the time of a few launches.
_STREAMING_THREADS = 128  # A multiprocessor needs so many to copy at speed.

Planner = Callable[[Graph, Scheduler, Sequence[tuple[int, int]]], Plan]


def plan_team(node: Node, sliced: Sliced, team: Team, outer: Scheduler, make_plan: Planner) -> TeamStep | None:
    """None if the slice's state does not fit the team."""
    target, graph = outer.target, sliced.graph
    shared = max(target.max_scratch_bytes - EXCHANGE_BYTES, 0) if team.threads > 1 and team.blocks == 1 else 0
    blocks_per_core = min(ceil_div(team.kernel_blocks, target.cores), max(1024 // team.block_threads, 1))
    tiled = ((inner.op, [each.type for each in inner.operands]) for inner in graph.all_nodes())
    staged = max((op.shared_bytes(types) for op, types in tiled if isinstance(op, RowOp)), default=0)
    if staged and staged + EXCHANGE_BYTES > target.max_scratch_bytes:
        return None
    shared = max(shared // blocks_per_core - staged, 0)
    in_place = _carries_in_memory(sliced, _THREAD_BYTES // 2 if team.threads == 1 else shared // team.per_block // 3)
    if any(graph.parameters[index].type.size * team.slices != node.results[index].type.size for index in in_place):
        return None  # teams would update the same memory

    if team.blocks == 1 and team.slices * team.threads <= target.cores * outer.tuning.resident_threads:
        graph = prefetch_inputs(_with_counters(graph, node), team, outer.tuning, shared // team.per_block // 4)
    reloaded = team.kernel_blocks > target.cores
    scheduler = TeamScheduler(target, outer.tuning, team, min(shared, _RELOADED_BYTES) if reloaded else shared)
    aliases = tuple((index, index) for index in in_place)
    takes, gives = (tuple(value.type for value in values) for values in (graph.parameters, graph.results))
    assignment = Assignment(
        Module("slice", graph, takes, gives, aliases), make_plan(graph, scheduler, aliases), in_kernel=True
    )
    if _is_bound_by_copies(assignment.actions, team, target.cores):
        return None
    placement = Placement(sliced, assignment, scheduler, shared)
    operands = list(map(storage, node.operands))
    body = placement.body(operands, node.results)
    if len(placement.numbers) > MOST_BUFFERS or placement.private_bytes > 2 * _THREAD_BYTES:
        return None
    updates, arrivals = [(operands[index], node.results[index]) for index in in_place], None
    if team.meeting is Scope.GRID:
        updates.append((Node(ops.Constant(np.zeros((), I32)), ()).results[0], placeholder(TensorType((), I32))))
        arrivals = placement.number(updates[-1][1])
    sharing = ceil_div(team.kernel_blocks, target.cores)
    kernel = Kernel(
        body,
        team.kernel_blocks,
        team.block_threads,
        placement.shared_bytes,
        team.cluster,
        arrivals,
        sharing if sharing * team.block_threads <= 1024 and sharing <= 8 else None,
        ("loop", team.scope.name.lower()),
    )
    operands, workspace = list(placement.numbers), placement.workspace_bytes
    return TeamStep(node, team=team, kernel=kernel, operands=operands, in_place=updates, workspace=workspace)


def _with_counters(graph: Graph, loop: Node) -> Graph:
    """The slice's graph with the constants that the loop's integer scalars start from."""

    def build_graph(*parameters: Value) -> list[Value]:
        given = list(parameters)
        for index, start in enumerate(loop.operands[: len(loop.results)]):
            if isinstance(start.op, ops.Constant) and not start.shape and is_integer(start.dtype):
                (given[index],) = make(start.op)
        return inline(graph, given)

    return trace(graph.parameters, build_graph)


def _is_bound_by_copies(actions: Sequence[Action], team: Team, cores: int) -> bool:
    """Whether a small part of the device would spend its time on large copies, which no estimate has foreseen."""
    steps = list(placed_steps(actions))
    inner = (action for placed in steps for body in placed.bodies for action in body)
    copied = sum(action.source.size for action in inner if isinstance(action, Copy))
    regions = (placed.step.region for placed in steps if isinstance(placed.step, KernelStep))
    if copied <= 4 * sum(map(bytes_read, regions)):
        return False
    is_small = team.kernel_blocks * team.block_threads < cores * _STREAMING_THREADS
    return (team.slices > 1 and team.blocks > 1) or (is_small and copied > _COPIED_BYTES * team.threads * team.blocks)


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
