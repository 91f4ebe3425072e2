"""Give a `lax.composite` code of your own, and look into the compiler's fusions. See docs/toolkit/emitters.md."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from braze.codegen.interface import Emitter, KernelEmitter, nth
from braze.codegen.machines.base import Prototype, WorkItem
from braze.codegen.names import Names, sanitised
from braze.codegen.thread_maps import Piece, ThreadMap, default_thread_map, dimensions
from braze.codegen.thunks import FusionEmitter
from braze.codegen.user_kernels import each_element, kernel_prototype, usual_items
from braze.compiler.ahead_of_time import compile_program
from braze.compiler.emitter_context import Array, Composite, Context
from braze.compiler.targets import resolve_target
from braze.ir.sizes import ceil_div
from braze.ir.types import TensorType
from braze.native.builder import Value, constant
from braze.plan.memory.buffers import placed_steps
from braze.runtime.executable.kernel import WorkDimensions
from braze.runtime.executable.thunks import (
    CaseThunk,
    CopyThunk,
    KernelThunk,
    LibraryThunk,
    RepeatThunk,
    Thunk,
    WhileThunk,
)
from braze.runtime.registry import EMITTERS, EmitterEntry
from braze.runtime.target import Target

__all__ = [
    "Array",
    "CaseThunk",
    "Composite",
    "Context",
    "CopyThunk",
    "Emitter",
    "FusionEmitter",
    "KernelEmitter",
    "KernelThunk",
    "LibraryThunk",
    "LoopEmitter",
    "Names",
    "Piece",
    "Prototype",
    "RepeatThunk",
    "ThreadMap",
    "Thunk",
    "WhileThunk",
    "WorkItem",
    "constant",
    "default_thread_map",
    "dimensions",
    "each_element",
    "fusions",
    "kernel_prototype",
    "register",
    "sanitised",
    "unregister",
]

Factory = TypeVar("Factory", bound=Callable[[Composite], Emitter[Context] | None])

_GPU_UNROLL, _HOST_UNROLL = 4, 4096


def register(name: str, *platforms: str, aliases: Mapping[int, int] | None = None) -> Callable[[Factory], Factory]:
    """Decorates a class of `Emitter`, or a function that gives an emitter for a `Composite`, or None to decline it.

    It serves "cuda", "host" and "sim", or the platforms given. `aliases` maps an operand to the result that starts as
    it, in the same memory.
    """

    def decorate(factory: Factory) -> Factory:
        EMITTERS.add(name, platforms, EmitterEntry(factory, tuple(sorted((aliases or {}).items()))))
        return factory

    return decorate


def unregister(name: str) -> None:
    """Removes the emitter for every platform. What JAX has compiled already keeps its code."""
    EMITTERS.remove(name)


class LoopEmitter(KernelEmitter[Context]):
    """One kernel that visits each element of the first result once, by the default thread map."""

    def __init__(self, composite: Composite) -> None:
        self.composite = composite
        self.unroll = _GPU_UNROLL if composite.target.is_gpu else _HOST_UNROLL

    @abstractmethod
    def element(self, item: WorkItem, position: Value, *buffers: Value) -> None:
        """Emit the code for one flat position, an i64, given a pointer for each operand and then each result."""

    @property
    def roots(self) -> list[TensorType]:
        return [result.type for result in self.composite.results]

    @property
    def operands(self) -> list[TensorType]:
        return [operand.type for operand in self.composite.operands]

    def launch_dimensions(self) -> WorkDimensions:
        items = usual_items(self.composite.target)
        return WorkDimensions.of(ceil_div(self.roots[0].size, items * self.unroll), items)

    def thread_to_output(self, root: int) -> ThreadMap | None:
        """Known for the first result, and taken to hold for the others of its shape."""
        shape = nth(self.roots, root, "root").shape
        return (
            default_thread_map(self.launch_dimensions(), shape, self.unroll) if shape == self.roots[0].shape else None
        )

    def thread_to_input(self, root: int, operand: int) -> ThreadMap | None:
        """Not known, since `element` may read anywhere."""
        return None

    def emit(self, context: Context) -> Sequence[Thunk]:
        composite, work = self.composite, self.launch_dimensions()

        def body(item: WorkItem, *buffers: Value) -> None:
            for position in each_element(item, default_thread_map(work, self.roots[0].shape, self.unroll)):
                self.element(item, position, *buffers)

        reads, writes = ([array.slice for array in arrays] for arrays in (composite.operands, composite.results))
        return [context.build(composite.name, body, work, reads, writes)]


def fusions(source: Any, target: Target | str | None = None) -> list[FusionEmitter]:
    """The emitter of each kernel that the compiler makes for a program, in order. Takes what `braze.compile` does."""
    compilation, _ = compile_program(source, resolve_target(target))
    emitters = map(compilation.emitter.emitter_for, placed_steps(compilation.assignment.actions))
    return [emitter for emitter in emitters if isinstance(emitter, FusionEmitter)]
