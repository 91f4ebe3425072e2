"""What the program has told JAX about its devices, and about the other processes of its job."""

import os
import re

import jax

from braze.jax_compat import private_names
from braze.runtime.distributed.peers import Job


def cpu_device_count() -> int | None:
    """The number of devices that was asked of JAX's own CPU backend."""
    flags = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    configured = jax.config.values["jax_num_cpu_devices"]
    return configured if configured > 0 else int(flags[-1]) if flags else None


def chosen_gpus() -> list[int] | None:
    """`jax.distributed.initialize` sets these, from `local_device_ids` or from the cluster's scheduler."""
    chosen = jax.config.values["jax_cuda_visible_devices"]
    return None if chosen == "all" else [int(ordinal) for ordinal in chosen.split(",")]


def current_job() -> Job | None:
    """None unless `jax.distributed.initialize` has joined this process to others."""
    with private_names():
        from jax._src.distributed import global_state as state

        client = state.client
    if client is None or state.num_processes < 2:
        return None

    def get(key: str, seconds: float) -> str | None:
        try:
            return client.blocking_key_value_get(key, int(1000 * seconds))
        except jax.errors.JaxRuntimeError:
            return None

    host, _, port = str(state.coordinator_address).rpartition(":")
    return Job(state.process_id, state.num_processes, (host.strip("[]"), int(port)), client.key_value_set, get)
