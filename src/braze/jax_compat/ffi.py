"""Notes what libraries register through `jax.ffi`. JAX hands that only to XLA's backends, and then forgets it."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from braze.jax_compat import private_names
from braze.runtime.foreign.registry import HANDLERS, TYPES, Registration

_TYPED = 1
"""The `api_version` of a handler of the FFI."""


def _start_lapack() -> None:
    """jaxlib's own handlers, which an export for `cpu` calls, would crash without this."""
    with private_names():
        from jax._src.lax.linalg import initialize_lapack

        initialize_lapack()


def _noting(register: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    @wraps(register)
    def register_and_note(*arguments: Any, **named: Any) -> Any:
        result = register(*arguments, **named)
        note(*arguments, **named)
        return result

    return register_and_note


@cache
def watch_registrations() -> None:
    """Notes each FFI handler. Some wait for a backend, so this must run before any backend or plugin takes them."""
    with private_names():
        from jaxlib import xla_client

        def note_handler(name: Any, fn: Any, platform: str = "cpu", api_version: int = 0, traits: int = 0) -> None:
            target = name.decode() if isinstance(name, bytes) else name
            key = target, xla_client.xla_platform_names.get(platform, platform).lower()
            stages = fn if isinstance(fn, Mapping) else {"execute": fn}
            make_ready = _start_lapack if target.startswith("lapack_") else None
            HANDLERS[key] = Registration(stages, api_version == _TYPED, int(traits), make_ready)

        def note_type(type_name: str, type_id: Any, platform: str = "cpu") -> None:
            TYPES.append(type_id if isinstance(type_id, Mapping) else {"type_id": type_id})

        for platform, handlers in xla_client._custom_callback.items():
            for name, function, *rest in handlers:
                note_handler(name, function, platform, *rest)
        for types in xla_client._custom_type_id.values():
            for name, capsules in types:
                note_type(name, capsules)
        xla_client.register_custom_call_target = _noting(xla_client.register_custom_call_target, note_handler)
        xla_client.register_custom_type = _noting(xla_client.register_custom_type, note_type)
