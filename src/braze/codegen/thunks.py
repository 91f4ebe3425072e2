"""Turns placed steps into thunks, each through the emitter for its kind."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from braze.codegen.interface import Emitter, KernelEmitter, KernelTable, nth
from braze.codegen.kernel import emit_team_kernel
from braze.codegen.names import op_word, stage_word, suggested_name
from braze.codegen.stages.batches import emit_record_kernel
from braze.codegen.stages.region import emit_kernel
from braze.codegen.stages.rows import emit_row_kernel
from braze.codegen.structure import outline_of, structure_of
from braze.codegen.tile import ir
from braze.codegen.tile.ir import TileKernel
from braze.ir import ops
from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.custom import Emitted
from braze.ir.graph import Value
from braze.ir.sizes import round_up
from braze.ir.types import TensorType
from braze.passes.library import LibraryOp
from braze.plan.kernels.batches import RecordStep
from braze.plan.kernels.persistent import TeamStep
from braze.plan.kernels.rows import RowStep
from braze.plan.kernels.scopes import is_unbounded
from braze.plan.memory.buffers import Action, Copy, Placed, placed_steps
from braze.plan.steps import CallStep, KernelStep, Step, outputs
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk, Thunk, WhileThunk
from braze.runtime.target import Target

if TYPE_CHECKING:  # compiling an ordinary program needs none of these
    from braze.codegen.footprints import Footprints
    from braze.codegen.recording import Recording
    from braze.codegen.thread_maps import ThreadMap


class ThunkEmitter(KernelTable):
    """The context of the compiler's own emitters, for one program."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._generated: dict[Hashable, _Generated] = {}
        self._outlines: dict[Hashable, set[Step]] = defaultdict(set)
        self.atomic_buffers: dict[int, set[int]] = {}
        """By the number of the kernel."""
        self.actions: dict[int, Action] = {}
        """What each thunk was made from, by its `id`."""
        self._prepared: dict[int, FusionEmitter] = {}

    def prepare(self, actions: Sequence[Action]) -> Iterator[tuple[str, TileKernel | LoaderSpec]]:
        """Makes kernels as they are asked for. The largest come first, to be assembled while the rest are made."""
        launched = [each for each in placed_steps(actions) if type(each.step) in _GENERATORS and not each.is_twin]
        for placed in launched:
            self._outlines[outline_of(placed)].add(placed.step)
        for placed in sorted(launched, key=_rough_length, reverse=True):
            known = len(self.kernels)
            self._prepared[id(placed)] = FusionEmitter(placed, self)
            yield from self.kernels[known:]

    def generated(self, placed: Placed, buffers: Mapping[Value, int]) -> _Generated:
        """Once for equal layers, and for a step that is placed again, as in a shared branch or an unrolled loop."""
        step = placed.step
        if isinstance(step, KernelStep | RowStep) and len(self._outlines[outline_of(placed)]) > 1:
            key = structure_of(step, buffers)
        else:
            key = step, *buffers.items()
        if not (generated := self._generated.get(key)):
            generated = self._generated[key] = _GENERATORS[type(step)](step, buffers, self.target)
        return generated

    def emitter_for(self, action: Action) -> Emitter[ThunkEmitter]:
        if isinstance(action, Copy):
            return _CopyEmitter(action)
        if prepared := self._prepared.pop(id(action), None):
            return prepared
        return FusionEmitter(action, self) if type(action.step) in _GENERATORS else _CallEmitter(action)

    def emit(self, actions: Sequence[Action]) -> tuple[Thunk, ...]:
        launched = (action for action in actions if not (isinstance(action, Placed) and action.is_twin))
        made = [(thunk, action) for action in launched for thunk in self.emitter_for(action).emit(self)]
        self.actions.update((id(thunk), action) for thunk, action in made)
        return tuple([thunk for thunk, _ in made])


def _rough_length(placed: Placed) -> tuple[int, int]:
    """Of its kernel's code. Loops are nearly always the longest, and then sorts, scans, chains and records."""
    match step := placed.step:
        case TeamStep():
            return 2, 0
        case KernelStep(region, schedule) if schedule:
            registers = math.prod([split.registers for split in schedule.splits])
            return 0, registers * (region.cost + len(region.loads) + 4 * len(region.reductions))
    return 1, len(step.reads) + len(step.writes)


class _Generated(NamedTuple):
    kernel: TileKernel
    scalars: tuple[int, ...]
    blocks: int
    words: Sequence[str]
    """For its name."""


def _region(step: KernelStep, buffers: Mapping[Value, int], target: Target) -> _Generated:
    assert step.schedule
    words = ["transpose"] if step.schedule.transposition else list(map(stage_word, step.region.stages))
    return _Generated(*emit_kernel(step, buffers, target), step.schedule.blocks, words)


def _rows(step: RowStep, buffers: Mapping[Value, int], target: Target) -> _Generated:
    return _Generated(*emit_row_kernel(step, buffers), [op_word(step.node.op)])


def _records(step: RecordStep, buffers: Mapping[Value, int], target: Target) -> _Generated:
    kernel, blocks = emit_record_kernel(step, buffers, target)
    return _Generated(kernel, (), blocks, ["records", *(stage_word(s) for r in step.regions for s in r.stages)])


def _loop(step: TeamStep, buffers: Mapping[Value, int], target: Target) -> _Generated:
    words = ["loop", step.team.scope.name.lower()]
    return _Generated(emit_team_kernel(step, buffers), (), step.team.kernel_blocks, words)


