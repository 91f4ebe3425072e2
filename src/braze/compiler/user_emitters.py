"""Runs users' emitters, before any pass: what they decline is then optimised like the rest of the program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from braze.codegen.interface import Emitter
from braze.codegen.names import Names
from braze.codegen.relocatable_thunks import Recording
from braze.compiler.emitter_context import Composite, Context, composite_of, record
from braze.compiler.triton.jax_triton import JaxTritonEmitter
from braze.compiler.triton.pallas import PallasTritonEmitter
from braze.errors import BrazeError, InvalidProgramError, UnsupportedError
from braze.frontend import read_module
from braze.frontend.importer import inline_canonical
from braze.ir.build import as_unpacked, from_unpacked
from braze.ir.custom import Custom, Emitted
from braze.ir.foreign import GPU_KERNELS, JAX_TRITON, TRITON, ForeignCall
from braze.ir.graph import Graph, Node, Op, Value, make, rewrite
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import unpacked_type
from braze.runtime.executable.file_format import serialise
from braze.runtime.executable.kernel import Contract, WorkDimensions
from braze.runtime.executable.kernel_call import KernelCall, unspelled
from braze.runtime.executable.thunks import LibraryThunk, Thunk
from braze.runtime.registry import EMITTERS, find_kernel
from braze.runtime.target import Target


class _KernelCallEmitter(Emitter[Context]):
    def __init__(self, call: KernelCall, composite: Composite) -> None:
        self._call, self._composite = call, composite

    def emit(self, context: Context) -> Sequence[Thunk]:
        call, composite = self._call, self._composite
        loader = find_kernel(call.kernel, context.target) if isinstance(call.kernel, str) else call.kernel
        needs = loader.contract or Contract(context.target.device)
        items = call.items or needs.items or (None if context.target.is_gpu else (1, 1, 1))
        if not items:
            raise InvalidProgramError(f"{loader.entry} does not say how many items a group has, so give `items`")
        cluster = call.cluster or needs.cluster or (1, 1, 1)
        groups = call.groups or (round_up(ceil_div(call.cover or 0, items[0]), cluster[0]), 1, 1)
        launch = context.launch(
            loader,
            WorkDimensions(groups, items, cluster),
            [operand.slice for operand in composite.operands if operand not in composite.results],
            [result.slice for result in composite.results],
            [unspelled(*scalar) for scalar in call.scalars],
            scratch_bytes=needs.scratch_bytes if call.scratch_bytes is None else call.scratch_bytes,
            cooperative=call.cooperative or needs.cooperative,
        )
        return [launch]


class _ForeignEmitter(Emitter[Context]):
    def __init__(self, call: ForeignCall, composite: Composite) -> None:
        self._call, self._composite = call, composite

    def emit(self, context: Context) -> Sequence[Thunk]:
        arrays = self._composite.operands, self._composite.results
        operands, results = (tuple(array.slice for array in each) for each in arrays)
        return [LibraryThunk(self._call, operands, results)]


_FOREIGN_EMITTERS: dict[str, Callable[[ForeignCall, Composite], Emitter[Context]]] = {
    JAX_TRITON: JaxTritonEmitter,
    TRITON: PallasTritonEmitter,
}


def _on_unpacked(emitted: Emitted, operands: Sequence[Value]) -> list[Value]:
    """Users' kernels take a byte for each element of a packed type."""
    results = make(replace(emitted, results=tuple(map(unpacked_type, emitted.results))), *map(as_unpacked, operands))
    return [from_unpacked(result, type.dtype) for result, type in zip(results, emitted.results)]


class Emissions:
    """The emissions of one program. Uses of a composite with equal types and attributes share one."""

    def __init__(self, target: Target) -> None:
        self._target, self._names = target, Names()
        self.made: dict[Custom, Emitted | None] = {}

    def applied(self, graph: Graph) -> Graph:
        """The graph with no `Custom` left."""
        has_any = any(type(node.op) is Custom for node in graph.all_nodes())
        return rewrite(graph, lambda _: self._rule) if has_any else graph

    def _rule(self, node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        if not isinstance(op, Custom):
            return make(op, *operands)
        if op not in self.made:
            try:
                self.made[op] = self._emit(op)
            except BrazeError as error:
                error.args = (f"{error} (at {node.source})",) if node.source else error.args
                raise
        if emitted := self.made[op]:
            return make(emitted, *operands) if op.foreign else _on_unpacked(emitted, operands)
        assert op.decomposition
        return inline_canonical(self.applied(op.decomposition), operands)

    def _emit(self, op: Custom) -> Emitted | None:
        if op.foreign:
            if op.label in GPU_KERNELS and self._target.device != "cuda":
                raise UnsupportedError(f"a Mosaic or Triton kernel on {self._target.device}")
            composite = composite_of(op, op.aliases, self._target)
            calling = _FOREIGN_EMITTERS.get(op.label, _ForeignEmitter)(op.foreign, composite)
            return replace(record(calling, composite, self._names), has_side_effect=op.has_effect)
        if not op.decomposition:
            call = KernelCall.from_attributes(op.attributes)
            composite = composite_of(op, call.aliases, self._target)
            return record(_KernelCallEmitter(call, composite), composite, self._names)
        if not (entry := EMITTERS.find(op.label, self._target.device)):
            return None
        composite = composite_of(op, entry.aliases, self._target)
        emitter = entry.factory(composite)
        if emitter is not None and not isinstance(emitter, Emitter):
            raise InvalidProgramError(
                f"What is registered for {op.label} must give an Emitter or None, not {emitter!r}"
            )
        return None if emitter is None else record(emitter, composite, self._names)


def emitted_contents(source: bytes | str, target: Target) -> list[bytes]:
    """All that users' emitters decide for a program. Their Python code would make no sound key: it may read anything.

    What cannot be saved is left out, since no executable that holds it is ever kept.
    """

    def contents(emitted: Emitted) -> bytes:
        recording = cast(Recording, emitted.recording)
        kernels = tuple(kernel if kernel.is_savable else None for kernel in recording.kernels)
        return serialise((emitted.label, emitted.aliases, emitted.workspace_bytes, kernels, recording.thunks))

    emissions = Emissions(target)
    emissions.applied(read_module(source).graph)
    return [contents(emitted) if emitted else op.label.encode() for op, emitted in emissions.made.items()]
