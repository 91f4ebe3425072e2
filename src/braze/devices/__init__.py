"""The devices that run executables: `cuda`, `host` and `sim`."""

import ctypes
import importlib
import os
import threading
from functools import cache

from braze.errors import DeviceError
from braze.runtime.device import Device
from braze.runtime.process.forks import require_unforked, spoil_children_while

_CLASSES = {"cuda": "CudaDevice", "host": "HostDevice", "sim": "SimDevice"}
_opened: dict[str, Device] = {}
_lock = threading.Lock()
spoil_children_while(lambda: _opened or _lock.locked())


def default_device_name() -> str:
    return os.environ.get("BRAZE_DEVICE") or ("cuda" if has_nvidia_driver() else "host")


def open_device(name: str | None = None) -> Device:
    """The one device of that name."""
    require_unforked()
    name = name or default_device_name()
    if name not in _CLASSES:
        raise DeviceError(f"There is no device {name!r}: BRAZE_DEVICE may be {', '.join(_CLASSES)}")
    with _lock:
        if name not in _opened:
            _opened[name] = _create(name)
        return _opened[name]


@cache
def has_nvidia_driver() -> bool:
    """Whether either half of the driver is here, so that a broken installation is reported and not ignored."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/nvidiactl")
    return True


def _create(name: str) -> Device:
    try:
        return getattr(importlib.import_module(f"braze.devices.{name}.device"), _CLASSES[name])()
    except (DeviceError, ImportError) as error:
        if name != "cuda":
            raise
        remedy = 'Install "braze[cuda]", or set' if isinstance(error, ImportError) else "Set"
        raise DeviceError(f"The GPU cannot be used: {error}\n{remedy} BRAZE_DEVICE=host to run on the CPU.") from error
