"""Turns thunks into steps: loaded kernels, planned library calls, and conditional nodes that hold more steps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from braze.devices.cuda.callbacks import mailbox_kernels
from braze.devices.cuda.callbacks.mailbox import Sites
from braze.devices.cuda.driver.gpu import Gpu
from braze.devices.cuda.driver.modules import Function, Modules
from braze.devices.cuda.graphs import support_kernels
from braze.devices.cuda.graphs.host_copy import HostCopy
from braze.devices.cuda.graphs.packed_launch import CooperativePackedLaunch, PackedLaunch
from braze.devices.cuda.libraries.dispatch import DirectPlan, Libraries, Plan
from braze.errors import InvalidProgramError
from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.sizes import round_up
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, KernelSpec, LoaderSpec, Slice
from braze.runtime.executable.thunks import (
    CaseThunk,
    CopyThunk,
    KernelThunk,
    LibraryThunk,
    RepeatThunk,
    Thunk,
    WhileThunk,
    accesses,
)
from braze.runtime.libraries.routines import initial_copies

CHUNK_NODES = 256
"""A counted loop is unrolled to about this size: a turn costs as much as seven nodes, but nodes take time to build."""
_COUNTER_BYTES = 8


@dataclass(eq=False, slots=True)
class _Step:
    reads: Collection[Slice]
    writes: Collection[Slice]
    nodes: int
    """About how many graph nodes it makes."""


@dataclass(eq=False, slots=True)
class KernelStep(_Step):
    function: Function
    spec: KernelSpec
    early: bool
    """Whether it may start before the kernels that it depends on have ended."""


@dataclass(eq=False, slots=True)
class LibraryStep(_Step):
    plan: Plan
    buffers: tuple[Slice, ...]
    workspace: Slice | None

    def enqueue(self, table: Sequence[int], stream: int) -> None:
        """`table` has the address of each allocation."""
        workspace = table[self.workspace.allocation] + self.workspace.offset if self.workspace else 0
        self.plan.enqueue([table[part.allocation] + part.offset for part in self.buffers], workspace, stream)


@dataclass(eq=False, slots=True)
class ConditionalStep(_Step):
    kind: Literal["WHILE", "SWITCH"]
    enter: KernelStep
    """Sets the condition before the node."""
    bodies: list[list[Step]]
    again: KernelStep | None
    """Sets it at the end of a loop's body."""
    inner: list[Step]
    """Every step inside it, once for each node."""


@dataclass(eq=False, slots=True)
class DrivenStep(_Step):
    """A loop or a branch that the host runs, because no graph can hold one of its steps."""

    kind: Literal["WHILE", "SWITCH"]
    control: Slice | int
    """The predicate, the index, or the number of iterations."""
    bodies: list[list[Step]]


@dataclass(eq=False, slots=True)
class CollectiveStep(_Step):
    """The host enqueues it between graphs, together with the threads of the other devices."""

    collective: Collective
    buffers: tuple[Slice, ...]


Step = KernelStep | LibraryStep | ConditionalStep | DrivenStep | CollectiveStep


def is_capturable(step: Step) -> bool:
    is_direct = isinstance(step, LibraryStep) and isinstance(step.plan, DirectPlan)
    return not (is_direct or isinstance(step, DrivenStep | CollectiveStep))


def is_cooperative(step: Step) -> bool:
    if isinstance(step, ConditionalStep):
        return any(map(is_cooperative, set(step.inner)))
    return isinstance(step, KernelStep) and step.spec.cooperative


def _nodes(steps: Sequence[Step]) -> int:
    return sum(step.nodes for step in steps)


