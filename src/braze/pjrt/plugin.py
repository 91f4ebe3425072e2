"""Puts the plugin together for one device."""

import ctypes
import os
from functools import cache

from braze.jax_compat.dispatch import register_dispatch
from braze.jax_compat.originals import take_original
from braze.jax_compat.plugin import PLATFORM, load_plugin, register_capabilities
from braze.jax_compat.reports import register_reports
from braze.pjrt.abi import ErrorCode
from braze.pjrt.accessors import define_accessors
from braze.pjrt.buffers import Buffers
from braze.pjrt.events import Events
from braze.pjrt.executables import BY_FINGERPRINT, Compiler, Executables
from braze.pjrt.execution import Execution
from braze.pjrt.foreign_buffers import Exchange
from braze.pjrt.profiler import Profiler
from braze.pjrt.table import Table
from braze.pjrt.transfers import Transfers
from braze.runtime.device import Device
from braze.runtime.executable.executable import Executable
from braze.runtime.memory.free_lists import free_lists
from braze.runtime.process.forks import FORKED
from braze.runtime.target import Target

# A forked child must not touch the device, or a lock that a thread of its parent may have held.
_AFTER_FORK = {
    "forked": """
        Client_Create Client_Compile Client_BufferFromHostBuffer Client_CreateUninitializedBuffer Event_IsReady
        Event_OnReady LoadedExecutable_Execute Buffer_ToHostBuffer Buffer_CopyToMemory Device_MemoryStats
        Buffer_IncreaseExternalReferenceCount Buffer_UnsafePointer Client_CreateViewOfDeviceBuffer""",
    "succeed": "LoadedExecutable_Destroy Buffer_Destroy Buffer_Delete Buffer_DecreaseExternalReferenceCount",
}


class Plugin:
    """It is never freed, because jaxlib destroys arrays until the very end of the process."""

    def __init__(self, device: Device, compiler: Compiler) -> None:
        self.device = device
        self._free_lists = free_lists()
        self._table = table = Table()
        self._events = Events(table, device)
        executables = Executables(table, device, self._events, compiler)
        Execution(table, device, Buffers(table), Transfers(table, device, self._events), executables, self._events)
        self.exchange = Exchange(table, device, self._events)
        self.profiler = Profiler(table, [device])
        define_accessors(table, device)
        table.refusal("forked", ErrorCode.FAILED_PRECONDITION, FORKED)
        self.api = table.compile()
        """The address of the `PJRT_Api`."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._events.start()
        # Looked up now, because llvmlite's lock may be held at the time of a fork.
        replacements = {table.library.address(function): slots for function, slots in _AFTER_FORK.items()}
        os.register_at_fork(after_in_child=lambda: self._redirect(replacements))

    def _redirect(self, replacements: dict[int, str]) -> None:
        for address, slots in replacements.items():
            for slot in slots.split():
                self._table.redirect(slot, address)


@cache
def installed_plugin() -> Plugin:
    """The plugin that JAX uses, on the device that `BRAZE_DEVICE` names."""
    from braze.compiler import compile_cached
    from braze.compiler.warm_up import open_warm_device

    def compile(source: bytes, target: Target, summary: str) -> Executable:
        return compile_cached(source, target, None, summary, take_original())

    plugin = Plugin(open_warm_device(), compile)
    register_capabilities()
    register_dispatch()
    register_reports(BY_FINGERPRINT.__getitem__)
    load_plugin(PLATFORM, plugin.api)
    plugin.profiler.register()
    return plugin
