"""Arrays in a device's memory, for callers other than JAX."""

from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from braze.ir.packing import packed, unpacked
from braze.ir.types import DType, Shape, TensorType
from braze.runtime.device import Device
from braze.runtime.memory.borrowed_arrays import drop_finished, keep_until_read
from braze.runtime.memory.dlpack import SharedArray
from braze.runtime.memory.foreign_access import CPU
from braze.runtime.process.forks import require_unforked

_PINNED = 3
"""DLPack's type of device for main memory that CUDA has locked."""

_returned: deque["DeviceArray"] = deque()
"""Arrays that another library has let go of. That can happen on any thread, where the driver must not be called."""


def _take_back() -> None:
    """The borrower may have left work on the default stream, which any reuse of the memory must follow."""
    with suppress(IndexError):  # another thread took the last
        require_unforked()
        while _returned:
            array = _returned.popleft()
            array.device.sharing.follow(None)


class DeviceArray:
    """Dense memory from the device's pool. `np.asarray` copies it to the host, and DLPack shares it."""

    def __init__(self, device: Device, type: TensorType, on_host: bool = False) -> None:
        _take_back()
        drop_finished()
        self.device, self.type = device, type
        self._lease = device.pool_for(on_host).allocate(type.nbytes)
        self.address = self._lease.address

    @staticmethod
    def holding(device: Device, source: "np.ndarray | SharedArray") -> "DeviceArray":
        """A copy of a NumPy array, or of dense memory on the device."""
        if isinstance(source, SharedArray):
            array = DeviceArray(device, source.type)
            try:
                device.copy(array.address, source.address, source.type.nbytes)
            finally:
                if not isinstance(source.owner, DeviceArray):
                    keep_until_read(device, source.owner)
        else:
            array, memory = DeviceArray(device, TensorType(source.shape, source.dtype)), packed(source)
            device.upload(array.address, memory.ctypes.data, memory.size)
        return array

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shared(self) -> SharedArray:
        return SharedArray(self, self.address, self.type)

    def __repr__(self) -> str:
        return f"DeviceArray({self.type} on {self.device.target.device})"

    def __copy__(self, memo: object = None) -> "DeviceArray":
        """Python's own copy would have the same address, and no claim to it."""
        return DeviceArray.holding(self.device, self.shared)

    __deepcopy__ = __copy__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        require_unforked()
        if copy is False:
            raise ValueError("An array in a device's memory must be copied to NumPy")
        memory = np.empty(self.type.nbytes, np.uint8)
        self.device.download(memory.ctypes.data, self.address, memory.size)
        return np.asarray(unpacked(memory, self.type), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.sharing.location

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        require_unforked()
        sharing = self.device.sharing
        if dl_device not in (None, sharing.location):
            raise BufferError(f"{self} cannot be shared with DLPack's device {dl_device}")
        array = self.__copy__() if copy else self
        if sharing.stream is None:
            self.device.fence().wait()
        sharing.precede(stream)
        return SharedArray.lent(array.address, self.type, partial(_returned.append, array)).capsule(sharing.location)


def borrow(value: Any, device: Device, stream: int | None) -> np.ndarray | SharedArray:
    """An array of any library: in NumPy if it is in main memory, or else in place and ready for use on `stream`."""
    if isinstance(value, DeviceArray):
        return value.shared if value.device is device else np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, None if value.dtype.isnative else value.dtype.newbyteorder())
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"a {type(value).__name__} is neither a NumPy array nor a DLPack array")
    location = tuple(map(int, value.__dlpack_device__()))
    if location[0] in (CPU, _PINNED):
        return to_numpy(SharedArray.from_capsule(value.__dlpack__()), None)
    if location != device.sharing.location:
        raise BufferError(f"it is on DLPack's device {location}, and not on {device.description}")
    return SharedArray.from_capsule(value.__dlpack__(stream=stream))


def to_numpy(shared: SharedArray, device: Device | None) -> np.ndarray:
    """A view of main memory, or a copy of a device's or of what is packed."""
    shape, dtype = shared.type.shape, shared.type.dtype
    if not shared.type.size:
        return np.empty(shape, dtype)
    span = shared.span
    memory = np.empty(span.type.nbytes, np.uint8) if device else np.asarray(span)
    if device:
        device.download(memory.ctypes.data, span.address, memory.nbytes)
    if shared.type.is_packed:
        return unpacked(memory, shared.type)
    strides = shared.strides and [stride * dtype.itemsize for stride in shared.strides]
    return np.ndarray(shape, dtype, memory, shared.address - span.address, strides)
