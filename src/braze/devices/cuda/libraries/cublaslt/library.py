"""Calls the library through nvmath's bindings, with its statuses turned into exceptions."""

import importlib
import weakref
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from braze.devices.cuda import INSTALL_HINT
from braze.errors import DeviceError
from braze.ir.types import BF16, C64, C128, F16, F32, F64, I8, I32
from braze.runtime.libraries.matmul import E4M3, E5M2

DATA_TYPES = {F32: 0, F64: 1, F16: 2, I8: 3, C64: 4, C128: 5, I32: 10, BF16: 14, E4M3: 28, E5M2: 29}
"""cudaDataType_t."""
_NOT_SUPPORTED = 15


class NotSupportedError(DeviceError):
    """The product is valid, but this GPU and this cuBLASLt have no way to compute it."""


@cache
def bindings() -> ModuleType:
    try:
        return importlib.import_module("nvmath.bindings.cublasLt")
    except ImportError as error:
        raise DeviceError(
            f"Matrix products need nvmath-python, which fails to import ({error}). {INSTALL_HINT}"
        ) from None


def call(name: str, *arguments: Any) -> Any:
    lt = bindings()
    try:
        return getattr(lt, name)(*arguments)
    except lt.cuBLASLtError as error:
        kind = NotSupportedError if error.status == _NOT_SUPPORTED else DeviceError
        raise kind(f"cuBLASLt's {name} failed with {error}") from None


def library_version() -> tuple[int, int, int]:
    """Loads the library, and raises `DeviceError` if that fails."""
    lt = bindings()
    try:
        version = lt.get_version()
    except Exception as error:  # the bindings and the loader each have exceptions of their own
        raise DeviceError(f"cuBLASLt cannot be loaded ({error}). {INSTALL_HINT}") from None
    return version // 10000, version // 100 % 100, version % 100


def create_handle() -> int:
    """Creates a handle for the context that is current."""
    library_version()
    return call("create")


@cache
def _attribute(kind: str, name: str) -> tuple[int, np.dtype]:
    number = getattr(bindings(), f"{kind.title().replace('_', '')}Attribute")[name]
    return number, np.dtype(call(f"get_{kind}_attribute_dtype", number))


class Description:
    """A "matmul_desc", a "matrix_layout" or a "matmul_preference". Attributes have the names of the C interface."""

    def __init__(self, kind: str, *arguments: int) -> None:
        self._kind, self.handle = kind, call(f"{kind}_create", *arguments)
        # This frees host memory, which enqueued work never reads.
        weakref.finalize(self, getattr(bindings(), f"{kind}_destroy"), self.handle).atexit = False

    def set(self, **values: int) -> None:
        for name, value in values.items():
            number, dtype = _attribute(self._kind, name)
            typed = np.array([value], dtype)
            call(f"{self._kind}_set_attribute", self.handle, number, typed.ctypes.data, typed.nbytes)


def read_algorithm(algorithm: int, part: str, name: str) -> int:
    """An attribute of the "config" or the "cap" of the algorithm at an address."""
    number, dtype = _attribute(f"matmul_algo_{part}", name)
    value, size = np.zeros(1, dtype), np.zeros(1, np.uint64)
    call(f"matmul_algo_{part}_get_attribute", algorithm, number, value.ctypes.data, value.nbytes, size.ctypes.data)
    return int(value[0])