_GENERATORS: dict[type, Callable[[Any, Mapping[Value, int], Target], _Generated]] = {
    KernelStep: _region,
    RecordStep: _records,
    RowStep: _rows,
    TeamStep: _loop,
}
"""For each kind of step that is one kernel. It is given a number for the memory of each value."""


class FusionEmitter(KernelEmitter[ThunkEmitter]):
    """One of the compiler's own kernels. Its roots are what it stores, and its operands what it loads."""

    def __init__(self, placed: Placed, context: ThunkEmitter) -> None:
        self.placed, self._buffers = placed, placed.parameter_numbers()
        self.kernel, self._scalars, self._blocks, words = context.generated(placed, self._buffers)
        if placed.twins:
            self.kernel = replace(self.kernel, copies=ir.Copies(1 + len(placed.twins), self._blocks))
        self._number = context.number(self.kernel, lambda: context.names.unique(suggested_name(self.kernel, words)))
        self.name = context.kernels[self._number][0]

    def launch_dimensions(self) -> WorkDimensions:
        return WorkDimensions((self._blocks, 1, 1), (self.kernel.threads, 1, 1), (self.kernel.cluster, 1, 1))

    def emit(self, context: ThunkEmitter) -> Sequence[Thunk]:
        kernel, step, private = self.kernel, self.placed.step, self.placed.private
        if (atomic := context.atomic_buffers.get(self._number)) is None:
            stores = (instruction.op for instruction in ir.walk(kernel.body) if isinstance(instruction.op, ir.Store))
            atomic = context.atomic_buffers[self._number] = {s.memories[0].number for s in stores if s.atomic}
        # An atomic update of a narrow element reaches to the end of its word, in the allocation's padding.
        members = (self.placed, *self.placed.twins)
        buffers = [
            replace(part, size=round_up(part.size, 4)) if number in atomic else part
            for member in members
            for number, part in enumerate(dict.fromkeys(buffer.slice for buffer in member.buffers.values()))
        ]
        spec = KernelSpec(
            self.name,
            WorkDimensions.of(self._blocks * len(members), kernel.threads, kernel.cluster),
            (*buffers, private.slice) if private else tuple(buffers),
            frozenset(index for index, written in enumerate(kernel.written * len(members)) if not written),
            self._scalars,
            kernel.shared_bytes,
            cooperative=kernel.barrier_buffer is not None,
            unbounded=isinstance(step, TeamStep) and is_unbounded(step.node.op),
        )
        return [context.thunk(self._number, spec)]

    @property
    def stored(self) -> list[Value]:
        return outputs(self.placed.step)

    @property
    def roots(self) -> list[TensorType]:
        return [value.type for value in self.stored]

    @property
    def operands(self) -> list[TensorType]:
        return [value.type for value in self.placed.step.reads]

    @cached_property
    def _footprints(self) -> Footprints | None:
        """A loop has none: each iteration reads what the last one wrote."""
        from braze.codegen.footprints import Footprints

        is_loop = isinstance(self.placed.step, TeamStep)
        return None if is_loop else Footprints(self.kernel, self.launch_dimensions(), self._scalars)

    def thread_to_output(self, root: int) -> ThreadMap | None:
        written = nth(self.stored, root, "root")
        return self._footprints.writes(self._buffers[written], written.shape) if self._footprints else None

    def thread_to_input(self, root: int, operand: int) -> ThreadMap | None:
        written, read = nth(self.stored, root, "root"), nth(self.placed.step.reads, operand, "operand")
        if not self._footprints:
            return None
        return self._footprints.reads(self._buffers[read], read.shape, self._buffers[written])


class _CopyEmitter(Emitter[ThunkEmitter]):
    def __init__(self, copy: Copy) -> None:
        self._copy = copy

    def emit(self, context: ThunkEmitter) -> Sequence[Thunk]:
        return [CopyThunk(self._copy.source.slice, self._copy.destination.slice)]


class _CallEmitter(Emitter[ThunkEmitter]):
    """Libraries, callbacks, loops and branches between kernels, and what users' emitters recorded."""

    def __init__(self, placed: Placed) -> None:
        self._placed = placed

    def emit(self, context: ThunkEmitter) -> Sequence[Thunk]:
        placed, step = self._placed, cast(CallStep, self._placed.step)
        operands, results = ([placed.buffers[value].slice for value in values] for values in (step.reads, step.writes))
        private = placed.private.slice if placed.private else None
        bodies = tuple(map(context.emit, placed.bodies))
        match op := step.node.op:
            case Callback() | Collective():
                return [LibraryThunk(op, tuple(operands), tuple(results))]
            case LibraryOp():
                for index, offset in enumerate(op.offsets):
                    operands[index] = operands[index].part(offset * step.reads[index].dtype.itemsize)
                return [LibraryThunk(op.call, tuple(operands), tuple(results), private)]
            case Emitted():
                for operand, result in sorted(op.aliases):
                    operands.insert(operand, results[result])
                return cast("Recording", op.recording).replay(context, [*operands, *results, private or Slice(0, 0, 0)])
            case ops.While() if placed.repeats is not None:
                return [RepeatThunk(placed.repeats, bodies[0])]
            case ops.While() if private:
                return [WhileThunk(bodies[0], private, bodies[1])]
        assert isinstance(op, ops.Case), f"no thunk runs {op.name}"
        return [CaseThunk(operands[0], bodies)]
