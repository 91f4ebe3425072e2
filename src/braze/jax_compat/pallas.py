"""Lowers Pallas kernels: as for `cuda` on a real GPU, and on the other devices to the loops that interpret them."""

from typing import Any

from braze.errors import UnsupportedError
from braze.jax_compat import private_names
from braze.jax_compat.identity import has_real_gpu
from braze.jax_compat.plugin import is_braze

PALLAS_PRIMITIVES = ("pallas_call", "mpmd_map")


def _interpreting_rule(primitive: str, general: Any) -> Any:
    """The general rule of `mpmd_map` refuses a platform that it does not know, even to interpret."""
    if primitive == "pallas_call":
        return general
    with private_names():
        from jax._src.pallas.mpmd import _mpmd_map_fallback_lowering

    return _mpmd_map_fallback_lowering


def lower_pallas(general: Any, source: str, context: Any, /, *operands: Any, **parameters: Any) -> Any:
    """`general` is JAX's rule. A program that is lowered while another backend is in use is for a real GPU."""
    module, interpret = context.module_context, _interpreting_rule(context.primitive.name, general)
    if parameters["interpret"]:
        return interpret(context, *operands, **parameters)
    if module.backend is None or not is_braze(module.backend) or has_real_gpu(module.backend):
        as_cuda = context.replace(module_context=module.replace(platforms=("cuda",), backend=None), platforms=None)
        return general(as_cuda, *operands, **parameters)
    try:
        return interpret(context, *operands, **parameters | {"interpret": True})
    except Exception as error:  # Pallas fails in many ways on what only a GPU has, such as barriers
        kernel = " ".join(filter(None, ["the Pallas kernel", parameters.get("name")]))
        remedy = "Pallas cannot turn it into loops. For Mosaic GPU, try `interpret=plgpu.InterpretGPUParams()`"
        raise UnsupportedError(f"{kernel} on a device other than cuda: {remedy}", source) from error
