"""The units of work in an executable. A sequence of thunks behaves as if run in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.foreign import ForeignCall
from braze.ir.linalg import Fft, Linalg
from braze.runtime.executable.kernel import KernelSpec, Slice
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.contraction import Contraction
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.libraries.row_sort import RowSort
from braze.runtime.libraries.transfer import Transfer

LibraryCall = (
    Callback | Collective | Contraction | Conv | Fft | ForeignCall | Linalg | Matmul | RowSort | Sdpa | Transfer
)
"""A descriptor, which a device resolves when it loads the executable."""


@dataclass(frozen=True, slots=True)
class KernelThunk:
    kernel: int
    """A position in the executable's `kernels`."""
    spec: KernelSpec


@dataclass(frozen=True, slots=True)
class CopyThunk:
    """Copies between two slices of one size that do not overlap."""

    source: Slice
    destination: Slice


@dataclass(frozen=True, slots=True)
class LibraryThunk:
    """An operand may start at any multiple of its element size, since it can be part of an array."""

    call: LibraryCall
    operands: tuple[Slice, ...]
    results: tuple[Slice, ...]
    workspace: Slice | None = None


@dataclass(frozen=True, slots=True)
class RepeatThunk:
    """Runs `body` a known number of times."""

    count: int
    body: tuple[Thunk, ...]


@dataclass(frozen=True, slots=True)
class WhileThunk:
    """Runs `condition`, stops if the byte in `predicate` is zero, runs `body`, and starts again."""

    condition: tuple[Thunk, ...]
    predicate: Slice
    body: tuple[Thunk, ...]


@dataclass(frozen=True, slots=True)
class CaseThunk:
    """Runs the branch that the int32 in `index` names, or the last if it is out of range."""

    index: Slice
    branches: tuple[tuple[Thunk, ...], ...]


Thunk = KernelThunk | CopyThunk | LibraryThunk | RepeatThunk | WhileThunk | CaseThunk


def sequences(thunk: Thunk) -> tuple[tuple[Thunk, ...], ...]:
    """The sequences directly inside `thunk`."""
    match thunk:
        case RepeatThunk():
            return (thunk.body,)
        case WhileThunk():
            return thunk.condition, thunk.body
        case CaseThunk():
            return thunk.branches
    return ()


def with_sequences(thunk: Thunk, change: Callable[[Sequence[Thunk]], tuple[Thunk, ...]]) -> Thunk:
    """A loop or a branch, with each of its sequences changed in turn."""
    match thunk:
        case RepeatThunk():
            return replace(thunk, body=change(thunk.body))
        case WhileThunk():
            return replace(thunk, condition=change(thunk.condition), body=change(thunk.body))
        case CaseThunk():
            return replace(thunk, branches=tuple(map(change, thunk.branches)))
    return thunk


def leaves(thunks: Sequence[Thunk]) -> Iterator[KernelThunk | CopyThunk | LibraryThunk]:
    """All the thunks but loops and branches, in order."""
    for thunk in thunks:
        if isinstance(thunk, KernelThunk | CopyThunk | LibraryThunk):
            yield thunk
        for sequence in sequences(thunk):
            yield from leaves(sequence)


def foreign_calls(thunks: Sequence[Thunk]) -> Iterator[ForeignCall]:
    calls = (thunk.call for thunk in leaves(thunks) if isinstance(thunk, LibraryThunk))
    return (call for call in calls if isinstance(call, ForeignCall))


def collectives_in(thunks: Sequence[Thunk]) -> list[Collective]:
    return [
        each.call for each in leaves(thunks) if isinstance(each, LibraryThunk) and isinstance(each.call, Collective)
    ]


def accesses(thunk: Thunk) -> tuple[set[Slice], set[Slice]]:
    """The slices that `thunk` reads, and those that it writes (and may read too)."""
    reads: set[Slice] = set()
    writes: set[Slice] = set()
    match thunk:
        case KernelThunk():
            return set(thunk.spec.arguments), set(thunk.spec.results)
        case CopyThunk():
            return {thunk.source}, {thunk.destination}
        case LibraryThunk():
            return set(thunk.operands), {*thunk.results, *filter(None, [thunk.workspace])}
        case WhileThunk():
            reads.add(thunk.predicate)
        case CaseThunk():
            reads.add(thunk.index)
    for sequence in sequences(thunk):
        for inner_reads, inner_writes in map(accesses, sequence):
            reads |= inner_reads
            writes |= inner_writes
    return reads, writes
