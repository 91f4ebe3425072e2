"""The functions that only report something. JAX calls several for each array, and aborts if one fails."""

import ctypes
from functools import partial
from typing import Any

from braze.errors import BrazeError
from braze.jax_compat.plugin import PLATFORM, stablehlo_version
from braze.native.builder import Value
from braze.pjrt.abi import ARGUMENTS, INT64_LIST, ErrorCode, NamedList
from braze.pjrt.buffers import Buffer
from braze.pjrt.devices import DeviceRecord, Devices, Memory
from braze.pjrt.errors import Error
from braze.pjrt.executables import Loaded
from braze.pjrt.identity import device_attributes, platform_version
from braze.pjrt.memory import Storage
from braze.pjrt.table import Table

# An answer fills the last fields of a function's arguments. These answers are fields of the subject.
_FIELDS = {
    Error: {"Error_Message": "message message_size", "Error_GetCode": "code"},
    Buffer: {
        "Buffer_ElementType": "element_type",
        "Buffer_OnDeviceSizeInBytes": "size",
        "Buffer_IsDeleted": "deleted",
        "Buffer_ReadyEvent": "ready",
        "Buffer_Device": "device",
        "Buffer_Memory": "memory",
    },
    DeviceRecord: {
        "DeviceDescription_Id": "id",
        "DeviceDescription_ProcessIndex": "process",
        "DeviceDescription_DebugString": "name name_size",
        "DeviceDescription_ToString": "text text_size",
        "Device_LocalHardwareId": "index",
        "Device_IsAddressable": "is_local",
        "Device_AddressableMemories": "memories memory_count",
        "Device_DefaultMemory": "default_memory",
    },
    Memory: {
        "Memory_Id": "id",
        "Memory_Kind_Id": "kind_id",
        "Memory_Kind Memory_DebugString Memory_ToString": "kind kind_size",
        "Memory_AddressableByDevices": "devices device_count",
    },
    Loaded: {
        "Executable_Name": "name name_size",
        "Executable_Fingerprint": "fingerprint fingerprint_size",
        "Executable_NumReplicas": "replica_count",
        "Executable_NumPartitions": "partition_count",
        "LoadedExecutable_AddressableDevices": "devices device_count",
        "Executable_NumOutputs": "result_count",
        "Executable_SizeOfGeneratedCodeInBytes": "code_size",
        "Executable_OutputElementTypes": "element_types result_count",
        "Executable_OutputDimensions": "result_count dimensions ranks",
        "Executable_OutputMemoryKinds": "result_count memory_kinds memory_kind_sizes",
    },
}

_NOTHING_TO_DO = """
    Plugin_Initialize Client_Destroy Client_UpdateGlobalProcessInfo LoadedExecutable_Delete Error_ForEachPayload"""

_MISSING = {
    "Executable_GetCostAnalysis": "estimate a program's cost",
    "Client_TopologyDescription": "describe a topology",
}


def _constants(storage: Storage, devices: Devices) -> dict[str, tuple[int | Value, ...]]:
    """The answers that never change, each for one or more functions with the same arguments."""
    client, _ = storage.array([0] * 4)
    version_name = storage.string(b"stablehlo_current_version")
    version = NamedList(ctypes.sizeof(NamedList), None, *version_name, INT64_LIST, *storage.array(stablehlo_version()))
    return {
        "Plugin_Attributes": storage.array([version], NamedList),
        "Client_Create": (client,),
        "Client_PlatformName": storage.string(PLATFORM.encode()),
        "Client_PlatformVersion": storage.string(platform_version(devices.target).encode()),
        "Client_Devices": storage.array(devices.handles),
        "Client_AddressableDevices": storage.array(local.handle for local in devices.local),
        "Client_AddressableMemories": storage.array(memory for local in devices.local for memory in local.memories),
        "Client_ProcessIndex": (devices.process,),
        "DeviceDescription_Attributes": device_attributes(devices.target, storage)[::-1],
        "DeviceDescription_Kind": storage.string(devices.description.encode()),
        "LoadedExecutable_IsDeleted Buffer_IsOnCpu": (False,),
        "Buffer_DynamicDimensionIndices": (0, 0),
        "Device_CreateAsyncTrackingEvent": (0,),
    }


def _last_fields(slot: str, count: int) -> list[str]:
    return [field[0] for field in ARGUMENTS[slot]._fields_[-count:]]


def _assign_devices(devices: Devices, arguments: Any) -> None:
    if (count := arguments.replicas * arguments.partitions) > len(devices.places):
        raise BrazeError(f"A program cannot run on {count} devices, since there are {len(devices.places)}")
    (ctypes.c_int32 * count).from_address(arguments.items)[:] = range(count)


def _look_up(handles: list[int], arguments: Any) -> None:
    if not 0 <= arguments.id < len(handles):
        raise BrazeError(f"There is no device {arguments.id}")
    arguments.device = handles[arguments.id]


def _report_memory(devices: Devices, arguments: Any) -> None:
    pool = devices[arguments.subject].device.pool
    statistics = pool.statistics()
    arguments.bytes_in_use = statistics.bytes_in_use
    optional = {
        "peak_bytes_in_use": statistics.peak_bytes_in_use,
        "num_allocs": statistics.allocations,
        "largest_alloc_size": statistics.largest_allocation,
        "bytes_limit": pool.capacity,
        "bytes_reserved": statistics.bytes_reserved,
    }
    # The caller leaves the flags uninitialised, those of statistics that Braze does not know included.
    start = type(arguments).peak_bytes_in_use.offset
    ctypes.memset(ctypes.addressof(arguments) + start, 0, arguments.struct_size - start)
    for name, value in optional.items():
        if value is not None:
            setattr(arguments, name, value)
            setattr(arguments, f"{name}_is_set", True)


def define_accessors(table: Table, devices: Devices) -> None:
    for names, values in _constants(table.storage, devices).items():
        slots = names.split()
        with table.define(*slots) as (_, arguments):
            for field, value in zip(_last_fields(slots[0], len(values)), values):
                arguments[field] = value
    for layout, answers in _FIELDS.items():
        for names, fields in answers.items():
            slots = names.split()
            with table.define(*slots) as (_, arguments):
                subject, sources = arguments.follow("subject", layout), fields.split()
                for field, source in zip(_last_fields(slots[0], len(sources)), sources):
                    arguments[field] = subject[source]
    with table.define("Device_GetDescription") as (_, arguments):
        arguments["value"] = arguments["subject"]
    with table.define("LoadedExecutable_GetDeviceAssignment") as (_, arguments):
        loaded = arguments.follow("subject", Loaded)
        arguments["items"], arguments["count"] = loaded["assignment"], loaded["assignment_size"]
        arguments["owner"], arguments["deleter"] = 0, Value("ptr", "@succeed")
    for names, what in _MISSING.items():
        slots = names.split()
        table.refusal(slots[0], ErrorCode.UNIMPLEMENTED, f"Braze cannot {what}")
        table.assign(slots[0], *slots)
    table.assign("succeed", *_NOTHING_TO_DO.split())
    table.define_in_python("Client_DefaultDeviceAssignment", partial(_assign_devices, devices))
    table.define_in_python("Client_LookupDevice", partial(_look_up, devices.handles))
    table.define_in_python("Client_LookupAddressableDevice", partial(_look_up, [each.handle for each in devices.local]))
    table.define_in_python("Device_MemoryStats", partial(_report_memory, devices))
