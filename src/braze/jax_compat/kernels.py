"""The primitive that calls a user's kernel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from braze.errors import InvalidProgramError, UnsupportedError
from braze.ir.custom import KERNEL_CALL
from braze.ir.types import TensorType
from braze.jax_compat import private_names
from braze.runtime.executable.kernel_call import KernelCall

Types = tuple[TensorType, ...]


def _result_values(*operands: Any, call: KernelCall, results: Types) -> list[Any]:
    return [jax.core.ShapedArray(type.shape, type.dtype) for type in results]


def _lower(context: Any, *operands: Any, call: KernelCall, results: Types) -> Sequence[Any]:
    if not isinstance(call.kernel, str) and not call.kernel.is_savable:  # the program has only a token for it
        context.module_context.add_keepalive(call.kernel)
    return jax.ffi.ffi_lowering(KERNEL_CALL)(context, *operands, **call.attributes())


def _one_by_one(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, list[int]]:
    def launch(rows: list[Any]) -> Any:
        return _primitive.bind(*(whole if row is None else row for row, whole in zip(rows, operands)), **parameters)

    results = jax.lax.map(
        launch, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    )
    return results, [0] * len(results)


def _differentiate(*operands: Any, call: KernelCall, results: Types) -> None:
    name = call.kernel if isinstance(call.kernel, str) else call.kernel.entry
    raise UnsupportedError(f"a derivative of the kernel {name}: give it one with jax.custom_vjp or jax.custom_jvp")


with private_names():
    from jax._src import core, dispatch, source_info_util
    from jax._src.export import _export
    from jax._src.interpreters import ad, batching, mlir

    source_info_util.register_exclusion(f"{Path(__file__).parents[1]}/")  # a call is attributed to the user's line
    _primitive = core.Primitive(KERNEL_CALL)
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_result_values)
    dispatch.simple_impl(_primitive)
    mlir.register_lowering(_primitive, _lower)
    ad.primitive_jvps[_primitive] = _differentiate
    batching.primitive_batchers[_primitive] = _one_by_one
    _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(KERNEL_CALL)


def _type_of(like: Any) -> TensorType:
    if not hasattr(like, "shape") or not hasattr(like, "dtype") or isinstance(like, type):
        raise InvalidProgramError(f"A kernel's result is described by a shape and a dtype, which {like!r} lacks")
    if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
        raise InvalidProgramError(f"A kernel's result cannot be {like.dtype} unless jax_enable_x64 is set")
    return TensorType(tuple(like.shape), np.dtype(like.dtype))


def call_kernel(call: KernelCall, results: Any, operands: Sequence[Any]) -> Any:
    """`results` is any tree of things that have a shape and a dtype, and so is what this returns."""
    likes, tree = jax.tree.flatten(results)
    if not likes:
        raise InvalidProgramError("A kernel needs a result, or nothing would make it run")
    arrays = _primitive.bind(*map(jnp.asarray, operands), call=call, results=tuple(map(_type_of, likes)))
    return jax.tree.unflatten(tree, arrays)
