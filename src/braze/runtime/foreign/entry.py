"""The generated code that enters a handler, and that leaves one which reaches for XLA's internals.

Nothing tells such a handler apart beforehand. It asks a second table of functions for XLA's C++ objects, and would
crash on any answer. So each of those functions jumps back to the entry instead, which reports `NEEDS_XLA`.
"""

import ctypes
from typing import Any, NamedTuple

from braze.native.builder import NULL, Module, constant, pointer
from braze.native.jit import Library, jit
from braze.native.once import once
from braze.native.records import View, is_set, record
from braze.runtime.foreign.frame import Buffer, Frame

NEEDS_XLA = -1
"""Returned in place of an error by a handler that needs XLA itself."""
_JUMP_BUFFER = "[64 x i64]"
"""Larger than glibc's `jmp_buf` on any processor."""

Invocation: Any = record("Invocation", "handler:pointer frame:pointer buffers:pointer count error unsettled:flag")
"""`unsettled` says that the handler has returned an error or a future."""


class Entry(NamedTuple):
    address: int
    """The address of `void enter(ptr words, i64, i64)`. The words are an `Invocation` and the buffers' addresses."""
    escape: int
    library: Library


def _define_guarded_call(module: Module, key: int) -> None:
    """`guarded(handler, frame)` gives the handler's error. A thread keeps its way back under the key."""
    thread_key = constant("i32", key)
    f = module.function("guarded", "i64", ["ptr", "ptr"], suffix="noinline")
    way_back = f.stack(_JUMP_BUFFER)
    module.declare("_setjmp", "i32", ["ptr"], "returns_twice")
    f.call("pthread_setspecific", "i32", thread_key, way_back)
    with f.when(is_set(f, f.call("_setjmp", "i32", way_back))):
        f.ret(constant("i64", NEEDS_XLA))
    error = f.call(f.parameters[0], "i64", f.parameters[1])
    f.call("pthread_setspecific", "i32", thread_key, NULL)
    f.ret(error)

    f = module.function("escape", "void", [])
    f.call("_longjmp", "void", f.call("pthread_getspecific", "ptr", thread_key), constant("i32", 1))


@once
def entry() -> Entry:
    key, module = ctypes.c_uint32(), Module()
    ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), None)
    _define_guarded_call(module, key.value)

    f = module.function("enter", "void", ["ptr", "i64", "i64"])
    words = f.parameters[0]
    invocation = View(f, Invocation, f.load_word(words, 0, "ptr"))
    with f.loop(0, invocation["count"]) as index:
        buffer = View(f, Buffer, f.offset(invocation["buffers"], f.mul(index, ctypes.sizeof(Buffer))))
        buffer["data"] = f.load_word(words, f.add(index, 1), "ptr")
    frame = invocation.follow("frame", Frame)
    frame["future"] = pointer(0)
    invocation["error"] = error = f.call("guarded", "i64", invocation["handler"], frame.address)
    invocation["unsettled"] = f.cast("zext", f.binary("or", is_set(f, error), is_set(f, frame["future"])), "i8")
    library = jit(module)
    return Entry(library.address("enter"), library.address("escape"), library)