class Lowering:
    """The steps of one executable. A step that is unrolled appears several times."""

    def __init__(
        self, executable: Executable, gpu: Gpu, modules: Modules, libraries: Libraries, sites: Sites | None
    ) -> None:
        self.sites = sites
        self._executable, self._gpu, self._modules, self._libraries = executable, gpu, modules, libraries
        self.private_bytes = len(executable.constants)
        """The size of the constants' allocation, which the counters of loops extend."""
        self.arena_bytes = executable.arena_bytes
        """The arena's size, with room for the workspaces whose size only a library can tell."""
        self.steps = self._sequence(executable.thunks)

    def _sequence(self, thunks: Sequence[Thunk]) -> list[Step]:
        return [step for thunk in thunks for step in self._lower(thunk)]

    def _lower(self, thunk: Thunk) -> list[Step]:
        match thunk:
            case KernelThunk(spec=spec):
                self._check(*spec.buffers)
                kernel = self._executable.kernels[thunk.kernel]
                steps: list[Step] = [self._launch(kernel, spec)] if spec.work.group_count else []
                # A graph cannot be stopped, and the results of a callback that failed could make a loop endless.
                return self._case(self.sites.failed, [steps, []]) if self.sites and spec.unbounded else steps
            case CopyThunk():
                return self._copy(thunk.source, thunk.destination)
            case LibraryThunk(Callback() as callback) if self.sites:
                return self._callback(self.sites, callback, thunk)
            case LibraryThunk(Collective() as collective, operands, results):
                self._check(*operands, *results)
                return [CollectiveStep(operands, results, 1, collective, operands + results)]
            case LibraryThunk():
                call = self._library(thunk)
                return [*(step for pair in initial_copies(thunk) for step in self._copy(*pair)), call]
            case RepeatThunk():
                return self._repeat(thunk.count, self._sequence(thunk.body)) if thunk.count > 0 else []
            case WhileThunk():
                self._check(thunk.predicate)
                condition = self._sequence(thunk.condition)
                if self.sites:
                    condition.append(self._support(mailbox_kernels.veto(self.sites.failed, thunk.predicate)))
                return condition + self._while(thunk.predicate, self._sequence(thunk.body) + condition)
            case CaseThunk():
                self._check(thunk.index)
                return self._case(thunk.index, [self._sequence(branch) for branch in thunk.branches])

    def _check(self, *parts: Slice) -> None:
        for part in parts:
            if not self._executable.holds(part):
                raise InvalidProgramError(f"{self._executable.name} uses {part}, which is outside its allocations")

    def _launch(self, loader: LoaderSpec, spec: KernelSpec) -> Step:
        if loader.packing is None:
            return self._kernel(loader, spec)
        launch = CooperativePackedLaunch if spec.cooperative else PackedLaunch
        plan = launch(self._modules.function(loader, spec), loader.packing, spec)
        return LibraryStep(spec.arguments, spec.results, 1, plan, spec.buffers, None)

    def _kernel(self, loader: LoaderSpec, spec: KernelSpec, resident: bool = False) -> KernelStep:
        function = self._modules.function(loader, spec, resident)
        early = loader.awaits_producers and self._gpu.target.has_dependent_launch and not spec.cooperative
        return KernelStep(spec.arguments, spec.results, 1, function, spec, early)

    def _support(self, launch: support_kernels.Launch) -> KernelStep:
        return self._kernel(*launch, resident=True)

    def _copy(self, source: Slice, destination: Slice) -> list[Step]:
        self._check(source, destination)
        if source.size != destination.size:
            raise InvalidProgramError(f"{self._executable.name} copies {source} to {destination}, of another size")
        if not source.size:
            return []
        if any(self._executable.is_on_host(part.allocation) for part in (source, destination)):
            return [LibraryStep({source}, {destination}, 1, HostCopy(source.size), (source, destination), None)]
        return [self._support(support_kernels.copy(source, destination, self._gpu.target.has_dependent_launch))]

    def _callback(self, sites: Sites, callback: Callback, thunk: LibraryThunk) -> list[Step]:
        self._check(*thunk.operands, *thunk.results)
        before, after = (list[Step](map(self._support, launches)) for launches in sites.launches(callback, thunk))
        if self._gpu.target.has_watchdog:  # one kernel after another takes over the wait
            before += self._while(sites.waiting, [self._support(sites.keep_waiting)])
        return before + after

    def _library(self, thunk: LibraryThunk) -> LibraryStep:
        self._check(*thunk.operands, *thunk.results, *filter(None, [thunk.workspace]))
        plan = self._libraries.plan(thunk)
        # Calls that are offered the same workspace need not wait for each other if they leave it alone.
        used = self._workspace(thunk.workspace, plan.workspace_bytes) if plan.workspace_bytes else None
        return LibraryStep(*accesses(replace(thunk, workspace=used)), 1, plan, thunk.operands + thunk.results, used)

    def _workspace(self, offered: Slice | None, size: int) -> Slice:
        if offered and offered.size >= size:
            return replace(offered, size=size)
        start = round_up(self._executable.arena_bytes, ALIGNMENT)
        self.arena_bytes = max(self.arena_bytes, start + size)
        return Slice(self._executable.arena_allocation, start, size)

    def _driven(self, kind: Literal["WHILE", "SWITCH"], control: Slice | int, *bodies: list[Step]) -> list[Step]:
        """Nothing, if the bodies fit in a conditional node. It lists no accesses, since the host keeps the order."""
        steps = {step for body in bodies for step in body}
        fits = all(map(is_capturable, steps)) and not (self._gpu.uses_mps and any(map(is_cooperative, steps)))
        return [] if fits else [DrivenStep((), (), 0, kind, control, list(bodies))]

    def _while(self, predicate: Slice, body: list[Step]) -> list[Step]:
        test = self._support(support_kernels.read_predicate(predicate))
        return self._driven("WHILE", predicate, body) or [_conditional("WHILE", test, [body], test)]

    def _repeat(self, count: int, body: list[Step]) -> list[Step]:
        if not body:
            return []
        if driven := self._driven("WHILE", count, body):
            return driven
        most = max(1, CHUNK_NODES // _nodes(body))
        if count < 2 * most:
            return body * count
        # The iterations that do not fill a chunk are unrolled after the loop, so prefer a chunk that leaves few.
        length = min(range(most, most // 2, -1), key=lambda length: count % length)
        chunks, rest = divmod(count, length)
        offset = round_up(self.private_bytes, _COUNTER_BYTES)
        self.private_bytes = offset + _COUNTER_BYTES
        counter = Slice(self._executable.constants_allocation, offset, _COUNTER_BYTES)
        start = self._support(support_kernels.start_count(counter, chunks))
        count_down = self._support(support_kernels.count_down(counter))
        return [_conditional("WHILE", start, [body * length], count_down), *body * rest]

    def _case(self, index: Slice, branches: list[list[Step]]) -> list[Step]:
        if not any(branches):
            return []
        if len(branches) == 1:
            return branches[0]
        if driven := self._driven("SWITCH", index, *branches):
            return driven
        select = self._support(support_kernels.select_branch(index, len(branches)))
        bodies = [branch or [self._support(support_kernels.nothing())] for branch in branches]
        return [_conditional("SWITCH", select, bodies, None)]


def _conditional(
    kind: Literal["WHILE", "SWITCH"], enter: KernelStep, bodies: list[list[Step]], again: KernelStep | None
) -> ConditionalStep:
    inner = [enter, *(step for body in bodies for step in body), *filter(None, [again])]
    reads = {part for step in set(inner) for part in step.reads}
    writes = {part for step in set(inner) for part in step.writes}
    return ConditionalStep(reads, writes, 1 + _nodes(inner), kind, enter, bodies, again, inner)
