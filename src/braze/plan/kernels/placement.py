"""Decides where each buffer of one slice's plan lives, and turns that plan into a kernel tree.

| Buffer | Home |
|---|---|
| A temporary of a team of one thread, or of a few elements | Private to each thread, and so in registers |
| Any other temporary | The team's part of shared memory. If not all fit, the less used lie in its part of a workspace |
| An operand or a result of the kernel | Where it is. Each team finds its slice through an index map |
| An operand that a loop reads whole on each iteration | A copy in shared memory for each block, if there is room |
"""

from collections import Counter
from collections.abc import Sequence

from braze.ir import ops
from braze.ir.expr import ZERO, Expr
from braze.ir.graph import Node, Value
from braze.ir.sizes import round_up
from braze.passes.unbatch import AllReduce, EachSlice, Sliced
from braze.plan.fusion.partials import is_partial
from braze.plan.kernels import tree
from braze.plan.kernels.estimates import USUAL_ITERATIONS
from braze.plan.kernels.team import Team, is_private
from braze.plan.kernels.tree import POSITION, Body, Home, Leaf, copy_region
from braze.plan.memory.arena import pack_arena, pack_within
from braze.plan.memory.buffers import Action, Assignment, Buffer, Copy, Placed, placed_steps
from braze.plan.schedules.schedule import Scope
from braze.plan.schedules.team import TeamScheduler
from braze.plan.steps import CallStep, KernelStep, TiledStep

_RESTS = [(1 << 20, 4)]
"""A buffer rests for a few steps before its place is reused, which would take a barrier."""
WORKSPACE = 0
"""The number of the kernel's workspace among its buffers. Its operands and results follow."""


