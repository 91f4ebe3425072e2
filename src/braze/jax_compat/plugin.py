"""How a PJRT plugin that lives in this process becomes a JAX backend."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax

from braze.errors import DeviceError
from braze.jax_compat import divert, private_names

PLATFORM = "braze"
GPU_NAMES = ("gpu", "cuda")
_CAPSULE_NAME = b"pjrt_c_api"  # a capsule keeps only a pointer to its name


def requested_platforms() -> list[str]:
    return (jax.config.values["jax_platforms"] or "").split(",")


def is_requested(platform: str = PLATFORM) -> bool:
    return platform in requested_platforms()


def is_braze(client: Any) -> bool:
    """A client's `platform` cannot tell, since Braze shows libraries "gpu" or "cpu" there."""
    return client._raw_platform == PLATFORM


def is_default() -> bool:
    with private_names():
        from jax._src.xla_bridge import get_backend

    return is_braze(get_backend())


def claim_requests_for_a_gpu() -> None:
    """If the user chose Braze in the environment, a script that then sets `jax_platforms` to a GPU gets Braze."""
    if PLATFORM in os.environ.get("JAX_PLATFORMS", "").split(",") and not is_requested():
        platforms = dict.fromkeys(PLATFORM if name in GPU_NAMES else name for name in requested_platforms())
        if PLATFORM in platforms:
            jax.config.update("jax_platforms", ",".join(platforms))


def register_backend(make_client: Callable[[], object], make_topology: Callable[..., Any]) -> None:
    """Make the platform known. JAX calls `make_client` when it starts its backends.

    Unless `jax_platforms` is set, JAX tries every backend that it knows. It takes this one's failure
    quietly, and shows the message only to a program that then asks for the platform.
    """
    with private_names():
        from jax._src.xla_bridge import register_backend_factory

        register_backend_factory(
            PLATFORM, make_client, fail_quietly=True, experimental=False, make_topology=make_topology
        )


def stablehlo_version() -> tuple[int, ...]:
    """The newest version of StableHLO that this jaxlib reads."""
    with private_names():
        from jaxlib.mlir.dialects import stablehlo

        return tuple(map(int, stablehlo.get_current_version().split(".")))


@cache
def register_capabilities() -> None:
    """Tell JAX what the platform can do."""
    from braze.jax_compat.attention import register_attention
    from braze.jax_compat.buffer_callbacks import register_buffer_callbacks
    from braze.jax_compat.callbacks import register_callbacks
    from braze.jax_compat.compiler_options import register_compiler_options
    from braze.jax_compat.exports import register_exports
    from braze.jax_compat.identity import register_identity
    from braze.jax_compat.inspect_sharding import register_inspection
    from braze.jax_compat.layouts import register_layouts
    from braze.jax_compat.linalg import register_linalg
    from braze.jax_compat.originals import register_originals
    from braze.jax_compat.platforms import register_platform_choices
    from braze.jax_compat.ragged import register_ragged_dot
    from braze.jax_compat.threefry import register_threefry
    from braze.runtime.process.forks import FORKED

    def refuse(*_: object, **__: object) -> None:
        """In a forked child, JAX's lowering would wait for its parent's threads, and never reach the plugin."""
        raise DeviceError(FORKED)

    with private_names():
        from jax._src.interpreters import mlir

        mlir._platforms_with_donation.append(PLATFORM)
    register_attention(PLATFORM)
    register_buffer_callbacks(PLATFORM)
    register_callbacks(PLATFORM)
    register_compiler_options()
    register_exports()
    register_identity()
    register_inspection()
    register_layouts()
    register_linalg(PLATFORM)
    register_originals()
    register_ragged_dot(PLATFORM)
    register_threefry(PLATFORM)
    register_platform_choices()
    os.register_at_fork(after_in_child=lambda: divert(mlir, "lower_jaxpr_to_module", _is_for_braze, refuse))


def _is_for_braze(*_: object, platforms: Sequence[str] = (), **__: object) -> bool:
    return PLATFORM in platforms


def capsule_of(api: int) -> Any:
    """How jaxlib takes the address of a `PJRT_Api`."""
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(api, _CAPSULE_NAME, None)


def load_plugin(name: str, api: int) -> None:
    """Give jaxlib the `PJRT_Api` at this address. A name can be used only once in a process."""
    with private_names():
        from jaxlib import xla_client

        xla_client.load_pjrt_plugin_with_c_api(name, capsule_of(api))


def create_client(name: str = PLATFORM) -> object:
    with private_names():
        from jax._src.xla_bridge import make_pjrt_c_api_client

        return make_pjrt_c_api_client(name)
