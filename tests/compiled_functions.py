"""Compiles JAX functions for a device, and measures their results against float64."""

from dataclasses import replace

import jax
import numpy as np

from braze.compiler import Options, compile_source
from braze.frontend import read_module
from braze.ir.types import is_float
from braze.runtime.call import call
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.thunks import LibraryThunk, sequences
from braze.standalone.portability import fitted


def without_warpgroups(target):
    """One whose products use `mma.sync`, with the least shared memory that such cards have. Later GPUs run its PTX."""
    return replace(target, architecture="sm_80", max_scratch_bytes=99 << 10, keeps_ptx=True)


class Posing:
    """A device that shows another target, and runs what is compiled for that."""

    def __init__(self, device, target):
        self._device, self.target = device, target

    def __getattr__(self, name):
        return getattr(self._device, name)

    def load(self, executable):
        own = self._device.target
        return self._device.load(replace(fitted(Saved(executable, ()), own) if own.is_gpu else executable, target=own))


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, dtype=np.float32, mean=0.0, spread=1.0):
    return (mean + spread * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def _source(function, arguments):
    return jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("braze",)).as_text()


def module_of(function, arguments):
    return read_module(_source(function, arguments))


def imported(function, arguments):
    return module_of(function, arguments).graph


def compiled(function, arguments, target, **options):
    return compile_source(_source(function, arguments), target, Options(**options))


def library_thunks(thunks, kind):
    found = [thunk for thunk in thunks if isinstance(thunk, LibraryThunk) and isinstance(thunk.call, kind)]
    return found + [each for thunk in thunks for inner in sequences(thunk) for each in library_thunks(inner, kind)]


def run(executable, device, arguments):
    return call(device.load(executable), device, jax.tree.leaves(arguments))


def in_float64(function, arguments):
    with jax.enable_x64():
        wide = jax.tree.map(lambda array: array.astype(np.float64) if is_float(array.dtype) else array, arguments)
        return [np.asarray(result) for result in jax.tree.leaves(jax.jit(function)(*wide))]


def error(got, wanted):
    """Relative to the size of the whole array."""
    assert got.shape == wanted.shape
    return np.linalg.norm(got.astype(np.float64) - wanted) / max(np.linalg.norm(wanted), 1e-30)
