"""Encodes the descriptors through which TMA reads a buffer."""

import ctypes
from functools import lru_cache

from braze.devices.cuda.driver.api import bindings, cuda
from braze.errors import DeviceError
from braze.runtime.executable.kernel import LINE_BYTES, TensorMap

_WORDS = 16
_STAND_INS = 1 << 32, (1 << 46) + 48


def _encoded_at(view: TensorMap, address: int) -> tuple[int, ...]:
    kind = "TFLOAT32" if view.rounds_to_tf32 else f"UINT{8 * view.itemsize}"
    encoded = cuda.cuTensorMapEncodeTiled(
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(view.extents),
        address,
        list(map(bindings().cuuint64_t, view.extents)),
        list(map(bindings().cuuint64_t, view.strides)),
        list(map(bindings().cuuint32_t, (LINE_BYTES // view.itemsize, view.lines, 1))),
        list(map(bindings().cuuint32_t, (1, 1, 1))),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return tuple((ctypes.c_uint64 * _WORDS).from_address(encoded.getPtr()))


@lru_cache(4096)
def words_after_address(view: TensorMap) -> tuple[int, ...]:
    """A descriptor is its address and then these words, so a launch can bind it as it binds any pointer.

    CUDA does not document that layout, so it is checked for each map.
    """
    first, second = (_encoded_at(view, address) for address in _STAND_INS)
    if (first[0], second[0]) != _STAND_INS or first[1:] != second[1:]:
        raise DeviceError("This NVIDIA driver lays out tensor maps in a way that Braze does not know")
    return first[1:]
