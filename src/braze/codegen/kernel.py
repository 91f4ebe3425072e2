"""Emits a whole loop as one kernel: each region of its plan in turn, with loops and branches around them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from braze.codegen.stages.collectives import Reducing, reduce_across_threads
from braze.codegen.stages.elemental import Place
from braze.codegen.stages.layout import Grid
from braze.codegen.stages.region import RegionEmitter
from braze.codegen.tile import ir
from braze.codegen.tile.barriers import insert_barriers
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Memory, Tile, TileKernel
from braze.ir import ops
from braze.ir.expr import ZERO, Expr, const, minimum, var
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, ceil_power_of_two
from braze.ir.types import BOOL, I32, U32, DType
from braze.passes.unbatch import AllReduce, EachSlice
from braze.plan.fusion.partials import placeholder
from braze.plan.fusion.partition import copy_stage
from braze.plan.fusion.region import Region
from braze.plan.kernels.persistent import TeamStep, collective_bytes
from braze.plan.kernels.team import Team
from braze.plan.memory.buffers import Action, Buffer, Copy, Placed
from braze.plan.schedules.schedule import Scope
from braze.plan.schedules.team import TeamScheduler
from braze.plan.steps import CallStep, KernelStep
from braze.runtime.target import WARP


def emit_team_kernel(step: TeamStep, buffers: Mapping[Value, int]) -> TileKernel:
    """`buffers` numbers the memory of the step's operands and results. Its workspace, if any, comes after."""
    emitter = _TeamEmitter(step, buffers)
    emitter.emit()
    team, written = step.team, {buffers[value] for value in step.writes + [new for _, new in step.updates]}
    flags = [index in written for index in range(emitter.workspace)] + [True] * bool(step.workspace)
    cluster = team.kernel_blocks if team.meeting is Scope.CLUSTER else 1
    arrivals = buffers[step.arrivals[1]] if step.arrivals else None
    sharing = ceil_div(team.kernel_blocks, step.scheduler.target.cores)
    body, min_blocks = emitter.builder.body, sharing if sharing * team.block_threads <= 1024 and sharing <= 8 else None
    return insert_barriers(
        TileKernel(body, tuple(flags), (), team.block_threads, step.shared_bytes, cluster, arrivals, min_blocks)
    )


