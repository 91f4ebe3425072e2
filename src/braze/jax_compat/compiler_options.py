"""`compiler_options` are XLA's settings. Braze ignores them, but a mistaken one is the error that it is on XLA."""

from functools import lru_cache, wraps
from typing import Any

from braze.jax_compat import private_names
from braze.jax_compat.plugin import is_braze

with private_names():
    from jax._src import compiler, xla_bridge
    from jaxlib import xla_client

_EMPTY_PROGRAM = "func.func public @main() { return }"


@lru_cache(64)
def _check(settings: tuple[tuple[str, Any], ...]) -> None:
    """Only XLA knows its settings, and it reads them only as it compiles."""
    options, backend = xla_client.CompileOptions(), xla_bridge.get_backend("cpu")
    options.env_option_overrides = list(settings)
    backend.compile_and_load(_EMPTY_PROGRAM, xla_client.DeviceList(tuple(backend.local_devices()[:1])), options)


def register_compiler_options() -> None:
    with private_names():
        compile = compiler.compile_or_get_cached

    @wraps(compile)
    def check_and_compile(backend: Any, *rest: Any, **named: Any) -> Any:
        """The place of the options among the arguments differs between versions of JAX."""
        options = next((each for each in (*rest, *named.values()) if isinstance(each, xla_client.CompileOptions)), None)
        settings = options.env_option_overrides if options and is_braze(backend) else ()
        if checked := tuple((name, value) for name, value in settings if not name.startswith("xla_dump")):
            _check(checked)
        return compile(backend, *rest, **named)

    compiler.compile_or_get_cached = check_and_compile
