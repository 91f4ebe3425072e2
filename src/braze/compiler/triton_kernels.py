"""Compiles a Pallas kernel from Triton's IR, with Triton. Its cubin then joins the executable like any other."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.codegen.interface import Emitter
from braze.compiler.emitter_context import Composite, Context
from braze.errors import BrazeError
from braze.ir.foreign import ForeignCall, Numbers
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, WorkDimensions
from braze.runtime.executable.thunks import Thunk
from braze.runtime.target import WARP, Target


def _compile(bytecode: bytes, target: Target, options: dict[str, int]) -> Any:
    from braze.jax_compat.triton import triton_text

    try:
        import triton
        from triton.backends.compiler import GPUTarget
    except ImportError as error:
        raise BrazeError('A Pallas kernel for Triton needs its compiler: install "braze[pallas]"') from error
    with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:  # Triton takes IR only from a file
        file.write(triton_text(bytecode))
        file.flush()
        try:
            return triton.compile(file.name, GPUTarget("cuda", target.capability, WARP), options)
        except (RuntimeError, triton.TritonError) as error:
            raise BrazeError(f"Triton {triton.__version__} cannot compile a Pallas kernel: {error}") from error


class TritonEmitter(Emitter[Context]):
    def __init__(self, call: ForeignCall, composite: Composite) -> None:
        self._composite = composite
        self._settings: dict[str, Any] = {
            each.name: np.frombuffer(each.value.data, each.value.dtype).item()
            if isinstance(each.value, Numbers)
            else each.value
            for each in call.attributes
        }

    def emit(self, context: Context) -> Sequence[Thunk]:
        """After its arrays, a kernel takes memory for each of its groups, and for a profiler that is never on."""
        settings, composite = self._settings, self._composite
        options = {name: settings[name] for name in ("num_warps", "num_stages")}
        kernel = _compile(settings["ir"], context.target, options)
        made = kernel.metadata
        if made.shared > (most := context.target.max_scratch_bytes):
            raise BrazeError(f"The Pallas kernel {made.name} needs {made.shared} bytes of shared memory, of {most}")
        work = WorkDimensions.of([settings[f"grid_{axis}"] for axis in "xyz"], WARP * made.num_warps)
        buffers = [array.slice for array in composite.operands + composite.results]
        if made.global_scratch_size:
            buffers.append(context.temporary(made.global_scratch_size * work.group_count))
        unused = (0,) if made.global_scratch_size else (0, 0)
        read = frozenset(index for index, array in enumerate(composite.operands) if array not in composite.results)
        loader = LoaderSpec("cubin", kernel.asm["cubin"], made.name, len(buffers) + len(unused))
        spec = KernelSpec(made.name, work, tuple(buffers), read, unused, made.shared)
        return [context.thunk(context.number(loader, lambda: spec.name), spec)]
