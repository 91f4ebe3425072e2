"""Keeps JAX's own module at hand while jaxlib gives the plugin a serialised copy, which is slow to parse."""

import threading
from functools import wraps
from typing import Any

from braze.jax_compat import private_names
from braze.jax_compat.plugin import is_braze

_compiling = threading.local()


def take_original() -> Any:
    """The module that this thread is having compiled, once. None if jaxlib compiles on a thread of its own."""
    return vars(_compiling).pop("module", None)


def register_originals() -> None:
    with private_names():
        from jax._src import compiler

        compile = compiler.backend_compile_and_load

    @wraps(compile)
    def compile_and_load(backend: Any, module: Any, *rest: Any, **named: Any) -> Any:
        try:
            _compiling.module = module if is_braze(backend) else None
            return compile(backend, module, *rest, **named)
        finally:
            _compiling.module = None

    compiler.backend_compile_and_load = compile_and_load