class _TeamEmitter:
    def __init__(self, step: TeamStep, buffers: Mapping[Value, int]) -> None:
        self.step, self.team, self.buffers, self.builder = step, step.team, buffers, TileBuilder()
        team = self.team
        self.workspace = len(set(buffers.values()))
        self.workspace_left = step.workspace
        self.block, self.thread = var(ir.BLOCK, team.kernel_blocks), var(ir.THREAD, team.block_threads)
        self.member = self.thread % team.threads
        self.number = self.block // team.blocks * team.per_block + self.thread // team.threads
        # Spare teams repeat the last slice, so that barriers find everyone, and write nothing.
        self.slice, self.spare = minimum(self.number, const(team.slices - 1)), self.number - (team.slices - 1)
        self.private: dict[Buffer, int] = {}

    def emit(self) -> None:
        builder, step = self.builder, self.step
        whole_block = Team(1, self.team.block_threads, self.team.block_threads)
        for buffer, home in step.homes.items():
            if home.space == "resident":
                assert home.value
                source = Place(Memory(buffer.type.dtype, "buffer", self.buffers[home.value]))
                scheduler = TeamScheduler(step.scheduler.target, step.scheduler.tuning, whole_block, 0)
                self._copy(buffer, source, self._place(buffer, buffer.type.dtype), scheduler, self.thread)
        with builder.step():
            builder.store(
                ir.Store((self._place(step.number, I32).memory,), ZERO),
                [builder.index(self.slice, I32)],
                builder.mask([]),
            )
        self._run(step.actions)

    def _place(self, buffer: Buffer, dtype: DType) -> Place:
        buffer, team = buffer.root, self.team
        home = self.step.homes[buffer]
        memory = Memory(dtype, "shared", 0, home.offset, buffer.size, team.scope)
        stride = self.step.team_bytes // dtype.itemsize
        match home.space:
            case "private":
                return Place(
                    Memory(dtype, "private", self.private.setdefault(buffer, len(self.private)), 0, buffer.size)
                )
            case "resident":
                return Place(memory._replace(scope=Scope.BLOCK))
            case "shared":
                return Place(memory, lambda position: position + self.thread // team.threads * stride)
            case "workspace":
                memory = memory._replace(space="buffer", number=self.workspace)
                return Place(memory, lambda position: position + self.number * stride)
        assert home.value
        memory = memory._replace(space="buffer", number=self.buffers[home.value])
        if home.carry is None:
            return Place(memory._replace(scope=Scope.THREAD))
        if index_map := self.step.sliced.carries[home.carry]:
            return Place(memory, lambda position: index_map.at(position, [self.slice]), (self.spare,))
        return Place(memory, excesses=(self.number,))

    def _scalar(self, buffer: Buffer, dtype: DType) -> Tile:
        place = self._place(buffer, dtype)
        return self.builder.current(place.memory, place.locate(ZERO))

    def _run(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Copy):
                source, destination = (
                    self._place(b, action.source.type.dtype) for b in (action.source, action.destination)
                )
                self._copy(action.source, source, destination, self.step.scheduler, self.member)
            elif isinstance(action.step, KernelStep):
                places = {value: self._place(buffer, value.dtype) for value, buffer in action.buffers.items()}
                self._region(action.step, places, self.team, self.member)
            else:
                self._call(action.step, action)

    def _copy(self, like: Buffer, source: Place, destination: Place, scheduler: TeamScheduler, member: Expr) -> None:
        old, new = placeholder(like.type), placeholder(like.type)
        region = Region([copy_stage(old, new)])
        self._region(
            KernelStep(region, scheduler.schedule(region), [new]),
            {old: source, new: destination},
            scheduler.team,
            member,
        )

    def _region(self, step: KernelStep, places: dict[Value, Place], team: Team, member: Expr) -> None:
        """Members that the schedule has no use for skip it if they can, and otherwise repeat others' work."""
        builder, schedule = self.builder, step.schedule
        assert schedule
        block = self.block % team.blocks
        surplus = member // schedule.threads, block // schedule.blocks
        for value in step.stored:
            places[value] = replace(places[value], excesses=places[value].excesses + surplus)
        everyone = any(places[value].is_private for value in step.stored)
        exchanges = schedule.inner.threads > 1 and schedule.threads > WARP
        with (
            builder.step(),
            builder.when(ZERO if everyone else surplus[1], uniform=True),
            builder.when(ZERO if everyone or exchanges else member // max(schedule.threads, WARP)),
        ):
            grid = Grid(builder, schedule, block % schedule.blocks, member)
            RegionEmitter(builder, step, grid, places, self.step.scheduler.target).emit()

    def _call(self, step: CallStep, placed: Placed) -> None:
        builder, op = self.builder, step.node.op
        if isinstance(op, AllReduce):
            self._all_reduce(op, step, placed)
        elif isinstance(op, ops.Case):
            index = builder.apply(ops.Elementwise(Fn.BITCAST, U32), self._scalar(placed.buffers[step.reads[0]], I32))
            index = builder.apply(
                ops.Elementwise(Fn.MIN, U32), index, builder.literal(np.asarray(len(op.branches) - 1, U32))
            )
            for number, branch in enumerate(placed.bodies):
                taken = builder.apply(ops.Elementwise(Fn.EQ, BOOL), index, builder.literal(np.asarray(number, U32)))
                with builder.branch(taken, uniform=True):
                    self._run(branch)
        elif placed.repeats is not None:
            with builder.loop(const(placed.repeats)):
                self._run(placed.bodies[0])
        else:
            assert placed.private
            with builder.repeat():
                self._run(placed.bodies[0])
                spare = [self.spare] if isinstance(op, EachSlice) else []
                builder.proceed_if(builder.mask(spare, self._scalar(placed.private, BOOL)))
                self._run(placed.bodies[1])

    def _all_reduce(self, op: AllReduce, step: CallStep, placed: Placed) -> None:
        """Within each block, and then, if there are several, through a part that each leaves in the workspace."""
        builder, team, count = self.builder, self.team, len(step.writes)
        combiner = Combiner.of(op.combiner)
        results = [self._place(placed.buffers[value], value.dtype).memory for value in step.writes]
        size = step.writes[0].type.size
        element = builder.variable(ir.UNROLLED, size).expr

        def operand(index: int, position: Expr) -> Tile:
            place = self._place(placed.buffers[step.reads[index]], step.reads[index].dtype)
            return builder.load(place.memory, place.locate(position))

        def valid_only(values: Sequence[Tile], *excesses: Expr) -> list[Tile]:
            valid = builder.mask(excesses)
            return [
                builder.apply(ops.Elementwise(Fn.SELECT, value.dtype), valid, value, operand(count + index, ZERO))
                for index, value in enumerate(values)
            ]

        def store(memories: Sequence[Memory], position: Expr, values: Sequence[Tile], *excesses: Expr) -> None:
            for memory, value in zip(memories, values):
                builder.store(ir.Store((memory,), position), [value], builder.mask(excesses))

        with builder.step():
            own = valid_only([operand(index, element) for index in range(count)], self.member, self.spare)
            (totals,) = reduce_across_threads(builder, self.thread, 1, team.block_threads, [Reducing(combiner, own)])
            if team.kernel_blocks == 1:
                store(results, element, totals)
                return
            parts = [self._workspace_for(value) for value in step.writes]
            store(parts, self.block * size + element, totals, self.thread)
        with builder.step():
            width = min(WARP, ceil_power_of_two(team.kernel_blocks))
            iteration = builder.variable(ir.UNROLLED, ceil_div(team.kernel_blocks, width))
            part, last = iteration.expr * width + self.thread % width, team.kernel_blocks - 1
            loaded = [builder.load(memory, minimum(part, const(last)) * size + element) for memory in parts]
            folded = builder.fold(combiner, valid_only(loaded, part - last), iteration.expr.variables)
            store(
                results, element, reduce_across_threads(builder, self.thread, 1, width, [Reducing(combiner, folded)])[0]
            )

    def _workspace_for(self, value: Value) -> Memory:
        size = collective_bytes(value.type, self.team)
        self.workspace_left -= size
        return Memory(value.dtype, "buffer", self.workspace, self.workspace_left, size, self.team.meeting)
