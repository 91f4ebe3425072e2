"""The PJRT C API, as far as Braze implements it: the order of its functions, their arguments, its enumerations."""

import ctypes
from enum import IntEnum

from braze.native.records import record

MINOR_VERSION = 90
"""Every supported jaxlib accepts this, and asks less of it than of later versions."""

# The order is that of `PJRT_Api`. A number stands for that many functions which Braze leaves out, and
# which return an error. jaxlib turns some errors into an abort, so a function may be left out only if jaxlib passes its
# error on, or never calls it: because `MINOR_VERSION` is too old for it, or Braze makes no object of its kind.
_FUNCTIONS = """
    Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes
    Event_Destroy Event_IsReady Event_Error 1 Event_OnReady
    Client_Create Client_Destroy Client_PlatformName Client_ProcessIndex Client_PlatformVersion Client_Devices
    Client_AddressableDevices Client_LookupDevice Client_LookupAddressableDevice Client_AddressableMemories
    Client_Compile Client_DefaultDeviceAssignment Client_BufferFromHostBuffer
    DeviceDescription_Id DeviceDescription_ProcessIndex DeviceDescription_Attributes DeviceDescription_Kind
    DeviceDescription_DebugString DeviceDescription_ToString
    Device_GetDescription Device_IsAddressable Device_LocalHardwareId Device_AddressableMemories
    Device_DefaultMemory Device_MemoryStats
    Memory_Id Memory_Kind Memory_DebugString Memory_ToString Memory_AddressableByDevices
    Executable_Destroy Executable_Name Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs
    Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis Executable_OutputMemoryKinds
    Executable_OptimizedProgram Executable_Serialize
    LoadedExecutable_Destroy LoadedExecutable_GetExecutable LoadedExecutable_AddressableDevices
    LoadedExecutable_Delete LoadedExecutable_IsDeleted LoadedExecutable_Execute Executable_DeserializeAndLoad 1
    Buffer_Destroy Buffer_ElementType Buffer_Dimensions Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices 1
    Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete Buffer_IsDeleted 1 Buffer_ToHostBuffer
    Buffer_IsOnCpu Buffer_ReadyEvent Buffer_UnsafePointer Buffer_IncreaseExternalReferenceCount
    Buffer_DecreaseExternalReferenceCount Buffer_OpaqueDeviceMemoryDataPointer
    13 Executable_OutputElementTypes Executable_OutputDimensions Buffer_CopyToMemory Client_CreateViewOfDeviceBuffer
    Executable_Fingerprint Client_TopologyDescription Executable_GetCompiledMemoryStats Memory_Kind_Id
    14 Client_CreateUninitializedBuffer Client_UpdateGlobalProcessInfo 3 LoadedExecutable_GetDeviceAssignment
    4 Device_CreateAsyncTrackingEvent 9 Error_ForEachPayload 5
"""
SLOTS = [slot for word in _FUNCTIONS.split() for slot in ([None] * int(word) if word.isdigit() else [word])]


def _structure(name: str, fields: str) -> type[ctypes.Structure]:
    return record(name, "struct_size extension:pointer " + fields)


ApiHeader = _structure("ApiHeader", "version_size version_extension:pointer major:int minor:int")
Program = _structure("Program", "code:pointer code_size format:pointer format_size")
NamedList = _structure("NamedList", "name:pointer name_size type:int items:pointer count")
STRING, INT64, INT64_LIST = range(3)
"""The `type` of a `NamedList`, which is a `PJRT_NamedValue`. An integer takes the place of `items`."""
ExecuteOptions = _structure(
    "ExecuteOptions",
    "send_callbacks:pointer recv_callbacks:pointer send_count recv_count launch_id:int "
    "non_donatable:pointer non_donatable_count",
)

HostLayout = _structure("HostLayout", "tiled_size tiled_extension:pointer minor_to_major:pointer")
"""The start of a `PJRT_Buffer_MemoryLayout`, in the form that jaxlib uses."""

_OPTIONAL_STATISTICS = "peak_bytes_in_use num_allocs largest_alloc_size bytes_limit bytes_reserved"

