"""Joins `jax.profiler`."""

import jax

from braze.jax_compat import private_names
from braze.jax_compat.plugin import capsule_of


def register_profiler(api: int) -> None:
    """jaxlib reads only the profiler's extension of the `PJRT_Api` at this address."""
    with private_names():
        from jax._src.lib import _profiler

        _profiler.register_plugin_profiler(capsule_of(api))


def serialised_xspace(text: str) -> bytes:
    return jax.profiler.ProfileData.text_proto_to_serialized_xspace(text)
