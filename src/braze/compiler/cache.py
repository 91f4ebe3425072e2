"""Keeps executables from one compilation, and one process, to the next.

A program is looked for under a digest of its bytes, which needs no parser, and then under one that leaves out its
files and lines. The compiler's other layers are imported only if both miss.
"""

import os

from braze.compiler.kernel_cache import kernels_for, load_entry, recent_digest
from braze.compiler.keys import target_key
from braze.compiler.options import Options
from braze.runtime.cache.store import Store, digest
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.file_format import serialise
from braze.runtime.registry import may_be_named_in
from braze.runtime.target import Target

_LARGEST_STRIPPED_BYTES = 4 << 20
"""A larger program is mostly constants, which are not worth copying and hashing for a second key."""
_LARGEST_SMALL_BYTES = 16 << 10
"""A longer program is not worth reading to see if a generic kernel serves it."""
_CALLING_PYTHON = b"CustomSPMDPartitioning", b"InspectSharding"
"""Custom calls for which the compiler calls a user's function. No key could cover its code, so each gets a new one."""


def _users_code(source: bytes | str, target: Target) -> list[bytes]:
    """What registered kernels and emitters give the program, which its own bytes do not show."""
    if not may_be_named_in(source):
        return []
    from braze.compiler.user_emitters import emitted_contents

    return emitted_contents(source, target)


def context_of(source: bytes | str, target: Target, options: Options | None = None) -> str:
    """A digest of all that an executable depends on, besides the bytes of its program."""
    context = recent_digest(target_key(target), (options or Options.from_environment()).text)
    if isinstance(source, bytes) and any(target in source for target in _CALLING_PYTHON):
        return digest(context, os.urandom(16))
    return digest(context, *users_code) if (users_code := _users_code(source, target)) else context


def compile_cached(
    source: bytes | str, target: Target, options: Options | None = None, summary: str = "", original: object = None
) -> Executable:
    """As `compile_source`, through the cache that the environment names.

    An executable knows a Python function only by the index that the program gives it, so a cached one is bound to
    the functions that came with this `source`, exactly as a new one is. `summary` is its digest, if that is known,
    and `original` the module that jaxlib made it from.
    """
    store, options = Store.from_environment(), options or Options.from_environment()
    context = context_of(source, target, options)
    exact = digest(context, summary or digest(source)) if store.admits(len(source)) else None
    strips = len(source) <= _LARGEST_STRIPPED_BYTES
    key = load_entry(store, exact, "alias", str) if exact and strips else exact
    if key and (executable := load_entry(store, key, "program", Executable)):
        return executable

    from braze.compiler.python_settings import tuned_for_compiling
    from braze.jax_compat import mlir
    from braze.jax_compat.locations import scopes_in

    with tuned_for_compiling():
        kernels, module = kernels_for(store, target), None
        with mlir.parsed(source, original) as parsed:
            if target.is_gpu and len(source) <= _LARGEST_SMALL_BYTES:
                from braze.compiler.small import compile_small
                from braze.frontend.module import read_parsed

                # Making it again is about as quick as writing it to disk, and there may be one for every shape.
                module = read_parsed(parsed, may_change=False)
                if executable := compile_small(module, target, options, kernels):
                    return executable
            if exact and strips:
                key = digest(context, "stripped", mlir.bytecode_without_locations(parsed), repr(scopes_in(parsed)))
                store.write(exact, "alias", serialise(key))
                if executable := load_entry(store, key, "program", Executable):
                    return executable

            from braze.compiler.pipeline import compile_module
            from braze.frontend.module import read_parsed

            module = module or read_parsed(parsed, may_change=False)
            del parsed  # it must not outlive the block
        executable = compile_module(module, target, options, kernels)
        if key and store.admits(len(executable.constants)) and all(kernel.is_savable for kernel in executable.kernels):
            store.write(key, "program", serialise(executable))
        return executable
