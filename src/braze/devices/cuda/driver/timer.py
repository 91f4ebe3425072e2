"""Times work on the GPU."""

from collections.abc import Callable
from contextlib import ExitStack

from braze.devices.cuda.driver.api import cuda


def timed(stream: int, enqueue: Callable[[], object]) -> float:
    """The seconds that the GPU spends on what `enqueue` adds to `stream`. It waits for that to end."""
    with ExitStack() as cleanup:
        start, end = events = [cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DEFAULT) for _ in range(2)]
        for event in events:
            cleanup.callback(cuda.cuEventDestroy, event)
        cuda.cuEventRecord(start, stream)
        enqueue()
        cuda.cuEventRecord(end, stream)
        cuda.cuEventSynchronize(end)
        return cuda.cuEventElapsedTime(start, end) / 1000
