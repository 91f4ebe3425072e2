"""Matches what a caller gives with what a program takes."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from braze.errors import BrazeError
from braze.ir.types import TensorType, bit_width, interleaved_type, kind
from braze.runtime.arrays import borrow, to_numpy
from braze.runtime.call import Argument
from braze.runtime.device import Device
from braze.runtime.memory.dlpack import SharedArray
from braze.runtime.memory.foreign_access import CPU

_MOST_LISTED = 6
_SCALAR_KINDS = {bool: ("bool",), int: ("signed", "unsigned", "float"), float: ("float",), complex: ("complex",)}
_RANDOM_INTEGERS = 8
"""They are few, since most are indices or counts."""


@dataclass(frozen=True)
class Signature:
    program: str
    inputs: Mapping[str, TensorType]

    def __str__(self) -> str:
        spelled = [f"{name}: {type}" for name, type in self.inputs.items()]
        if len(spelled) > _MOST_LISTED:
            spelled[_MOST_LISTED - 1 : -1] = ["..."]
        count = f"{len(self.inputs)} input{'s' * (len(self.inputs) != 1)}"
        return f"{self.program} takes {count}" + f" ({', '.join(spelled)})" * bool(spelled)

    def bind(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs in the program's order. Any may be named by position, as arg0 or as `np.savez` does, arr_0."""
        names, values = list(self.inputs), list(_leaves(positional))
        if len(values) > len(names) or (not named and len(values) < len(names)):
            raise BrazeError(f"{self}, but was given {len(values) + len(named)}")
        bound = dict(zip(names, values))
        known = {f"{prefix}{index}": name for index, name in enumerate(names) for prefix in ("arg", "arr_") if named}
        for given, value in named.items():
            if (name := given if given in self.inputs else known.get(given)) is None:
                raise BrazeError(f"{self}, and none is called {given!r}")
            if name in bound:
                raise BrazeError(f"{self}, but was given {name} twice")
            bound[name] = value
        if missing := [name for name in names if name not in bound]:
            raise BrazeError(f"{self}, but was not given {missing[0]}: {self.inputs[missing[0]]}")
        return {name: bound[name] for name in names}

    def argument(self, name: str, value: Any, device: Device) -> Argument:
        expected = self.inputs[name]
        try:
            array = _as_argument(value, expected, device)
        except (BufferError, OverflowError, RuntimeError, TypeError) as error:
            raise BrazeError(f"{self.program} expects {expected} for {name}: {error}") from None
        found = array.type if isinstance(array, SharedArray) else TensorType(array.shape, array.dtype)
        if found != expected:
            raise BrazeError(f"{self.program} expects {expected} for {name}, but was given {found}")
        is_as_stored = isinstance(array, np.ndarray) and array.flags.c_contiguous and not found.is_packed
        if isinstance(array, np.ndarray) and is_as_stored and device.sharing.location[0] == CPU:
            return SharedArray(array, array.ctypes.data, found)  # which is then read in place
        return array

    def random_inputs(self, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        return (_random_array(type, rng) for type in self.inputs.values())


def _leaves(tree: Any) -> Iterator[Any]:
    """Yields them in JAX's order, so that a program takes what its function took."""
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in (tree if isinstance(tree, OrderedDict) else sorted(tree))]
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from _leaves(branch)
    elif tree is not None:
        yield tree


def _as_argument(value: Any, expected: TensorType, device: Device) -> Argument:
    if type(value) in _SCALAR_KINDS:
        return np.asarray(value, expected.dtype if kind(expected.dtype) in _SCALAR_KINDS[type(value)] else None)
    array = borrow(value, device, device.sharing.stream)
    return array if isinstance(array, np.ndarray) or (array.is_dense and array.type.size) else to_numpy(array, device)


def _random_array(type: TensorType, rng: np.random.Generator) -> np.ndarray:
    """Normal floats, and small integers that are not negative."""
    if kind(type.dtype) in ("float", "complex"):
        parts = interleaved_type(type)
        values = rng.standard_normal(parts.size, np.float32).astype(parts.dtype, copy=False)
        return values.view(type.dtype).reshape(type.shape)
    most = 1 if bit_width(type.dtype) == 1 else ml_dtypes.iinfo(type.dtype).max
    return rng.integers(min(most + 1, _RANDOM_INTEGERS), size=type.shape, dtype=np.uint8).astype(type.dtype)
