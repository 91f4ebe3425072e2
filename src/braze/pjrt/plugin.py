"""Puts the plugin together for the devices of this process."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from braze.devices import default_device_name, open_device
from braze.errors import BrazeError
from braze.jax_compat.compilation_cache import register_cache_key
from braze.jax_compat.dispatch import register_dispatch
from braze.jax_compat.distributed import chosen_gpus, cpu_device_count, current_job
from braze.jax_compat.originals import take_original
from braze.jax_compat.plugin import PLATFORM, load_plugin, register_capabilities
from braze.jax_compat.reports import register_reports
from braze.pjrt.abi import ErrorCode
from braze.pjrt.accessors import define_accessors
from braze.pjrt.buffers import Buffers
from braze.pjrt.devices import MOST_DEVICES, Cluster, Devices
from braze.pjrt.events import Events
from braze.pjrt.executables import BY_FINGERPRINT, Compiler, Executables
from braze.pjrt.execution import Execution
from braze.pjrt.foreign_buffers import Exchange
from braze.pjrt.profiler import Profiler
from braze.pjrt.serialisation import Serialisation
from braze.pjrt.table import Table
from braze.pjrt.transfers import Transfers
from braze.runtime.device import Device
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.reports import named_costs
from braze.runtime.memory.free_lists import free_lists
from braze.runtime.process.forks import FORKED
from braze.runtime.registry import anything_registered
from braze.runtime.target import Target

if TYPE_CHECKING:
    from braze.runtime.distributed.network import Network

# A forked child must not touch the device, or a lock that a thread of its parent may have held.
_AFTER_FORK = {
    "forked": """
        Client_Create Client_Compile Client_BufferFromHostBuffer Client_CreateUninitializedBuffer Event_IsReady
        Event_OnReady LoadedExecutable_Execute Buffer_ToHostBuffer Buffer_CopyToMemory Device_MemoryStats
        Buffer_IncreaseExternalReferenceCount Buffer_UnsafePointer Client_CreateViewOfDeviceBuffer
        Executable_DeserializeAndLoad""",
    "succeed": "LoadedExecutable_Destroy Buffer_Destroy Buffer_Delete Buffer_DecreaseExternalReferenceCount",
}


class Plugin:
    """It is never freed, because jaxlib destroys arrays until the very end of the process."""

    def __init__(self, local: Sequence[Device], compiler: Compiler, others: Network | Cluster | None = None) -> None:
        self.devices = local
        self._free_lists = free_lists()
        self._table = table = Table()
        devices = Devices(table.storage, local, others)
        self.target = devices.target
        self._events = Events(table, devices)
        executables = Executables(table, devices, self._events, compiler)
        Execution(table, devices, Buffers(table), Transfers(table, devices, self._events), executables, self._events)
        Serialisation(table, executables, devices.target)
        self.exchange = Exchange(table, devices, self._events)
        self.profiler = Profiler(table, local)
        define_accessors(table, devices)
        table.refusal("forked", ErrorCode.FAILED_PRECONDITION, FORKED)
        if isinstance(others, Cluster):
            table.refusal("described", ErrorCode.FAILED_PRECONDITION, "A topology's devices are only described")
            table.assign("described", "LoadedExecutable_Execute")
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


def _device_count() -> int | None:
    """None leaves it to the machine."""
    if not (given := os.environ.get("BRAZE_DEVICE_COUNT")):
        return cpu_device_count() if default_device_name() == "host" else None
    if not given.isdecimal() or not 1 <= int(given) <= MOST_DEVICES:
        raise BrazeError(f"BRAZE_DEVICE_COUNT must be a whole number from 1 to {MOST_DEVICES}, not {given!r}")
    return int(given)


def _network(local: Sequence[Device]) -> Network | None:
    """Connects to the job's other processes, if it has any."""
    if not (job := current_job()):
        return None
    from braze.runtime.distributed.network import Network

    return Network(job, [device.uuid for device in local])


def _costs_as_written(text: str) -> dict[str, float]:
    from braze.frontend import read_module
    from braze.ir.flops import count_arithmetic, count_bytes

    graph = read_module(text).graph
    return named_costs(*count_arithmetic(graph), count_bytes(graph))


def _compile(source: bytes, target: Target, summary: str) -> Executable:
    from braze.compiler import compile_cached

    return compile_cached(source, target, None, summary, take_original())


def cluster_api(name: str, hosts: int, devices_per_host: int) -> int:
    """The `PJRT_Api` of a new plugin, which compiles for hosts whose devices are the target of this name."""
    from braze.compiler.targets import resolve_target

    target = resolve_target(name)
    description = "NVIDIA " * target.is_gpu + target.name
    target = replace(target, has_nccl=target.device == "cuda" and hosts * devices_per_host > 1)
    return Plugin([open_device("host")], _compile, Cluster(target, description, hosts, devices_per_host)).api


@cache
def installed_plugin() -> Plugin:
    """The plugin that JAX uses, on devices of the kind that `BRAZE_DEVICE` names."""
    from braze.compiler.cache import context_of
    from braze.compiler.warm_up import open_warm_devices

    local = open_warm_devices(_device_count(), chosen_gpus())
    plugin = Plugin(local, _compile, _network(local))
    register_capabilities()
    register_dispatch()
    register_reports(BY_FINGERPRINT.__getitem__, _costs_as_written)
    register_cache_key(lambda text: context_of(text() if anything_registered() else "", plugin.target))
    load_plugin(PLATFORM, plugin.api)
    plugin.profiler.register()
    return plugin
