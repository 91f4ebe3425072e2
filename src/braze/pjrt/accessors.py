"""The functions that only report something. JAX calls several for each array, and aborts if one fails."""

import ctypes
from typing import Any

from braze.errors import BrazeError
from braze.jax_compat.plugin import PLATFORM, stablehlo_version
from braze.native.builder import Value
from braze.pjrt.abi import ARGUMENTS, INT64_LIST, ErrorCode, NamedList
from braze.pjrt.buffers import Buffer
from braze.pjrt.errors import Error
from braze.pjrt.executables import MEMORY_KIND, Loaded
from braze.pjrt.identity import device_attributes, device_name, platform_version
from braze.pjrt.memory import Storage
from braze.pjrt.table import Table
from braze.runtime.device import Device
from braze.runtime.memory.pool import MemoryPool

_ONE_DEVICE_ASSIGNMENT = bytes.fromhex("0801 1001 1a03 0a0100")
"""A `DeviceAssignmentProto`: one replica, one computation, device 0."""

# An answer fills the last fields of a function's arguments. These answers are fields of the subject.
_FIELDS = {
    Error: {"Error_Message": "message message_size", "Error_GetCode": "code"},
    Buffer: {
        "Buffer_ElementType": "element_type",
        "Buffer_OnDeviceSizeInBytes": "size",
        "Buffer_IsDeleted": "deleted",
        "Buffer_ReadyEvent": "ready",
    },
    Loaded: {
        "Executable_Name": "name name_size",
        "Executable_Fingerprint": "fingerprint fingerprint_size",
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
    "Executable_OptimizedProgram": "show a compiled program as HLO",
    "Executable_Serialize Executable_DeserializeAndLoad": "serialise executables through JAX",
    "Client_TopologyDescription": "describe a topology",
}


def _constants(storage: Storage, device: Device) -> dict[str, tuple[int | Value, ...]]:
    """The answers that never change, each for one or more functions with the same arguments."""
    client, handle, description, memory = (storage.array([0] * 4)[0] for _ in range(4))
    version_name = storage.string(b"stablehlo_current_version")
    version = NamedList(ctypes.sizeof(NamedList), None, *version_name, INT64_LIST, *storage.array(stablehlo_version()))
    return {
        "Plugin_Attributes": storage.array([version], NamedList),
        "Client_Create": (client,),
        "Client_PlatformName": storage.string(PLATFORM.encode()),
        "Client_PlatformVersion": storage.string(platform_version(device.target).encode()),
        "Client_Devices Client_AddressableDevices Memory_AddressableByDevices LoadedExecutable_AddressableDevices": (
            storage.array([handle])
        ),
        "Client_AddressableMemories Device_AddressableMemories": storage.array([memory]),
        "Client_LookupDevice Client_LookupAddressableDevice": (handle,),
        "Client_ProcessIndex DeviceDescription_Id DeviceDescription_ProcessIndex Device_LocalHardwareId Memory_Id": (
            0,
        ),
        "DeviceDescription_Attributes": device_attributes(device.target, storage)[::-1],
        "DeviceDescription_Kind": storage.string(device.description.encode()),
        "DeviceDescription_DebugString": storage.string(device_name(device.target, 0).encode()),
        "DeviceDescription_ToString": storage.string(b"BrazeDevice(id=0)"),
        "Device_GetDescription": (description,),
        "Device_IsAddressable": (True,),
        "Device_DefaultMemory Buffer_Memory": (memory,),
        "Memory_Kind Memory_DebugString Memory_ToString": storage.string(MEMORY_KIND),
        "Memory_Kind_Id": (1,),
        "Executable_NumReplicas Executable_NumPartitions": (1,),
        "LoadedExecutable_GetDeviceAssignment": (*storage.string(_ONE_DEVICE_ASSIGNMENT), 0, Value("ptr", "@succeed")),
        "LoadedExecutable_IsDeleted Buffer_IsOnCpu": (False,),
        "Buffer_Device": (handle,),
        "Buffer_DynamicDimensionIndices": (0, 0),
        "Device_CreateAsyncTrackingEvent": (0,),
    }


def _last_fields(slot: str, count: int) -> list[str]:
    return [field[0] for field in ARGUMENTS[slot]._fields_[-count:]]


def _assign_device(arguments: Any) -> None:
    if (arguments.replicas, arguments.partitions) != (1, 1):
        raise BrazeError("Braze has one device, so a program must have one replica and one partition")
    ctypes.c_int32.from_address(arguments.items).value = 0


def _report_memory(pool: MemoryPool, arguments: Any) -> None:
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


def define_accessors(table: Table, device: Device) -> None:
    for names, values in _constants(table.storage, device).items():
        slots = names.split()
        with table.define(*slots) as (_, arguments):
            for field, value in zip(_last_fields(slots[0], len(values)), values):
                arguments[field] = value
    for layout, answers in _FIELDS.items():
        for slot, names in answers.items():
            with table.define(slot) as (_, arguments):
                subject, sources = arguments.follow("subject", layout), names.split()
                for field, source in zip(_last_fields(slot, len(sources)), sources):
                    arguments[field] = subject[source]
    for names, what in _MISSING.items():
        slots = names.split()
        table.refusal(slots[0], ErrorCode.UNIMPLEMENTED, f"Braze cannot {what}")
        table.assign(slots[0], *slots)
    table.assign("succeed", *_NOTHING_TO_DO.split())
    table.define_in_python("Client_DefaultDeviceAssignment", _assign_device)
    table.define_in_python("Device_MemoryStats", lambda arguments: _report_memory(device.pool, arguments))
