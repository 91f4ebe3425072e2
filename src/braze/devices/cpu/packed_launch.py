"""Launches a host function whose parameters are packed: they lie one after another, each padded to whole words."""

import numpy as np

from braze.devices.cpu.interpreter import define_entry
from braze.devices.cpu.steps import NativeStep, PythonStep, Step
from braze.errors import InvalidProgramError
from braze.ir.sizes import round_up
from braze.native.builder import Module
from braze.native.jit import Library, jit
from braze.native.once import once
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice
from braze.runtime.executable.parameters import (
    WORD_BYTES,
    Address,
    Packing,
    PackingFunction,
    as_words,
    field_size,
    pack,
)


def packed_steps(entry: int, loader: LoaderSpec, spec: KernelSpec) -> list[Step]:
    if isinstance(packing := loader.packing, tuple):
        return [NativeStep(entry, _declared_words(packing, spec), spec.work.group_count)]
    assert isinstance(packing, PackingFunction)
    place = np.zeros(1, np.int64)
    held: list[np.ndarray] = []

    def repack(*addresses: int) -> None:
        if len(parameters := packing(addresses, spec.scalars)) != loader.arity:
            raise InvalidProgramError(f"{spec.name} takes {loader.arity} arguments, but is given {len(parameters)}")
        held[:] = [as_words(parameters)]
        place[0] = held[0].ctypes.data

    launch = NativeStep(_indirection().address("indirect"), (entry, place.ctypes.data), spec.work.group_count)
    return [PythonStep(repack, spec.buffers), launch]


def _declared_words(packing: Packing, spec: KernelSpec) -> tuple[Slice | int, ...]:
    words: list[Slice | int] = as_words(pack(packing, [0] * len(spec.buffers), spec.scalars)).tolist()
    offset = 0
    for fields in packing:
        for field in fields:
            if isinstance(field, Address):
                words[offset // WORD_BYTES] = spec.buffers[field.buffer].part(field.offset)
            offset += field_size(field)
        offset = round_up(offset, WORD_BYTES)
    return tuple(words)


@once
def _indirection() -> Library:
    """An entry whose words are another entry, and the place that holds the address of that one's words."""
    module = Module()
    f = define_entry(module, "indirect")
    words, first, end = f.parameters
    f.call(f.load_word(words, 0, "ptr"), "void", f.load("ptr", f.load_word(words, 1, "ptr")), first, end)
    return jit(module)
