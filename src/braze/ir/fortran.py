"""Calls the BLAS and LAPACK that SciPy ships, whose routines take every argument by address."""

import ctypes
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from braze.errors import DeviceError
from braze.ir.capsules import address_in
from braze.ir.types import I32, DType
from braze.native.batches import call_in_turn

LARGEST_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class Work:
    """An array that the members of a batch use in turn."""

    dtype: DType
    length: int | None = None
    """If None, the routine is asked for it, and takes it as the next argument."""


Argument = str | int | np.generic | np.ndarray | Work
"""An array has one entry for each member of the batch."""


@cache
def routine_address(library: str, name: str) -> int:
    """The address of a routine in "blas" or "lapack". SciPy is slow to import, and many programs need neither."""
    return address_in(importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name])


@cache
def _function(library: str, name: str, arity: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(routine_address(library, name))


def _in_memory(argument: Argument) -> list[np.ndarray]:
    match argument:
        case str():
            return [np.array(ord(letter), np.uint8) for letter in argument]
        case int():
            return [np.array(argument, I32)]
        case Work(dtype, None):
            return [np.zeros(1, dtype), np.array(-1, I32)]
        case Work(dtype, int(length)):
            return [np.empty(length, dtype)]
    return [np.asarray(argument)]


def call_each(library: str, name: str, count: int, *arguments: Argument) -> None:
    """Call a routine for each member of a batch. A string is one argument for each of its letters."""
    held = [_in_memory(argument) for argument in arguments]
    function = _function(library, name, sum(map(len, held)))

    def addresses() -> list[int]:
        return [array.ctypes.data for arrays in held for array in arrays]

    if asked := [arrays for each, arrays in zip(arguments, held) if isinstance(each, Work) and each.length is None]:
        function(*addresses())
        for arrays in asked:
            length = int(float(arrays[0][0].real) * (1 + 2**-22)) + 1  # a float32 answer may have been rounded down
            if not 0 < length <= LARGEST_INTEGER:
                raise DeviceError(f"The matrix is too large for LAPACK's {name}, which counts in 32 bits")
            arrays[:] = np.empty(length, arrays[0].dtype), np.array(length, I32)
    steps = [
        each.nbytes // count if isinstance(each, np.ndarray) else 0
        for each, arrays in zip(arguments, held)
        for _ in arrays
    ]
    if count == 1:  # which needs no native loop to be compiled
        function(*addresses())
    else:
        call_in_turn(routine_address(library, name), addresses(), steps, count)
