"""Keeps JAX's compilation cache from returning a program that Braze would now compile differently."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from braze.jax_compat import private_names
from braze.jax_compat.plugin import is_braze

_KEY_DIGITS = 16


def register_cache_key(context_of: Callable[[Callable[[], str]], str]) -> None:
    """`context_of` digests all that JAX's key leaves out. Its argument gives the program's text, which is slow."""
    with private_names():
        from jax._src import compilation_cache

        key_of = compilation_cache.get_cache_key

    @wraps(key_of)
    def get_cache_key(module: Any, devices: Any, options: Any, backend: Any, *rest: Any, **named: Any) -> str:
        key = key_of(module, devices, options, backend, *rest, **named)
        return f"{key}-{context_of(module.operation.get_asm)[:_KEY_DIGITS]}" if is_braze(backend) else key

    compilation_cache.get_cache_key = get_cache_key  # type: ignore[assignment]
