"""Compiles a Pallas kernel from Triton's IR, with Triton."""

import tempfile
from collections.abc import Sequence
from typing import Any

from braze.codegen.interface import Emitter
from braze.compiler.emitter_context import Composite, Context
from braze.compiler.triton.launch import TritonKernel, launch
from braze.errors import BrazeError
from braze.ir.foreign import ForeignCall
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


class PallasTritonEmitter(Emitter[Context]):
    def __init__(self, call: ForeignCall, composite: Composite) -> None:
        self._call, self._composite = call, composite

    def emit(self, context: Context) -> Sequence[Thunk]:
        setting, composite = self._call.attribute, self._composite
        compiled = _compile(
            setting("ir"), context.target, {name: setting(name) for name in ("num_warps", "num_stages")}
        )
        made = compiled.metadata
        kernel = TritonKernel(made.name, compiled.asm["cubin"], made.num_warps, made.shared, made.global_scratch_size)
        arrays = [array.slice for array in composite.operands + composite.results]
        return [launch(context, composite, kernel, [setting(f"grid_{axis}") for axis in "xyz"], arrays)]
