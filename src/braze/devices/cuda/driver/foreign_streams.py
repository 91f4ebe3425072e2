"""Orders Braze's stream with those of other libraries, which use the same primary context."""

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.context import Context
from braze.runtime.executable.kernel import ALIGNMENT
from braze.runtime.memory.foreign_access import CUDA, Sharing

LEGACY_STREAM = 1
_UNORDERED = -1
"""The other library orders its work by itself."""


class CudaSharing(Sharing):
    alignment = ALIGNMENT  # which kernels and cuBLASLt have been promised; only a view fails to have it

    def __init__(self, context: Context, ordinal: int) -> None:
        self._context, self.location, self.stream = context, (CUDA, ordinal), int(context.stream)

    def precede(self, stream: int | None) -> None:
        if stream != _UNORDERED:
            self._order(int(self._context.stream), stream or LEGACY_STREAM)

    def follow(self, stream: int | None) -> None:
        self._order(stream or LEGACY_STREAM, int(self._context.stream))

    def _order(self, earlier: int, later: int) -> None:
        self._context.activate()
        event = cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            cuda.cuEventRecord(event, earlier)
            cuda.cuStreamWaitEvent(later, event, 0)
        finally:
            cuda.cuEventDestroy(event)
