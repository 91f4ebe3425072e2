"""What a device implements.

A device has one stream: copies and launches take effect in the order of the calls, though perhaps
after those return. So memory may go back to the pool as soon as its last use has been enqueued.
Every method may be called from any thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from braze.runtime.callbacks import Host
from braze.runtime.distributed.peers import Peers
from braze.runtime.executable.executable import Executable
from braze.runtime.memory.foreign_access import Sharing
from braze.runtime.memory.pool import MemoryPool
from braze.runtime.target import Target

DECLINED = -1
QUICK_DOWNLOAD_BYTES = 64 << 10


class Shortcut(NamedTuple):
    """A launch that needs no Python: the address of a C function `int (void *argument, void *addresses)`.

    It returns zero, or `DECLINED` if it has done nothing and `Program.launch` must be called, or a status for `fail`.
    """

    function: int
    argument: int
    fail: Callable[[int], None]


class Fence(ABC):
    """A point in a device's stream."""

    @abstractmethod
    def reached(self) -> bool:
        """Whether all earlier work has ended. Never blocks."""

    @abstractmethod
    def wait(self) -> None:
        """Block, without the GIL, until all earlier work has ended. Raises `DeviceError` if it failed."""


class Program(ABC):
    """An executable loaded on a device. Dropping it frees what it holds, once its runs have ended."""

    executable: Executable
    shortcut: Shortcut | None = None

    @abstractmethod
    def launch(self, addresses: int, host: Host | None = None, peers: Peers | None = None) -> None:
        """Enqueue one run.

        `addresses` points to host memory with a 64-bit device address for each parameter and then each
        result; it is read before this returns. The program supplies its own constants and arena.
        `host` answers its callbacks, if it has any. `peers` joins it to the other devices, if it is sharded.
        """


class Device(ABC):
    target: Target
    description: str
    """A name for people, such as "NVIDIA H100 80GB HBM3"."""
    uuid = ""
    """The UUID of its GPU, which other devices may share."""
    pool: MemoryPool
    host_pool: MemoryPool
    """A pool of main memory that kernels and copies can reach, as they do the device's own."""
    sharing = Sharing()
    idle_probe: tuple[int, int] | None = None
    """The address of a C function `int (void *)`, and its argument, as with `cuStreamQuery` and a stream.

    It returns zero if everything enqueued has ended without error. It never blocks, and needs no GIL.
    With one, a caller that may not enter Python can wait for the device without another thread's help.
    """
    quick_download: tuple[int, int] | None = None
    """The address of a C function `int (void *, void *to_host, void *source, size_t size)`, and its first argument.

    It copies up to `QUICK_DOWNLOAD_BYTES`, for a device that has just been seen idle.
    Unless it returns zero, `download` must do the work.
    """

    def pool_for(self, on_host: bool) -> MemoryPool:
        return self.host_pool if on_host else self.pool

    def warm_up(self) -> None:  # noqa: B027
        """Load what most programs need, so that the first does not wait for it. It may take a while."""

    @abstractmethod
    def load(self, executable: Executable) -> Program: ...

    @abstractmethod
    def upload(self, destination: int, host_source: int, size: int) -> None:
        """Enqueue a copy from the host. The source may be changed as soon as this returns."""

    @abstractmethod
    def download(self, host_destination: int, source: int, size: int) -> None:
        """Copy to the host after all earlier work, and wait for it."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None:
        """Enqueue a copy within the device."""

    def copy_from(self, other: "Device", destination: int, source: int, size: int) -> None:
        """Enqueue a copy from a device of the same kind. If that has no `sharing.stream`, the source must be ready."""
        self.upload(destination, source, size)

    @abstractmethod
    def fence(self) -> Fence:
        """The point after everything enqueued so far."""
