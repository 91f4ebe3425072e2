"""Shows libraries a GPU, or on `host` a CPU, since those are the platforms that they have code for.

Only the names that Python code reads change. jaxlib and JAX's lowering still know the platform as `braze`, and so do
not reach for XLA's objects or lower to its library calls.
"""

from typing import Any

from braze.jax_compat import divert, private_names
from braze.jax_compat.plugin import GPU_NAMES, PLATFORM, is_braze, requested_platforms

with private_names():
    from jax._src import array, xla_bridge
    from jax._src.interpreters import mlir
    from jaxlib import _jax


class BorrowedName(tuple[str]):
    """The platforms that a library's lowering rule is shown. Whatever it lowers through JAX is for Braze again."""


def stands_for(client: Any) -> str:
    """The platform whose code suits a client of Braze's: "cuda" or "cpu"."""
    return "cuda" if "cuda" in client.platform_version else "cpu"


def has_real_gpu(client: Any) -> bool:
    return " on cuda" in client.platform_version


def _shown_platform(client: Any) -> str:
    return "gpu" if stands_for(client) == "cuda" else "cpu"


def _means_braze(name: str) -> bool:
    """Where the user has listed XLA's GPU backend too, "gpu" is whichever comes first."""
    if name != "gpu" or (client := xla_bridge.backends().get(PLATFORM)) is None or stands_for(client) != "cuda":
        return False
    if xla_bridge.backends().get("cuda") is client:
        return False  # JAX finds it under that name
    return next(each for each in requested_platforms() + [PLATFORM] if each in (PLATFORM, *GPU_NAMES)) == PLATFORM


def _lowers_for_its_backend(context: Any, *_: Any, **__: Any) -> bool:
    return context.backend is not None and tuple(context.platforms) == (context.backend._raw_platform,)


def _names_braze(backend: str | None, platforms: Any) -> bool:
    return backend in GPU_NAMES and tuple(platforms) == (PLATFORM,) and is_braze(xla_bridge.get_backend(backend))


def register_identity() -> None:
    with private_names():
        divert(_jax.Client, "platform", is_braze, _shown_platform)
        divert(_jax.Device, "platform", lambda each: is_braze(each.client), lambda each: each.client.platform)
        divert(array.ArrayImpl, "platform", is_on_braze, lambda x: x.sharding._device_assignment[0].platform)
        # Each of these works out the platform of the lowering from a name that a client shows.
        divert(xla_bridge, "canonicalize_platform", _means_braze, lambda _: PLATFORM)
        divert(mlir.ModuleContext, "get_backend", _lowers_for_its_backend, lambda context, *_, **__: context.backend)
        divert(mlir, "check_backend_matches", _names_braze, lambda *_: None)


def is_on_braze(x: Any, *_: Any, **__: Any) -> bool:
    return isinstance(x, array.ArrayImpl) and is_braze(x.sharding._device_assignment[0].client)


def answer_for_cuda(client: Any) -> None:
    """Make a client that stands for a GPU JAX's backend `cuda`, unless XLA's was asked for. Call this as JAX starts."""
    if stands_for(client) == "cuda" and not set(GPU_NAMES).intersection(requested_platforms()):
        xla_bridge._backends["cuda"] = client
