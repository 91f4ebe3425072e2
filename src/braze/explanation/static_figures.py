"""The figures of each step that are known without running it."""

import re
from collections.abc import Callable, Sequence
from typing import Any, cast

from braze.codegen.tile import ir
from braze.compiler.pipeline import Compilation
from braze.explanation import work
from braze.explanation.report import Read, Step
from braze.explanation.rows import Row
from braze.ir import ops
from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.foreign import ForeignCall
from braze.ir.linalg import Linalg
from braze.ir.source import Source
from braze.ir.types import F32, F64
from braze.plan.contractions.step import ContractionStep
from braze.plan.fusion.recompute import is_literal
from braze.plan.kernels.records import RecordStep
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.buffers import Copy, Placed
from braze.plan.schedules.schedule import Scope
from braze.plan.steps import CallStep, KernelStep
from braze.runtime.executable.thunks import KernelThunk, LibraryThunk, leaves
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.contraction import Contraction
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.libraries.transfer import Transfer

_ENTRY = re.compile(
    r"^(?:\.visible )?\.entry (\w+)\(.*?(?=^\.(?:visible|entry|func|weak)\b|\Z)", re.MULTILINE | re.DOTALL
)
_SCOPE_NAMES = dict(zip(Scope, ("item", "warp", "group", "cluster", "grid"), strict=True))
_CALL_NAMES: dict[type, Callable[[Any], str]] = {
    Contraction: lambda call: _product_name(*call.shape, call.depth),
    Conv: lambda call: "convolution" if call.unknown == "output" else f"convolution's {call.unknown} gradient",
    ForeignCall: lambda call: call.target,
    Linalg: lambda call: call.routine,
    Matmul: lambda call: _product_name(call.batch, call.d.rows, call.d.columns, call.a.columns),
    Transfer: lambda call: "copy to host" if call.to_host else "copy from host",
    Sdpa: lambda call: "attention's gradient" if call.is_backward else "attention",
}


def _product_name(batch: int, *sizes: int) -> str:
    return "matmul " + "x".join(map(str, (batch, *sizes) if batch > 1 else sizes))


def call_name(call: object, default: str) -> str:
    return _CALL_NAMES[type(call)](call) if type(call) in _CALL_NAMES else default


class Describer:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        sources = map(bytes.decode, {kernel.ptx for kernel in compilation.executable.kernels})
        self._entries = {found[1]: found[0] for ptx in sources for found in _ENTRY.finditer(ptx)}

    def describe(self, row: Row) -> Step:
        step = Step(row.number, "copy", "copy", row.depth)
        step.reads = [Read(producer.number, str(buffer.type)) for producer, buffer in row.producers.items()]
        step.bytes = sum(map(work.thunk_bytes, leaves(row.thunks)))
        if isinstance(row.action, Copy):
            step.outputs = [str(row.action.destination.type)]
            return step
        planned = row.action.step
        step.sources = _lines(_sources(row))
        step.outputs = [str(value.type) for value in planned.writes if value in row.action.buffers]
        if isinstance(planned, CallStep):
            step.kind, step.name = "kernel", planned.node.op.name
        match row.thunks:
            case _ if row.is_control:
                _describe_control(step, row.action)
            case _ if row.action is not row.launch[0]:
                step.kind, step.name = "twin", "(same launch)"
                step.detail = "It runs in the launch above, beside the others there"
            case [KernelThunk() as thunk]:
                self._describe_kernel(step, row.launch, thunk)
            case [LibraryThunk() as thunk]:
                _describe_call(step, thunk)
            case _:
                step.detail = f"{len(row.thunks)} thunks from an emitter of the user's"
        return step

    def _describe_kernel(self, step: Step, members: Sequence[Placed], thunk: KernelThunk) -> None:
        spec, planned = thunk.spec, members[0].step
        step.kind, step.name = "kernel", spec.name
        step.detail = f"{spec.work.group_count:,} groups of {spec.work.item_count}"
        step.detail += f", {spec.scratch_bytes:,} bytes of scratch" * bool(spec.scratch_bytes)
        loader = self._compilation.executable.kernels[thunk.kernel]
        step.registers, step.spilled_bytes = loader.registers, loader.spill_bytes
        step.ptx = self._entries.get(loader.entry, "")
        _, kernel = self._compilation.emitter.kernels[thunk.kernel]
        if not isinstance(kernel, ir.TileKernel):
            return
        instructions = list(ir.walk(kernel.body))
        scopes = [planned.team.scope] if isinstance(planned, TeamStep) else map(_scope, instructions)
        step.scope, step.ir = _SCOPE_NAMES[max(scopes, default=Scope.THREAD)], kernel.text
        if isinstance(planned, ContractionStep):
            step.bytes, step.operations, step.unit = work.contraction_work(planned)
        joined = [cast(KernelStep, member.step) for member in members]
        if isinstance(planned, KernelStep):
            step.bytes = sum(map(work.kernel_bytes, joined))
        if isinstance(planned, KernelStep | RecordStep):
            step.operations = sum(map(work.kernel_operations, joined))
            widest = F64 if any(value.dtype == F64 for value in planned.writes) else F32
            step.unit = work.unit_for(widest, False)


def _sources(row: Row) -> set[Source]:
    """The user's own, or else those of the loop or branch around the step, or else a library's."""
    nodes = work.nodes_of(row.step)[: 1 if row.is_control else None] if row.step else []
    # A literal is shared by all that use it, and has the line of the first. So it counts only if it is alone.
    found = {node.source for node in [node for node in nodes if not all(map(is_literal, node.operands))] or nodes}
    around = _sources(row.parent) if row.parent else set()
    return {each for each in found if each.is_own} or {each for each in around if each.is_own} or found


def _lines(sources: set[Source]) -> list[str]:
    lines = {source.line.rpartition(":")[::2] for source in sources if source.line}
    return [f"{file}:{line}" for file, line in sorted(lines, key=lambda at: (at[0], int(at[1])))]


def _scope(instruction: ir.Instruction) -> Scope:
    if isinstance(instruction.op, ir.Barrier):
        return instruction.op.scope
    return Scope.WARP if isinstance(instruction.op, ir.Shuffle | ir.Ballot) else Scope.THREAD


def _describe_control(step: Step, placed: Placed) -> None:
    assert isinstance(placed.step, CallStep)
    if not isinstance(op := placed.step.node.op, ops.While):
        step.kind, step.name = "branch", f"one of {len(placed.bodies)} branches"
        step.detail = f"They have {', '.join(str(len(body)) for body in placed.bodies)} steps"
    elif placed.repeats is None:
        step.kind, step.name, tests = "loop", "while", len(placed.bodies[0])
        step.detail = f"The first {tests} steps are its test" if tests else "Its test comes before it and ends its body"
    else:
        step.kind, step.name = "loop", f"repeat {placed.repeats:,} times"
        step.detail = "Its body holds two iterations" * (placed.repeats != op.trip_count)


def _describe_call(step: Step, thunk: LibraryThunk) -> None:
    call = thunk.call
    step.kind, step.detail = "callback" if isinstance(call, Callback) else "library", str(call)
    if count := work.LIBRARY_ARITHMETIC.get(type(call)):
        step.operations, step.unit = count(call)
    if isinstance(call, Collective):
        step.kind, step.bytes = "collective", call.received_bytes
    step.name = call_name(call, step.name)
