"""Runs a command's JAX code on Braze."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from braze.compiler import Options
from braze.devices import open_device
from braze.errors import BrazeError
from braze.jax_compat.plugin import PLATFORM
from braze.runtime.cache.store import Store
from braze.runtime.device import Device


@contextmanager
def jax_on_braze() -> Iterator[Device]:
    """Make Braze the only backend, whatever `JAX_PLATFORMS` says, and raise its failures as `BrazeError`s."""
    # JAX would wrap an error from any of these in advice that does not apply here.
    device = open_device()
    Options.from_environment()
    Store.from_environment()
    jax.config.update("jax_platforms", PLATFORM)
    try:
        yield device
    except RuntimeError as error:
        raise BrazeError(str(error)) from error


def describe(device: Device) -> str:
    return f"{device.target.device} ({device.description})"
