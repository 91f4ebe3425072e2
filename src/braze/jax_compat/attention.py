"""`jax.nn.dot_product_attention(implementation="cudnn")`: its primitives, and its checks for CUDA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from braze.jax_compat import private_names
from braze.jax_compat.plugin import is_default

_FORWARD, _BACKWARD = "braze_attention", "braze_attention_gradient"
_LENGTH_FIRST = 0
"""JAX's number for the layout [batch, length, head, feature]."""
_CHECKS = {"check_cudnn_version": 91900, "check_compute_capability": True, "is_cuda_compute_capability_equal": False}
"""What JAX is told. Every device passes, since attention is decomposed wherever cuDNN cannot run it."""


class _Call:
    """What the two primitives share: ten operands, of which an empty one is absent, and their settings."""

    def __init__(self, operands: tuple[jax.Array, ...], settings: dict[str, Any]) -> None:
        *inputs, bias, query_lengths, key_lengths, offsets, _, page_table, _ = operands[:10]
        mask_type, window = settings["mask_type"].name, settings["sliding_window_length"]
        unsupported = {
            "dropout": settings["dropout_rate"],
            "packed sequences": offsets.size,
            "paged keys": page_table.size,
            "an ALiBi mask": mask_type == "ALIBI",
            "a score_mod": settings.get("score_mod") or settings.get("score_mod_jaxpr"),
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise NotImplementedError(f"Braze cannot run cuDNN attention with {feature}")

        self._swaps = settings["layout"] == _LENGTH_FIRST
        self.inputs = list(map(self.arranged, inputs))
        self._extras = [bias] if bias.size else []
        self._real_queries = None
        if "PADDING" in mask_type:
            queries, keys = (each.shape[2] for each in self.inputs[:2])
            self._real_queries = jnp.arange(queries)[:, None] < query_lengths[:, None, None, None]
            self._real_queries &= key_lengths[:, None, None, None] > 0
            self._extras.append(jnp.arange(keys) < key_lengths[:, None, None, None])
        self._attributes = {"scale": np.float64(settings["scale"]), "biased": bias.size > 0}
        self._attributes["masked"] = "PADDING" in mask_type
        if "CAUSAL" in mask_type or window:  # a window ends at the query, whatever the mask
            self._attributes["after"] = 0
        if window:
            self._attributes["before"] = window - 1

    def arranged(self, array: jax.Array) -> jax.Array:
        """Transposes between the caller's layout and [batch, head, length, feature], either way."""
        return array.swapaxes(1, 2) if self._swaps else array

    def without_padding(self, array: jax.Array) -> jax.Array:
        return array if self._real_queries is None else jnp.where(self._real_queries, array, 0)

    def __call__(self, target: str, results: list[Any], *more: jax.Array) -> Any:
        return jax.ffi.ffi_call(target, results)(*self.inputs, *self._extras, *more, **self._attributes)


def _forward(*operands: jax.Array, **settings: Any) -> list[jax.Array]:
    call = _Call(operands, settings)
    query, _, value = call.inputs
    rows = query.shape[:3]
    types = [jax.ShapeDtypeStruct((*rows, value.shape[3]), query.dtype), jax.ShapeDtypeStruct(rows, np.float32)]
    output, statistics = call(_FORWARD, types)
    output = call.arranged(call.without_padding(output))
    return [output, statistics] if settings["is_training"] else [output]


def _backward(*operands: jax.Array, **settings: Any) -> list[jax.Array]:
    call, bias = _Call(operands, settings), operands[3]
    statistics, output, cotangent = operands[10:13]
    shapes = [each.shape for each in call.inputs] + [bias.shape] * settings["variadic_args"][1]
    types = [jax.ShapeDtypeStruct(shape, output.dtype) for shape in shapes]
    gradients = call(
        _BACKWARD, types, call.arranged(output), statistics, call.without_padding(call.arranged(cotangent))
    )
    return [*map(call.arranged, gradients[:3]), *(gradient.astype(bias.dtype) for gradient in gradients[3:])]


def _answering(check: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    return lambda *arguments: answer if is_default() else check(*arguments)


def register_attention(platform: str) -> None:
    with private_names():
        from jax._src.cudnn import fused_attention_stablehlo as fused
        from jax._src.export import _export
        from jax._src.interpreters import mlir

        # Each has a wrapper whose own rule adds custom partitioning, which one device has no use for.
        for direction, function in (("fwd", _forward), ("bwd", _backward)):
            for suffix in ("", "_wrapper"):
                primitive = getattr(fused, f"_dot_product_attention_{direction}_p{suffix}")
                mlir.register_lowering(primitive, mlir.lower_fun(function), platform)
        for name, answer in _CHECKS.items():
            setattr(fused, name, _answering(getattr(fused, name), answer))
        _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update((_FORWARD, _BACKWARD))
