"""PJRT's extension for profilers, through which `jax.profiler` gets the devices' timelines."""

import ctypes
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from braze.jax_compat.profiler import register_profiler, serialised_xspace
from braze.native.records import View, record
from braze.pjrt.abi import ApiHeader
from braze.pjrt.table import Handler, Table
from braze.runtime.device import Device
from braze.runtime.profiler_hook import RECORDERS

if TYPE_CHECKING:
    from braze.explanation.timeline import Timeline

_PROFILER_EXTENSION = 1
_Extension = record("Extension", "struct_size type:int next:pointer api:pointer context")
_Create = record("Create", "struct_size options:pointer options_size profiler")
_Collect = record("Collect", "struct_size profiler buffer:pointer size")
"""The arguments of `start`, `stop` and `destroy` are its first two fields."""
_ERROR_FUNCTIONS = "Error_Destroy", "Error_Message", "Error_GetCode"
_WANTS_DEVICES = re.compile(rb"(\x08.)?(\x10.)?\x18", re.DOTALL)
"""Matches a `ProfileOptions` message whose third field, `device_tracer_level`, is not zero."""


class Profiler:
    """jaxlib has one session at a time."""

    def __init__(self, table: Table, devices: Sequence[Device]) -> None:
        self._table = table
        self._devices = [device for device in devices if device.target.device != "sim"]  # whose times say nothing
        self._timelines: list[Timeline] = []
        self._text, self._data = "", b""
        self._handlers: dict[str, Handler] = {
            "create": self._create,
            "destroy": self._destroy,
            "start": self._start,
            "stop": self._stop,
            "collect": self._collect,
        }
        for name, handler in self._handlers.items():
            f = table.helper(f"profiler_{name}", "ptr", "ptr")
            f.ret(table.call_python(View(f, _Create if name == "create" else _Collect, f.parameters[0]), handler))

    def register(self) -> None:
        """Hands the extension to jaxlib. The table must have been compiled."""
        storage, names = self._table.storage, [*_ERROR_FUNCTIONS, *(f"profiler_{name}" for name in self._handlers)]
        api = storage.numbers([8 * (2 + len(names)), 0, *map(self._table.library.address, names)])
        extension = storage.keep(_Extension(ctypes.sizeof(_Extension), _PROFILER_EXTENSION, None, api))
        register_profiler(storage.keep(ApiHeader(ctypes.sizeof(ApiHeader), extension)))

    def _create(self, arguments: Any) -> None:
        arguments.profiler = bool(_WANTS_DEVICES.match(ctypes.string_at(arguments.options, arguments.options_size)))

    def _start(self, arguments: Any) -> None:
        from braze.explanation.timeline import Timeline

        if arguments.profiler:
            self._timelines = [Timeline(device) for device in self._devices]
            RECORDERS.update(zip(self._devices, (timeline.traced for timeline in self._timelines)))
            self._table.is_tracing.value = True

    def _stop(self, arguments: Any) -> None:
        from braze.explanation.timeline import MOST_MARKS
        from braze.explanation.xspace import plane_text

        timelines, self._timelines, self._table.is_tracing.value = self._timelines, [], False
        RECORDERS.clear()
        for index, (device, timeline) in enumerate(zip(self._devices, timelines)):
            if runs := timeline.stop():
                self._text += plane_text("GPU" if device.target.is_gpu else "CUSTOM", index, runs)
            if timeline.is_cut_short:
                warnings.warn(f"The trace shows only the first {MOST_MARKS:,} steps of a device", stacklevel=1)

    def _collect(self, arguments: Any) -> None:
        """The data must last until `destroy`."""
        self._data = serialised_xspace(self._text)
        arguments.buffer = ctypes.cast(ctypes.c_char_p(self._data), ctypes.c_void_p).value
        arguments.size = len(self._data)

    def _destroy(self, arguments: Any) -> None:
        self._text, self._data = "", b""