# Argument structures that several functions share are listed once. `subject` is the object that a function is
# called on. Trailing fields that Braze never touches are left out.
_ARGUMENT_FIELDS = {
    "": "Plugin_Initialize",
    "subject:pointer": """
        Error_Destroy Error_ForEachPayload Event_Destroy Event_Error Client_Destroy Executable_Destroy
        LoadedExecutable_Destroy Buffer_Destroy Buffer_Delete Buffer_IncreaseExternalReferenceCount
        Buffer_DecreaseExternalReferenceCount""",
    "subject:pointer value:flag": """
        Event_IsReady Device_IsAddressable LoadedExecutable_IsDeleted Buffer_IsDeleted Buffer_IsOnCpu""",
    "subject:pointer value:int": """
        Error_GetCode Client_ProcessIndex DeviceDescription_Id DeviceDescription_ProcessIndex Device_LocalHardwareId
        Memory_Id Memory_Kind_Id Buffer_ElementType""",
    "subject:pointer value": """
        Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs Executable_SizeOfGeneratedCodeInBytes
        Buffer_OnDeviceSizeInBytes Buffer_UnsafePointer Buffer_OpaqueDeviceMemoryDataPointer""",
    "subject:pointer value:pointer": """
        Device_GetDescription Device_DefaultMemory LoadedExecutable_GetExecutable Buffer_Device Buffer_Memory
        Buffer_ReadyEvent""",
    "subject:pointer items:pointer count": """
        Error_Message Client_PlatformName Client_PlatformVersion Client_Devices Client_AddressableDevices
        Client_AddressableMemories DeviceDescription_Kind DeviceDescription_DebugString DeviceDescription_ToString
        Device_AddressableMemories Memory_Kind Memory_DebugString Memory_ToString Memory_AddressableByDevices
        Executable_Name Executable_Fingerprint Executable_OutputElementTypes LoadedExecutable_AddressableDevices
        Buffer_Dimensions Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices""",
    "subject:pointer count items:pointer": "DeviceDescription_Attributes",
    "subject:pointer count items:pointer sizes:pointer": "Executable_OutputDimensions Executable_OutputMemoryKinds",
    "subject:pointer id:int device:pointer": "Client_LookupDevice Client_LookupAddressableDevice",
    "items:pointer count": "Plugin_Attributes",
    "subject:pointer callback:pointer user_data:pointer": "Event_OnReady",
    "options:pointer option_count get:pointer get_data:pointer put:pointer put_data:pointer client:pointer": (
        "Client_Create"
    ),
    "subject:pointer program:pointer options:pointer options_size executable:pointer": "Client_Compile",
    "subject:pointer replicas:int partitions:int count items:pointer": "Client_DefaultDeviceAssignment",
    "subject:pointer data:pointer element_type:int dims:pointer rank strides:pointer stride_count semantics:int "
    "device:pointer memory:pointer layout:pointer done_with_data:pointer buffer:pointer": "Client_BufferFromHostBuffer",
    "subject:pointer dims:pointer rank element_type:int layout:pointer device:pointer memory:pointer buffer:pointer": (
        "Client_CreateUninitializedBuffer"
    ),
    "subject:pointer data:pointer dims:pointer rank element_type:int layout:pointer device:pointer on_delete:pointer "
    "on_delete_data:pointer stream buffer:pointer memory:pointer": "Client_CreateViewOfDeviceBuffer",
    "subject:pointer bytes_in_use "
    + " ".join(f"{name} {name}_is_set:flag" for name in _OPTIONAL_STATISTICS.split()): "Device_MemoryStats",
    "subject:pointer code arguments outputs aliased temporary "
    "host_code host_arguments host_outputs host_aliased host_temporary peak": "Executable_GetCompiledMemoryStats",
    "subject:pointer items:pointer count owner:pointer deleter:pointer": (
        "LoadedExecutable_GetDeviceAssignment Executable_Serialize"
    ),
    "subject:pointer data:pointer size executable:pointer options:pointer options_size": (
        "Executable_DeserializeAndLoad"
    ),
    "subject:pointer options:pointer argument_lists:pointer device_count argument_count output_lists:pointer "
    "events:pointer": "LoadedExecutable_Execute",
    "subject:pointer layout:pointer destination:pointer size event:pointer": "Buffer_ToHostBuffer",
    "subject:pointer program:pointer": "Executable_OptimizedProgram",
    "subject:pointer memory:pointer buffer:pointer": "Buffer_CopyToMemory",
    "subject:pointer description:pointer description_size event:pointer": "Device_CreateAsyncTrackingEvent",
}
ARGUMENTS = {
    function: layout
    for fields, functions in _ARGUMENT_FIELDS.items()
    for layout in [_structure("Arguments", fields)]
    for function in functions.split()
}

ELEMENT_TYPES = dict(
    enumerate(
        """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16 complex64 complex128
        float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz float8_e4m3fnuz int4 uint4 token int2 uint2
        float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn int1 uint1 float6_e2m3fn float6_e3m2fn""".split(),  # noqa: SIM905
        start=1,
    )
)
"""`PJRT_Buffer_Type`, by the names of NumPy and ml_dtypes."""


class ErrorCode(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