class Placement:
    def __init__(self, sliced: Sliced, assignment: Assignment, scheduler: TeamScheduler, room: int) -> None:
        """A block may use `room` bytes of shared memory."""
        self.sliced, self.assignment, self.scheduler, self.team = sliced, assignment, scheduler, scheduler.team
        self.room, self.shared_bytes, self.workspace_bytes = room, 0, 0
        self.private_bytes = 0
        """The size of the arrays that each thread has, leaving out those of a few elements."""
        self.numbers: dict[Value, int] = {}
        """The kernel's operands and results, with the numbers of their buffers."""
        self.homes: dict[Buffer, Home] = {}

    def number(self, value: Value) -> int:
        return self.numbers.setdefault(value, WORKSPACE + 1 + len(self.numbers))

    def body(self, operands: Sequence[Value], results: Sequence[Value]) -> Body:
        """The tree for the values that stand outside the kernel for the slice's parameters and results."""
        assignment = self.assignment
        self._place_operands(operands, results)
        common = self._place_private()
        fit = self._settle_in_shared(common, pack_arena(common, 0, 16, _RESTS))
        invariants = self._load_invariants()
        if not fit:
            self._place_overflowing(common)
        number = tree.Let(self.homes[assignment.parameters[-1]], self.team.slice)
        return [*invariants, number, *self._converted(assignment.actions)]

    def _place_operands(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        assignment, team = self.assignment, self.team
        outside = {buffer: Node(constant, ()).results[0] for constant, buffer in assignment.constants.items()}
        outside |= dict(zip(assignment.parameters, operands)) | dict(zip(assignment.results, results))
        self.homes = {buffer: Home("buffer", self.number(value), 0, buffer.size) for buffer, value in outside.items()}
        for buffers in (assignment.parameters, assignment.results):
            for buffer, index_map in zip(buffers, self.sliced.carries):
                position = index_map.at(POSITION.expr, [team.slice]) if index_map else None
                excess = team.spare if index_map else team.number  # the first team writes what all have alike
                self.homes[buffer] = self.homes[buffer]._replace(
                    scope=team.scope, position=position, excesses=(excess,)
                )

    def _place_private(self) -> list[Buffer]:
        """Gives each thread its own copy of the small temporaries, and returns the others."""
        assignment, team = self.assignment, self.team
        uses = (pair for placed in placed_steps(assignment.actions) for pair in placed.buffers.items())
        partials = {buffer.root for value, buffer in uses if is_partial(value)}
        common = []
        for buffer in [assignment.parameters[-1], *(each for each in assignment.temporaries if not each.home)]:
            if team.threads == 1 or (is_private(buffer.type) and buffer not in partials):
                self.homes[buffer] = Home("private", len(self.homes), 0, buffer.size)
                self.private_bytes += 0 if is_private(buffer.type) else buffer.size
            else:
                common.append(buffer)
        return common

    def _settle(self, buffers: Sequence[Buffer], start: Home) -> None:
        for buffer in buffers:
            offset = start.offset + buffer.slice.offset
            self.homes[buffer] = start._replace(offset=offset, size=buffer.size, scope=self.team.scope)

    def _settle_in_shared(self, buffers: Sequence[Buffer], size: int) -> bool:
        """They are packed into `size` bytes. Says whether each of the block's teams has room for that."""
        size += 16 * (self.team.per_block > 1 and size % 32 == 0 < size)  # teams of one warp start in other banks
        if fit := self.shared_bytes + size * self.team.per_block <= self.room:
            self._settle(buffers, Home("shared", offset=self.shared_bytes, shift=self.team.in_block * size))
            self.shared_bytes += size * self.team.per_block
        return fit

    def _place_overflowing(self, buffers: Sequence[Buffer]) -> None:
        """The buffers that are used most for their size and lifetime get shared memory, the rest the workspace."""
        uses, team = _uses(self.assignment.actions, 1, Counter()), self.team
        ranked = sorted(buffers, key=lambda each: -uses[each] / max(each.size, 1) / (each.last - each.first + 8))
        free = min((self.room - self.shared_bytes) // team.per_block - 16, self.scheduler.tuning.hot_bytes)
        for buffer in buffers:
            buffer.home = None
        size = pack_within(ranked, free, 16, _RESTS)
        self._settle_in_shared([buffer for buffer in buffers if buffer.home], size)
        cold = [buffer for buffer in buffers if not buffer.home]
        size = pack_arena(cold, 0, 16, _RESTS)
        self._settle(cold, Home("buffer", WORKSPACE, shift=team.number * size))
        self.workspace_bytes = (team.number.high + 1) * size

    def _load_invariants(self) -> Body:
        """Moves the invariants that loops reread to shared memory, smallest first, and returns the leaves that copy."""
        reread = {
            placed.buffers[load.value].root: None
            for call in placed_steps(self.assignment.actions)
            for body in call.bodies
            for placed in placed_steps(body)
            if isinstance(placed.step, KernelStep)
            for load in placed.step.region.loads
            if not is_private(load.value.type) and self.scheduler.is_on_chip(load)
        }
        whole_block = Team(1, self.team.block_threads, self.team.block_threads)
        scheduler = TeamScheduler(self.scheduler.target, self.scheduler.tuning, whole_block, 0)
        loads = []
        for buffer in sorted(reread, key=lambda buffer: buffer.size):
            home = self.homes.get(buffer)
            if home and home.space == "buffer" and not home.excesses and self.shared_bytes + buffer.size <= self.room:
                self.homes[buffer] = Home("shared", 0, self.shared_bytes, buffer.size, Scope.BLOCK)
                self.shared_bytes += round_up(buffer.size, 16)
                loads.append(_copy(buffer, home, self.homes[buffer], scheduler, ZERO, whole_block.member))
        return loads

    def _home(self, buffer: Buffer) -> Home:
        return self.homes[buffer.root]

    def _converted(self, actions: Sequence[Action]) -> Body:
        team, body = self.team, list[tree.Node]()
        for action in actions:
            if isinstance(action, Copy):
                homes = self._home(action.source), self._home(action.destination)
                body.append(_copy(action.source, *homes, self.scheduler, team.block, team.member))
            else:
                assert isinstance(action, Placed)
                body += self._converted_step(action)
        return body

    def _converted_step(self, placed: Placed) -> Body:
        step, team, bodies = placed.step, self.team, list(map(self._converted, placed.bodies))
        homes = {value: self._home(buffer) for value, buffer in placed.buffers.items()}
        if isinstance(step, KernelStep | TiledStep):
            return [Leaf(step, homes, team.block, team.member)]
        assert isinstance(step, CallStep)
        if isinstance(op := step.node.op, AllReduce):
            operands, results = ([homes[value] for value in values] for values in (step.reads, step.writes))
            types, parts = [value.type for value in step.writes], list(map(self._parts_of, step.writes))
            return [tree.Collective(op.combiner, types, operands, results, parts, (team.member, team.spare))]
        if isinstance(op, ops.Case):
            return [tree.Switch(homes[step.reads[0]], bodies)]
        if placed.repeats is not None:
            return [tree.Repeat(placed.repeats, bodies[0])]
        assert placed.private
        return [tree.While(bodies[0], self._home(placed.private), (team.spare,) * isinstance(op, EachSlice), bodies[1])]

    def _parts_of(self, result: Value) -> Home:
        """The workspace in which the blocks leave their parts of a collective's result."""
        blocks = self.team.kernel_blocks
        size = round_up(result.type.nbytes * blocks, 16) if blocks > 1 else 0
        self.workspace_bytes += size
        return Home("buffer", WORKSPACE, self.workspace_bytes - size, size, self.team.meeting)


def _uses(actions: Sequence[Action], runs: int, counts: Counter[Buffer]) -> Counter[Buffer]:
    """Roughly how often a step touches each buffer."""
    for action in actions:
        if isinstance(action, Placed) and action.bodies:
            for body in action.bodies:
                _uses(body, runs * (action.repeats or (USUAL_ITERATIONS if action.private else 1)), counts)
        else:
            touched = action.buffers.values() if isinstance(action, Placed) else vars(action).values()
            counts.update(dict.fromkeys((buffer.root for buffer in touched), runs))
    return counts


def _copy(like: Buffer, source: Home, destination: Home, scheduler: TeamScheduler, block: Expr, thread: Expr) -> Leaf:
    region, old, new = copy_region(like.type)
    return Leaf(KernelStep(region, scheduler.schedule(region), [new]), {old: source, new: destination}, block, thread)
