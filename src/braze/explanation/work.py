"""What one step does: the operations in it, and the bytes and arithmetic that it needs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from braze.explanation.report import Unit
from braze.ir import ops
from braze.ir.graph import Node
from braze.ir.linalg import Fft
from braze.ir.types import C128, F32, F64, DType
from braze.plan.contractions.step import ContractionStep
from braze.plan.fusion.recompute import INLINABLE
from braze.plan.fusion.stage import Stage, size_of
from braze.plan.fusion.strides import traffic
from braze.plan.kernels.records import RecordStep
from braze.plan.steps import KernelStep, Step, TiledStep
from braze.runtime.executable.thunks import LibraryThunk, Thunk, accesses
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.contraction import Contraction
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import Matmul


def _stage_nodes(stage: Stage) -> Iterator[Node]:
    """The stage's own node, and those that are inlined into it."""
    seen = {read.value for read in stage.reads}
    pending = [*stage.sources, *(stage.node.operands if isinstance(stage.node.op, ops.Reduce) else ())]
    if not isinstance(stage.node.op, INLINABLE):
        yield stage.node
    while pending:
        if (value := pending.pop()) not in seen and isinstance(value.op, INLINABLE):
            seen.add(value)
            pending += value.operands
            yield value.node


def parts_of(step: KernelStep) -> list[KernelStep]:
    return [*parts_of(step.prologue), step] if step.prologue else [step]


def _stages(step: KernelStep | TiledStep) -> list[Stage]:
    return step.stages if isinstance(step, TiledStep) else [stage for part in parts_of(step) for stage in part.stages]


def nodes_of(step: Step) -> list[Node]:
    if isinstance(step, KernelStep | TiledStep):
        return [node for stage in _stages(step) for node in _stage_nodes(stage)]
    return [step.node, *(node for graph in step.node.op.graphs for node in graph.all_nodes())]


def kernel_bytes(step: KernelStep) -> int:
    """The bytes that a kernel moves. Each element counts once, however often it is read."""
    touched = dict.fromkeys(step.reads, 0)
    for load in (load for part in parts_of(step) for load in part.region.loads if load.value in touched):
        touched[load.value] = min(touched[load.value] + traffic(load), load.value.type.nbytes)
    writes = ((stage, write) for stage in step.region.stages for write in stage.writes if write.value in step.stored)
    written = (traffic(write) if stage.is_partial_writer else write.value.type.nbytes for stage, write in writes)
    return sum(touched.values()) + sum(written)


def kernel_operations(step: KernelStep | RecordStep) -> int:
    def count(stage: Stage) -> int:
        domain = size_of(stage.axes)
        elementwise = (node for node in _stage_nodes(stage) if isinstance(node.op, ops.Elementwise))
        return domain * stage.is_reduction + sum(min(node.results[0].type.size, domain) for node in elementwise)

    return sum(map(count, _stages(step)))


def contraction_work(step: ContractionStep) -> tuple[int, int, Unit]:
    """The bytes that it moves, its arithmetic, and the unit that does that. Tiles that a sweep skips count too."""
    assert step.schedule
    work, touched = step.schedule.work, dict.fromkeys(step.reads, 0)
    for load in step.loads:
        touched[load.value] = min(touched[load.value] + traffic(load), load.value.type.nbytes)
    writes = {write for stage in step.stages for write in stage.writes if write.value in step.writes}
    parts = {write.value for stage in step.stages if stage.is_partial_writer for write in stage.writes}
    written = sum(traffic(write) if write.value in parts else write.value.type.nbytes for write in writes)
    operations = 2 * work.batch * work.rows * work.depth * sum(work.widths + work.transients)
    return sum(touched.values()) + written, operations, unit_for(step.node.operands[0].dtype, True)


def thunk_bytes(thunk: Thunk) -> int:
    if not isinstance(thunk, LibraryThunk):
        return sum(part.size for parts in accesses(thunk) for part in parts)
    if isinstance(call := thunk.call, Matmul):  # whose operands may be small parts of their slices
        layouts = call.buffer_layouts.values()
        return sum((call.batch if m.batch_stride else 1) * m.rows * m.columns * m.dtype.itemsize for m in layouts)
    if isinstance(call, Sdpa):
        return sum(min(math.prod(t.shape) * t.dtype.itemsize, t.span_bytes) for *_, t in call.parts)
    return sum(part.size for part in thunk.operands + thunk.results)


def unit_for(dtype: DType, on_tensor_cores: bool) -> Unit:
    if dtype in (F64, C128):
        return "float64"
    if not on_tensor_cores:
        return "float32"
    return "byte" if dtype.itemsize == 1 else "half" if dtype.itemsize == 2 else "tf32"


def _attention(call: Sdpa) -> tuple[int, Unit]:
    """Only the scores within the band count. The backward pass makes five products, and the forward pass two."""
    shapes = {part.role: part.tensor.shape for part in call.parts}
    (batch, heads, queries, features), keys = shapes["query"], shapes["key"][2]
    before, after = (queries + keys if limit is None else limit for limit in call.band)
    scores = sum(max(min(query + after + 1, keys) - max(query - before, 0), 0) for query in range(queries))
    return (10 if call.is_backward else 4) * batch * heads * scores * features, unit_for(call.dtype, True)


def _transform(call: Fft) -> tuple[int, Unit]:
    length = math.prod(call.lengths)
    operations = (2.5 if "R" in call.kind else 5) * math.prod(call.batch) * length * math.log2(length)
    return round(operations), unit_for(call.dtype, False)


LIBRARY_ARITHMETIC: dict[type, Callable[[Any], tuple[int, Unit]]] = {
    Contraction: lambda call: (2 * math.prod(call.shape) * call.depth, unit_for(call.dtype, False)),
    Conv: lambda call: (
        2 * math.prod(call.output) * math.prod(call.filter[1:]),
        unit_for(call.dtype, call.tf32 or call.dtype != F32),
    ),
    Fft: _transform,
    Matmul: lambda call: (
        2 * call.batch * call.d.rows * call.d.columns * call.a.columns,
        unit_for(call.a.dtype, call.compute == "tf32" or call.a.dtype != F32),
    ),
    Sdpa: _attention,
}
"""Counts a library call's arithmetic, by the type of its descriptor. Factorisations and solves are not counted."""
