"""The element types that NCCL can add, which both the compiler and the device need to know."""

SUMMED_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
"""The types that NCCL can add, each with its `ncclDataType_t`."""
