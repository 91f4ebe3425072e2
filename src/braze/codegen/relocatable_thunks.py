"""Thunks that were emitted before their buffers had places."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from braze.codegen.interface import KernelTable
from braze.runtime.executable.kernel import LoaderSpec, Slice
from braze.runtime.executable.thunks import (
    CaseThunk,
    CopyThunk,
    KernelThunk,
    LibraryThunk,
    RepeatThunk,
    Thunk,
    WhileThunk,
)


@dataclass(frozen=True, repr=False)
class Recording:
    """Its allocations are numbered: each operand, each result, then the workspace."""

    kernels: tuple[LoaderSpec, ...]
    thunks: tuple[Thunk, ...]

    def __repr__(self) -> str:
        return f"<{len(self.thunks)} thunks>"

    def replay(self, table: KernelTable, places: Sequence[Slice]) -> tuple[Thunk, ...]:
        """The thunks, with each allocation at its place."""

        def at(part: Slice) -> Slice:
            return places[part.allocation].part(part.offset, part.size)

        def sequence(thunks: Sequence[Thunk]) -> tuple[Thunk, ...]:
            return tuple(map(moved, thunks))

        def moved(thunk: Thunk) -> Thunk:
            match thunk:
                case KernelThunk(kernel, spec):
                    number = table.number(self.kernels[kernel], lambda: spec.name)
                    return table.thunk(number, replace(spec, buffers=tuple(map(at, spec.buffers))))
                case CopyThunk(source, destination):
                    return CopyThunk(at(source), at(destination))
                case LibraryThunk(call, operands, results, workspace):
                    return LibraryThunk(
                        call, tuple(map(at, operands)), tuple(map(at, results)), workspace and at(workspace)
                    )
                case RepeatThunk(count, body):
                    return RepeatThunk(count, sequence(body))
                case WhileThunk(condition, predicate, body):
                    return WhileThunk(sequence(condition), at(predicate), sequence(body))
                case CaseThunk(index, branches):
                    return CaseThunk(at(index), tuple(map(sequence, branches)))

        return sequence(self.thunks)
