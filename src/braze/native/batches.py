"""Calls a C function once for each member of a batch, without returning to Python in between."""

import ctypes
from array import array
from collections.abc import Callable, Sequence

from braze.native.builder import Module
from braze.native.jit import Library, jit
from braze.native.once import once

_MOST_ARGUMENTS = 24
"""Every call passes this many. A C function ignores those that it does not take."""


@once
def _compiled() -> tuple[Library, Callable[[int, int, int], None]]:
    module = Module()
    f = module.function("call_in_turn", "void", ["ptr", "ptr", "i64"])
    function, words, count = f.parameters
    with f.loop(0, count) as member:
        places = ((f.load_word(words, 2 * at, "ptr"), f.load_word(words, 2 * at + 1)) for at in range(_MOST_ARGUMENTS))
        f.call(function, "void", *[f.offset(start, f.mul(member, step)) for start, step in places])
    library = jit(module)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return library, signature(library.address("call_in_turn"))


def call_in_turn(function: int, addresses: Sequence[int], steps: Sequence[int], count: int) -> None:
    """Its arguments are the `addresses`, each of which moves on by its step in bytes after every call."""
    words = array("q", [word for pair in zip(addresses, steps, strict=True) for word in pair])
    words.extend([0] * (2 * _MOST_ARGUMENTS - len(words)))
    _compiled()[1](function, words.buffer_info()[0], count)
