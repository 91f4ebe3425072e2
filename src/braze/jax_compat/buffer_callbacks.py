"""Lowers `jax.experimental.buffer_callback`, whose own rule needs XLA to hold the function."""

from typing import Any

import jax

from braze.errors import UnsupportedError
from braze.ir.foreign import BUFFER_CALLBACK
from braze.ir.types import BOOL, bit_width
from braze.jax_compat import private_names
from braze.runtime.foreign.buffer_callbacks import Buffer, token_for

with private_names():
    from jax._src.buffer_callback import ExecutionStage, buffer_callback_p
    from jax.interpreters import mlir


class ExecutionContext:
    stage = ExecutionStage.EXECUTE

    def __init__(self, stream: int | None) -> None:
        self._stream = stream

    @property
    def stream(self) -> int:
        if self._stream is None:
            raise jax.errors.JaxRuntimeError("XLA FFI GPU context is not available: this device has no CUDA stream")
        return self._stream


def _lower(context: Any, *operands: Any, callback: Any, in_tree: Any, out_tree: Any, **options: Any) -> Any:
    def function(stream: int | None, buffers: list[Buffer]) -> None:
        arguments, named = in_tree.unflatten(buffers[: in_tree.num_leaves])
        results = out_tree.unflatten(buffers[in_tree.num_leaves :])
        if callback(ExecutionContext(stream), results, *arguments, **named) is not None:
            raise ValueError("A buffer callback must write its results in place, and return nothing")

    for dtype in (each.dtype for each in (*context.avals_in, *context.avals_out)):
        if dtype != BOOL and bit_width(dtype) < 8:
            raise UnsupportedError(f"a buffer callback on an array of {dtype}")
    context.module_context.add_keepalive(function)
    aliases, has_side_effect = dict(options["input_output_aliases"]), options["has_side_effect"]
    rule = jax.ffi.ffi_lowering(BUFFER_CALLBACK, has_side_effect=has_side_effect, operand_output_aliases=aliases)
    return rule(context, *operands, function=token_for(function), capturable=options["command_buffer_compatible"])


def register_buffer_callbacks(platform: str) -> None:
    mlir.register_lowering(buffer_callback_p, _lower, platform)
