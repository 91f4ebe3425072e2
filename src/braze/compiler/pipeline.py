"""From a program to an executable, one layer after another."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from braze.codegen.assembly import KernelCache, assemble_kernels
from braze.codegen.scopes import leaf_scopes
from braze.codegen.thunks import ThunkEmitter
from braze.codegen.tile.ir import TileKernel
from braze.codegen.tile.verify import kernel_faults
from braze.compiler.optimiser import optimise
from braze.compiler.options import Options, verifies
from braze.compiler.python_settings import tuned_for_compiling
from braze.compiler.spills import Spills, spills_much
from braze.devices.cuda.toolchain import RegisterSpillError, prepare_to_assemble
from braze.frontend import read_module
from braze.ir.flops import count_arithmetic
from braze.ir.graph import Graph, Module
from braze.ir.interning import one_program
from braze.passes.memory_budget import within_memory_rule
from braze.plan.kernels.horizontal import fuse_horizontally
from braze.plan.memory.arena import pack_arena, pack_constants
from braze.plan.memory.buffers import Assignment
from braze.plan.planner import make_plan, scheduler_for
from braze.plan.schedules.scheduler import Scheduler
from braze.plan.schedules.spills import SpillScheduler
from braze.plan.verify import plan_faults
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, LoaderSpec
from braze.runtime.executable.thunks import Thunk
from braze.runtime.target import Target


@tuned_for_compiling()
def compile_source(source: bytes | str, target: Target, options: Options | None = None) -> Executable:
    """Compile StableHLO, as text or as bytecode."""
    return compile_module(read_module(source), target, options or Options.from_environment())


@dataclass(frozen=True)
class Compilation:
    """An executable, with what `explain` needs to know of how it was made."""

    executable: Executable
    graph: Graph
    assignment: Assignment
    emitter: ThunkEmitter


def compile_module(module: Module, target: Target, options: Options, cache: KernelCache | None = None) -> Executable:
    return compilation_of(module, target, options, cache).executable


def compilation_of(module: Module, target: Target, options: Options, cache: KernelCache | None = None) -> Compilation:
    """Regions that spill registers get a second, smaller plan, which is cancelled unless it halves the spill."""
    if target.device == "cuda":
        prepare_to_assemble(target.architecture)
    scheduler = scheduler_for(target, options.tuning)
    with one_program():
        planned = within_memory_rule(lambda cap: _plan(module, optimise(module.graph, target, options, cap), scheduler))
    first = _generate(module, planned, ThunkEmitter(target), cache)
    if not any(map(spills_much, first.executable.kernels)):
        return first
    spills = Spills(first.executable, first.emitter, cache)
    if spills.spilling:
        limit = spills.bytes_in(spills.spilling) // 2
        with suppress(RegisterSpillError):
            retry = _plan(module, planned.graph, SpillScheduler(scheduler, spills.spilling))
            second = _generate(module, retry, ThunkEmitter(target, first.emitter.generator), spills, limit)
            if Spills(second.executable, second.emitter, None).bytes_in(spills.spilling) <= limit:
                return second
    return first


@dataclass(frozen=True)
class _Planned:
    """A program whose steps and buffers are decided. Its executable has no thunks or kernels yet."""

    graph: Graph
    assignment: Assignment
    shell: Executable

    @property
    def arena_bytes(self) -> int:
        return self.shell.arena_bytes

    @property
    def peak_bytes(self) -> int:
        shell = self.shell
        reused = sum(shell.results[result].nbytes for result, _ in shell.aliases)
        interface = sum(type.nbytes for type in (*shell.parameters, *shell.results)) - reused
        return interface + len(shell.constants) + shell.arena_bytes


def _check(faults: Iterator[str], subject: str) -> None:
    if fault := next(faults, None):
        raise AssertionError(f"Braze has made a mistake in {subject}: {fault}")


def _plan(module: Module, graph: Graph, scheduler: Scheduler) -> _Planned:
    target, plan = scheduler.target, make_plan(graph, scheduler, module.aliases)
    assignment = Assignment(module, plan)
    shell = Executable(module.name, target, module.parameters, module.results, (), (), partitioning=module.partitioning)
    constants = pack_constants(assignment.constants, shell.constants_allocation)
    offloaded = [buffer.root for buffer in assignment.temporaries if buffer.on_host]
    host_bytes = pack_arena(list(dict.fromkeys(offloaded)), shell.host_arena_allocation)
    shell = replace(shell, host_arrays=module.host_arrays, host_arena_bytes=host_bytes, layouts=module.layouts)
    # Arrays that lie a power of two apart would compete for the same few sets of a processor's caches.
    arena_bytes = pack_arena(assignment.temporaries, shell.arena_allocation, ALIGNMENT * (1 if target.is_gpu else 3))
    if target.is_gpu and scheduler.tuning.fuse:
        assignment.actions = fuse_horizontally(assignment.actions, scheduler)
    if verifies():
        _check(plan_faults(plan, assignment), "the plan")
    shell = replace(shell, constants=constants, arena_bytes=arena_bytes, aliases=module.aliases, donated=module.donated)
    return _Planned(graph, assignment, shell)


def _generate(
    module: Module, planned: _Planned, emitter: ThunkEmitter, cache: KernelCache | None, spill_limit: int | None = None
) -> Compilation:
    target, assignment = planned.shell.target, planned.assignment
    thunks: list[Thunk] = []

    def emitted_kernels() -> Iterator[tuple[str, TileKernel | LoaderSpec]]:
        for name, kernel in emitter.prepare(assignment.actions):
            if isinstance(kernel, TileKernel) and verifies():
                _check(kernel_faults(kernel), name)
            yield name, kernel
        known = len(emitter.kernels)
        thunks.extend(emitter.emit(assignment.actions))
        yield from emitter.kernels[known:]  # those of users

    kernels = assemble_kernels(emitted_kernels(), target, cache, spill_limit)
    flops, transcendentals = count_arithmetic(module.graph)
    executable = replace(
        planned.shell, thunks=tuple(thunks), kernels=kernels, flops=flops, transcendentals=transcendentals
    )
    executable = replace(executable, scopes=tuple(leaf_scopes(thunks, emitter.actions)))
    return Compilation(executable, planned.graph, assignment, emitter)
