"""The CUDA driver, through cuda-bindings, with its statuses turned into exceptions."""

import importlib
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from braze.devices.cuda import INSTALL_HINT
from braze.errors import DeviceError, OutOfMemoryError
from braze.native.builder import Function, Value, pointer

Handle = Any
"""One of the bindings' wrappers of a driver object; `int` gives its C value."""

API_VERSION = 13000
_DRIVER_FIX = "Install NVIDIA's driver, release 580 or later."
_WATCHDOG_FIX = ". This GPU drives a display, which limits a kernel's time. Compile the program here, for `cuda`."


@cache
def bindings() -> ModuleType:
    """`cuda.bindings.driver`, whose functions return a status and then their results."""
    try:
        release = importlib.import_module("cuda.bindings").__version__
        module = importlib.import_module("cuda.bindings.driver")
    except (ImportError, AttributeError) as error:
        raise DeviceError(f"The package cuda-bindings cannot be imported ({error}). {INSTALL_HINT}") from None
    if int(release.partition(".")[0]) != API_VERSION // 1000:
        raise DeviceError(f"Braze needs cuda-bindings {API_VERSION // 1000}, but found {release}. {INSTALL_HINT}")
    return module


def failure(call: str, status: int) -> DeviceError:
    """The exception for a status other than success."""
    result = bindings().CUresult(status)
    _, text = bindings().cuGetErrorString(result)
    kind = OutOfMemoryError if result.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
    advice = _WATCHDOG_FIX if result.name == "CUDA_ERROR_LAUNCH_TIMEOUT" else ""
    return kind(f"{call} failed with {result.name}" + (f": {text.decode()}" if text else "") + advice)


def _checked(name: str, function: Callable[..., tuple]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        answer = function(*arguments)
        if answer[0]:
            raise failure(name, answer[0])
        return answer[1] if len(answer) == 2 else answer[1:]

    return call


class _CheckedBindings:
    """Has the names of `bindings()`, but its functions raise on failure and return only their results."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(bindings(), name)
        if name.startswith("cu"):
            found = _checked(name, found)
        setattr(self, name, found)
        return found


cuda = _CheckedBindings()


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. Raises `DeviceError` if that is too old for Braze."""
    try:
        version = cuda.cuDriverGetVersion()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"The NVIDIA driver cannot be loaded ({error}). {_DRIVER_FIX}") from None
    major, minor = version // 1000, version % 1000 // 10
    if version < API_VERSION:
        raise DeviceError(f"The NVIDIA driver supports CUDA {major}.{minor}, and Braze needs 13.0. {_DRIVER_FIX}")
    return major, minor


def entry_point(name: str) -> int:
    """The address of a driver function, for generated code."""
    address, _ = cuda.cuGetProcAddress(name.encode(), API_VERSION, 0)
    if not address:
        raise DeviceError(f"The NVIDIA driver lacks {name}. {_DRIVER_FIX}")
    return int(address)


def call_driver(f: Function, name: str, *arguments: Value) -> Value:
    """Emit a call, which gives a CUresult."""
    return f.call(pointer(entry_point(name)), "i32", *arguments)
