"""The package in which JAX looks for plugins. Other distributions' modules in it are found as before.

JAX imports this as it is itself imported. It starts plugins much later and in no fixed order, and its CUDA plugin then
takes the FFI handlers that have been registered. So this is the last moment at which Braze is sure to see them all.
"""

from contextlib import suppress
from pkgutil import extend_path

from braze.errors import BrazeError
from braze.jax_compat.ffi import watch_registrations

__path__ = extend_path(__path__, __name__)

with suppress(BrazeError):  # a JAX that Braze does not support is reported only to a program that asks for Braze
    watch_registrations()
