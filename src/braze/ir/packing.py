"""Types of under eight bits, which share bytes in a device's memory and take one each in NumPy.

The elements are packed in row-major order, with no gap between rows, from the low bits of each byte up. That is XLA's
order, which FFI handlers expect. The spare bits of the last byte may hold anything.
"""

import numpy as np

from braze.ir.types import U8, DType, TensorType, elements_per_byte

_CHUNK_BYTES = 1 << 16
"""NumPy makes a pass for each operation, so the work goes in pieces that stay in the cache."""


def _fields(dtype: DType) -> list[tuple[int, int]]:
    """For each element of a byte: how far it moves when it gets a byte of its own, and its mask before that."""
    width = 8 // elements_per_byte(dtype)
    return [((8 - width) * index, (2**width - 1) << width * index) for index in range(elements_per_byte(dtype))]


def packed(array: np.ndarray) -> np.ndarray:
    """The bytes of an array as a device holds them. They are the array's own if it is dense and of a wider type."""
    elements, count = np.ascontiguousarray(array).reshape(-1).view(U8), elements_per_byte(array.dtype)
    if count == 1:
        return elements
    memory = np.zeros(TensorType(array.shape, array.dtype).nbytes, U8)
    for start in range(0, memory.size, _CHUNK_BYTES):
        piece, part = elements[start * count : (start + _CHUNK_BYTES) * count], memory[start : start + _CHUNK_BYTES]
        words = np.concatenate([piece, np.zeros(-piece.size % count, U8)]).view(f"u{count}")
        for distance, mask in _fields(array.dtype):
            part |= (words >> distance).astype(U8) & mask
    return memory


def unpack_into(array: np.ndarray, memory: np.ndarray) -> None:
    """Fills a dense array of a packed type from a device's bytes."""
    elements, count = array.reshape(-1).view(U8), elements_per_byte(array.dtype)
    for start in range(0, memory.size, _CHUNK_BYTES):
        part = memory[start : start + _CHUNK_BYTES].astype(f"u{count}")
        words = sum((part & mask) << distance for distance, mask in _fields(array.dtype))
        piece = elements[start * count : (start + _CHUNK_BYTES) * count]
        piece[:] = np.asarray(words).view(U8)[: piece.size]


def unpacked(memory: np.ndarray, type: TensorType) -> np.ndarray:
    """Undoes `packed`. It is a view of `memory`, unless the type is a packed one."""
    if not type.is_packed:
        return np.ndarray(type.shape, type.dtype, memory)
    array = np.empty(type.shape, type.dtype)
    unpack_into(array, memory)
    return array
