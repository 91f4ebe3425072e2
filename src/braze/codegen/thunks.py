"""Turns placed steps into thunks, each through the emitter for its kind."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from braze.codegen.interface import Emitter, KernelEmitter, KernelTable, nth
from braze.codegen.kernel import emit_kernel
from braze.codegen.names import suggested_name, words_for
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
from braze.plan.kernels.launches import Launch, is_generated, launch_of, launches_in, outline_of, slices_of
from braze.plan.kernels.team import TeamStep, is_unbounded
from braze.plan.memory.buffers import Action, Copy, Joint, Placed
from braze.plan.steps import CallStep, KernelStep, outputs
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk, Thunk, WhileThunk
from braze.runtime.target import Target

if TYPE_CHECKING:  # compiling an ordinary program needs none of these
    from braze.codegen.footprints import Footprints
    from braze.codegen.relocatable_thunks import Recording
    from braze.codegen.thread_maps import ThreadMap


class _Generated(NamedTuple):
    kernel: TileKernel
    scalars: tuple[int, ...]
    blocks: int
    words: Sequence[str]
    """The words that the kernel's name is made of."""


class KernelGenerator:
    """Emits once for equal layers, and for a step that is placed or planned again, as in an unrolled loop."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._by_key: dict[Hashable, _Generated] = {}
        self._unkeyed: dict[Hashable, list[tuple[Launch, _Generated]]] = {}
        """The first launch with each outline, which needs no key until there is a second."""

    def generated(self, action: Placed | Joint) -> _Generated:
        launch, outline = launch_of(action), outline_of(action)
        if outline not in self._unkeyed:
            self._unkeyed[outline] = [(launch, generated := self._emitted(launch))]
            return generated
        while self._unkeyed[outline]:
            first, generated = self._unkeyed[outline].pop()
            self._by_key[first.key()] = generated
        return self._by_key.get(key := launch.key()) or self._by_key.setdefault(key, self._emitted(launch))

    def _emitted(self, launch: Launch) -> _Generated:
        return _Generated(*emit_kernel(launch, self._target), launch.kernel.blocks, words_for(launch.kernel))


class ThunkEmitter(KernelTable):
    """The context of the compiler's own emitters, for one plan."""

    def __init__(self, target: Target, generator: KernelGenerator | None = None) -> None:
        super().__init__(target)
        self.generator = generator or KernelGenerator(target)
        self.atomic_buffers: dict[int, set[int]] = {}
        """The buffers that each kernel updates with atomics, by the number of the kernel."""
        self.actions: dict[int, Action] = {}
        """What each thunk was made from, by its `id`."""
        self._prepared: dict[int, FusionEmitter] = {}

    def prepare(self, actions: Sequence[Action]) -> Iterator[tuple[str, TileKernel | LoaderSpec]]:
        """Makes kernels as they are asked for. The largest come first, to be assembled while the rest are made."""
        for action in sorted(launches_in(actions), key=_rough_length, reverse=True):
            known = len(self.kernels)
            self._prepared[id(action)] = FusionEmitter(action, self)
            yield from self.kernels[known:]

    def emitter_for(self, action: Action) -> Emitter[ThunkEmitter]:
        if isinstance(action, Copy):
            return _CopyEmitter(action)
        if isinstance(action, Placed) and not is_generated(action):
            return _CallEmitter(action)
        return self._prepared.pop(id(action), None) or FusionEmitter(action, self)

    def emit(self, actions: Sequence[Action]) -> tuple[Thunk, ...]:
        made = [(thunk, action) for action in actions for thunk in self.emitter_for(action).emit(self)]
        self.actions.update((id(thunk), action) for thunk, action in made)
        return tuple([thunk for thunk, _ in made])


def _rough_length(action: Placed | Joint) -> tuple[int, int]:
    """Sorts launches by their code. Loops are nearly always the longest, and then tiled stages."""
    steps = [placed.step for placed in action.members]
    if isinstance(steps[0], KernelStep):
        return 0, sum(cast(KernelStep, step).code_length for step in steps)
    return 1 + isinstance(steps[0], TeamStep), len(steps[0].reads) + len(steps[0].writes)


class FusionEmitter(KernelEmitter[ThunkEmitter]):
    """One of the compiler's own kernels. Its roots are what it stores, and its operands what it loads."""

    def __init__(self, action: Placed | Joint, context: ThunkEmitter) -> None:
        self.placed = action.members[0]
        """The step whose roots and operands these are: the first, if several share the launch."""
        are_equal = isinstance(action, Joint) and action.are_equal
        self._copies = [[placed] for placed in action.members] if are_equal else [action.members]
        self.kernel, self._scalars, self._blocks, words = context.generator.generated(action)
        if len(self._copies) > 1:
            self.kernel = replace(self.kernel, copies=ir.Copies(len(self._copies), self._blocks))
        self._number = context.number(self.kernel, lambda: context.names.unique(suggested_name(self.kernel, words)))
        self.name = context.kernels[self._number][0]

    def launch_dimensions(self) -> WorkDimensions:
        return WorkDimensions((self._blocks, 1, 1), (self.kernel.threads, 1, 1), (self.kernel.cluster, 1, 1))

    def emit(self, context: ThunkEmitter) -> Sequence[Thunk]:
        kernel, step, copies = self.kernel, self.placed.step, len(self._copies)
        if (atomic := context.atomic_buffers.get(self._number)) is None:
            stores = (op for op in kernel.operations if type(op) is ir.Store)
            memories = (each for store in stores for each in store.memories if store.atomic or each.per_byte > 1)
            atomic = context.atomic_buffers[self._number] = {each.number for each in memories if each.space == "buffer"}
        # An atomic update of a narrow element reaches to the end of its word, in the allocation's padding.
        buffers = [
            replace(part, size=round_up(part.size, 4)) if number in atomic else part
            for members in self._copies
            for part, number in slices_of(members).items()
        ]
        spec = KernelSpec(
            self.name,
            WorkDimensions.of(self._blocks * copies, kernel.threads, kernel.cluster),
            tuple(buffers),
            frozenset(index for index, written in enumerate(kernel.written * copies) if not written),
            self._scalars,
            kernel.shared_bytes,
            tensor_maps=kernel.tensor_maps,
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

    def _parameter(self, value: Value) -> int:
        return slices_of([self.placed])[self.placed.buffers[value].slice]

    def thread_to_output(self, root: int) -> ThreadMap | None:
        written = nth(self.stored, root, "root")
        return self._footprints.writes(self._parameter(written), written.shape) if self._footprints else None

    def thread_to_input(self, root: int, operand: int) -> ThreadMap | None:
        written, read = nth(self.stored, root, "root"), nth(self.placed.step.reads, operand, "operand")
        if not self._footprints:
            return None
        return self._footprints.reads(self._parameter(read), read.shape, self._parameter(written))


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
