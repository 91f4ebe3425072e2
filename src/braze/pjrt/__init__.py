"""The JAX plugin: a PJRT function table that is generated when a program asks for Braze.

JAX imports this module in every program, so the rest of Braze is imported only on that request.
"""

from braze.errors import BrazeError
from braze.jax_compat.ffi import watch_registrations
from braze.jax_compat.plugin import PLATFORM, claim_requests_for_a_gpu, create_client, is_requested, register_backend


def initialize() -> None:
    """The `jax_plugins` entry point."""
    claim_requests_for_a_gpu()
    try:
        watch_registrations()  # in case another distribution has replaced Braze's `jax_plugins/__init__.py`
        register_backend(_make_client, _make_topology)
    except BrazeError:
        if is_requested():
            raise


def _make_topology(*name: str, **settings: str) -> object:
    from braze.jax_compat.topologies import describe
    from braze.pjrt.plugin import cluster_api

    return describe(cluster_api, *name, **settings)


def _make_client() -> object:
    if not is_requested():
        raise BrazeError(f"Braze starts only on request: set JAX_PLATFORMS={PLATFORM} or JAX_PLATFORMS=cpu,{PLATFORM}")
    from braze.jax_compat.callbacks import start_cpu_backend
    from braze.jax_compat.dlpack import register_sharing
    from braze.jax_compat.identity import answer_for_cuda
    from braze.jax_compat.topologies import register_topologies
    from braze.pjrt.plugin import cluster_api, installed_plugin

    plugin = installed_plugin()
    client = create_client()
    answer_for_cuda(client)
    register_topologies(client, plugin.target.name, cluster_api)
    register_sharing(client, [device.sharing for device in plugin.devices], plugin.exchange.lend)
    if not is_requested("cpu"):
        start_cpu_backend()
    return client
