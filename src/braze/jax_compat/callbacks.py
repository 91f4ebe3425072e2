"""Host callbacks: lowered as for the CPU, with their functions handed to the plugin and not to jaxlib."""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax

from braze.jax_compat import private_names
from braze.jax_compat.identity import BorrowedName
from braze.jax_compat.plugin import is_braze

_compiling = threading.Lock()
_functions: list[Callable[..., Any]] = []


def functions_being_compiled() -> Sequence[Callable[..., Any]]:
    """PJRT has no way to pass these, and jaxlib may compile on another thread. So such programs take turns."""
    return tuple(_functions)


def _call(function: Callable[..., Any], x64: bool, *operands: Any) -> Any:
    """The setting may be local to the caller's thread. Without it, JAX would round 64-bit operands."""
    with jax.enable_x64(x64):
        return function(*operands)


def _emitting_for(platform: str, emit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(emit)
    def emit_python_callback(ctx: Any, *arguments: Any, **options: Any) -> Any:
        module = ctx.module_context
        if tuple(module.platforms) != (platform,) and not isinstance(module.platforms, BorrowedName):
            return emit(ctx, *arguments, **options)
        as_cpu = ctx.replace(module_context=module.replace(platforms=("cpu",), backend=None))
        emitted = emit(as_cpu, *arguments, **options)
        module.host_callbacks[-1] = partial(_call, module.host_callbacks[-1], jax.enable_x64.value)
        return emitted

    return emit_python_callback


def _passing_callbacks(compile: Callable[..., Any]) -> Callable[..., Any]:
    """Every backend in the process loads through this wrapper, so it passes on whatever parameters JAX has."""
    signature = inspect.signature(compile)

    @wraps(compile)
    def compile_and_load(*arguments: Any, **named: Any) -> Any:
        call = signature.bind(*arguments, **named)
        if not (call.arguments.get("host_callbacks") and is_braze(call.arguments["backend"])):
            return compile(*arguments, **named)
        with _compiling:
            try:
                _functions[:], call.arguments["host_callbacks"] = call.arguments["host_callbacks"], ()
                return compile(*call.args, **call.kwargs)
            finally:
                _functions.clear()

    return compile_and_load


def register_callbacks(platform: str) -> None:
    with private_names():
        from jax._src import callback, compilation_cache, compiler
        from jax.interpreters import mlir as public_mlir

        emit = _emitting_for(platform, callback.emit_python_callback)
        callback.emit_python_callback = public_mlir.emit_python_callback = emit
        compiler.backend_compile_and_load = _passing_callbacks(compiler.backend_compile_and_load)
        compilation_cache.get_executable_and_time = _passing_callbacks(compilation_cache.get_executable_and_time)


def start_cpu_backend() -> None:
    """JAX gives a callback its arguments as arrays of the CPU backend, whether or not that was asked for."""
    with private_names():
        from jax._src import xla_bridge

        xla_bridge._backends["cpu"] = xla_bridge._init_backend("cpu")
