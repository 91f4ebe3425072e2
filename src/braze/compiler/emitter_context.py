"""What a user's emitter is given, and how what it returns is checked and recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from braze.codegen.assembly import KernelCache
from braze.codegen.interface import Emitter, KernelTable
from braze.codegen.machines.base import WorkItem
from braze.codegen.names import Names
from braze.codegen.relocatable_thunks import Recording
from braze.codegen.user_kernels import build_kernel, kernel_prototype
from braze.compiler.kernel_cache import kernels_for
from braze.errors import InvalidProgramError
from braze.ir.custom import Custom, Emitted
from braze.ir.sizes import round_up
from braze.ir.types import TensorType, interleaved_type
from braze.native.builder import Value
from braze.runtime.cache.store import Store
from braze.runtime.executable.kernel import ALIGNMENT, LoaderSpec, Slice, WorkDimensions, describe_arguments
from braze.runtime.executable.kernel_call import buffers_of, launch_spec
from braze.runtime.executable.launch_checks import copy_problems
from braze.runtime.executable.thunks import CopyThunk, KernelThunk, Thunk, accesses, sequences
from braze.runtime.registry import find_kernel
from braze.runtime.target import Target


class Array(NamedTuple):
    """An operand or a result: dense and row-major in its slice. A type of under eight bits takes a byte an element."""

    type: TensorType
    slice: Slice


@dataclass(frozen=True)
class Composite:
    """One use of a composite. Its slices stand for memory that the compiler has yet to assign."""

    name: str
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    attributes: Mapping[str, Any]
    target: Target


def kernel_cache(target: Target) -> KernelCache:
    return kernels_for(Store.from_environment(), target)


class Context(KernelTable):
    """Makes the launches of one composite, and its temporary memory."""

    def __init__(self, composite: Composite, names: Names) -> None:
        super().__init__(composite.target)
        self.names, self.workspace = names, Slice(len(composite.operands) + len(composite.results), 0, 0)

    def temporary(self, size: int) -> Slice:
        """Bytes that last until the composite's last thunk has run, and hold nothing before its first."""
        start = round_up(self.workspace.size, ALIGNMENT)
        self.workspace = Slice(self.workspace.allocation, 0, start + size)
        return self.workspace.part(start, size)

    def launch(self, kernel: LoaderSpec | str, *launch: Any, **options: Any) -> KernelThunk:
        """Takes what `launch_spec` does, except that a string names a registered kernel."""
        loader = find_kernel(kernel, self.target) if isinstance(kernel, str) else kernel
        spec = launch_spec(loader, *launch, **options)
        return self.thunk(self.number(loader, lambda: spec.name), spec)

    def build(
        self,
        name: str,
        body: Callable[..., object],
        work: WorkDimensions,
        reads: Sequence[Slice],
        writes: Sequence[Slice],
        *,
        scratch_bytes: int = 0,
        cooperative: bool = False,
    ) -> KernelThunk:
        """The launch of a kernel whose code `body(item, *reads, *writes)` emits, given a pointer for each slice.

        Equal slices become one parameter, and the prototype promises only what is true of the parameters.
        """
        given, written = buffers_of(reads, writes), list(dict.fromkeys(writes))
        read = [part for part in dict.fromkeys(reads) if part not in written]
        arguments = describe_arguments(read + written, frozenset(range(len(read))))
        prototype = kernel_prototype(self.names.unique(name), arguments, 0, work, scratch_bytes, cooperative)

        def with_merged(item: WorkItem, *parameters: Value) -> None:
            pointers = dict(zip(read + written, parameters))
            body(item, *map(pointers.get, given))

        loader = build_kernel(prototype, with_merged, (), self.target, kernel_cache(self.target))
        return self.launch(loader, work, read, written, scratch_bytes=scratch_bytes, cooperative=cooperative)


def composite_of(op: Custom, aliases: Sequence[tuple[int, int]], target: Target) -> Composite:
    types = enumerate(op.operands + op.results)
    arrays = [Array(type, Slice(index, 0, type.nbytes if op.foreign else type.unpacked_bytes)) for index, type in types]
    operands, results = arrays[: len(op.operands)], arrays[len(op.operands) :]
    for operand, result in aliases:
        if not (0 <= operand < len(operands) and 0 <= result < len(results)):
            counts = f"{len(operands)} operands and {len(results)} results"
            raise InvalidProgramError(f"Operand {operand} cannot become result {result}: there are {counts}")
        if (old := operands[operand].type) != (new := results[result].type):
            raise InvalidProgramError(f"Operand {operand} is {old}, and cannot become result {result}, which is {new}")
        if results[result] in operands:
            raise InvalidProgramError(f"Two operands cannot both become result {result}")
        operands[operand] = results[result]
    return Composite(op.label, tuple(operands), tuple(results), op.attributes, target)


def record(emitter: Emitter[Context], composite: Composite, names: Names) -> Emitted:
    context = Context(composite, names)
    thunks = emitter.emit(context)
    _check_sequence(thunks, composite.name)
    arrays = composite.operands + composite.results
    sizes = {whole.allocation: whole.size for whole in (*(array.slice for array in arrays), context.workspace)}
    written = set()
    for reads, writes in map(accesses, thunks):
        written |= {part.allocation for part in writes}
        for part in reads | writes:
            if not 0 <= part.offset <= part.offset + part.size <= sizes.get(part.allocation, -1):
                raise InvalidProgramError(f"{composite.name} uses {part}, which lies outside its arrays")
    if (first := min(written, default=len(arrays))) < len(composite.operands):
        raise InvalidProgramError(f"{composite.name} writes operand {first}, which is not aliased to a result")
    for index, result in enumerate(composite.results):
        if result.type.size and result.slice.allocation not in written and result not in composite.operands:
            raise InvalidProgramError(f"{composite.name} writes nothing to result {index}")

    aliases = [
        (i, composite.results.index(each)) for i, each in enumerate(composite.operands) if each in composite.results
    ]
    recording = Recording(
        tuple(kernel for _, kernel in context.kernels if isinstance(kernel, LoaderSpec)), tuple(thunks)
    )
    results = tuple(interleaved_type(result.type) for result in composite.results)
    return Emitted(composite.name, results, tuple(aliases), context.workspace.size, recording)


def _check_sequence(thunks: object, name: str) -> None:
    if not isinstance(thunks, list | tuple) or not all(isinstance(thunk, Thunk) for thunk in thunks):
        raise InvalidProgramError(f"The emitter of {name} must give a list of thunks, not {thunks!r}")
    for thunk in thunks:
        if isinstance(thunk, CopyThunk) and (problem := next(copy_problems(thunk), None)):
            raise InvalidProgramError(f"In {name}, a copy {problem}")
        for sequence in sequences(thunk):
            _check_sequence(sequence, name)
