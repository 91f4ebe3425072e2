"""The handlers and types that libraries have registered with JAX. Every JAX program imports this, so it is light."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from braze.errors import DeviceError

HOST, CUDA = "host", "cuda"
"""XLA's names for the platforms, in lower case."""


class Registration(NamedTuple):
    stages: Mapping[str, object]
    """The capsule of a C function for "execute", and perhaps for "instantiate", "prepare" and "initialize"."""
    is_typed: bool
    """Whether it is a handler of the FFI, and not a function of the interface that came before."""
    traits: int
    make_ready: Callable[[], object] | None = None
    """What must have been called before the handler is."""


HANDLERS: dict[tuple[str, str], Registration] = {}
"""The registered handlers, by target and platform."""
TYPES: list[Mapping[str, object]] = []
"""For each type of state, the capsule of its "type_id", and perhaps that of its "type_info"."""


def has_handler(target: str) -> bool:
    return any((target, platform) in HANDLERS for platform in (HOST, CUDA))


def find_handler(target: str, platform: str) -> Registration:
    if (found := HANDLERS.get((target, platform))) is None:
        if has_handler(target):
            wanted, other = ("the CPU", "CUDA") if platform == HOST else ("CUDA", "the CPU")
            raise DeviceError(f"The FFI handler {target} is registered for {other}, but not for {wanted}")
        raise DeviceError(f"The program calls the FFI handler {target}: give it to jax.ffi.register_ffi_target first")
    if not found.is_typed:
        remedy = "build it with XLA's FFI, and register it with api_version=1"
        raise DeviceError(f"{target} uses XLA's deprecated interface for custom calls, which Braze lacks: {remedy}")
    return found
