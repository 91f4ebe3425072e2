"""The devices that run executables: `cuda`, `host` and `sim`."""

import ctypes
import importlib
import os
import threading
from collections.abc import Sequence
from functools import cache

from braze.errors import DeviceError
from braze.runtime.device import Device
from braze.runtime.process.address_space import limit_malloc_arenas
from braze.runtime.process.forks import require_unforked, spoil_children_while

_CLASSES = {"cuda": "CudaDevice", "host": "HostDevice", "sim": "SimDevice"}
_opened: dict[tuple[str, int], Device] = {}
_lock = threading.Lock()
spoil_children_while(lambda: _opened or _lock.locked())


def default_device_name() -> str:
    return os.environ.get("BRAZE_DEVICE") or ("cuda" if has_nvidia_driver() else "host")


def open_device(name: str | None = None) -> Device:
    """The first device of that name."""
    return _open(name or default_device_name(), 0)


def open_devices(count: int | None = None, ordinals: Sequence[int] | None = None) -> list[Device]:
    """Opens devices of the default kind. GPUs take turns if there are fewer, and by default each is one device.

    `ordinals` chooses among the GPUs. One program must suit all, so those that differ from the first are left out.
    """
    name = default_device_name()
    if name != "cuda":
        count = count or 1
        return [_open(name, index, *[count] * (name == "host" and index > 0)) for index in range(count)]
    first = _open(name, 0, *(ordinals or ())[:1])
    from braze.devices.cuda.driver.gpu import ordinals_like

    alike = ordinals_like(first.target, ordinals)
    return [_open(name, index, alike[index % len(alike)]) for index in range(count or len(alike))]


def _open(name: str, index: int, *arguments: int) -> Device:
    require_unforked()
    if name not in _CLASSES:
        raise DeviceError(f"There is no device {name!r}: BRAZE_DEVICE may be {', '.join(_CLASSES)}")
    with _lock:
        if (name, index) not in _opened:
            _opened[name, index] = _create(name, *arguments)
        return _opened[name, index]


@cache
def has_nvidia_driver() -> bool:
    """Whether either half of the driver is here, so that a broken installation is reported and not ignored."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/nvidiactl")
    return True


def _create(name: str, *arguments: int) -> Device:
    limit_malloc_arenas()
    try:
        return getattr(importlib.import_module(f"braze.devices.{name}.device"), _CLASSES[name])(*arguments)
    except (DeviceError, ImportError) as error:
        if name != "cuda":
            raise
        remedy = 'Install "braze[cuda]", or set' if isinstance(error, ImportError) else "Set"
        raise DeviceError(f"The GPU cannot be used: {error}\n{remedy} BRAZE_DEVICE=host to run on the CPU.") from error
