"""One NVIDIA GPU as a device."""

import ctypes
import threading
from contextlib import nullcontext, suppress
from functools import cached_property

import numpy as np

from braze.devices.cuda.callbacks.mailbox import Mailbox, Sites
from braze.devices.cuda.collectives.copies import GpuMover
from braze.devices.cuda.collectives.session import Session
from braze.devices.cuda.collectives.stream import CollectiveStream
from braze.devices.cuda.driver.api import cuda, entry_point
from braze.devices.cuda.driver.context import REENTERED, Context, EventFence
from braze.devices.cuda.driver.foreign_streams import CudaSharing
from braze.devices.cuda.driver.gpu import Gpu
from braze.devices.cuda.driver.modules import Modules
from braze.devices.cuda.driver.quick_download import QuickDownload
from braze.devices.cuda.driver.transfers import Transfers
from braze.devices.cuda.graphs.launcher import Door, launcher
from braze.devices.cuda.graphs.replay import replay_for
from braze.devices.cuda.graphs.segments import Segmenter
from braze.devices.cuda.graphs.steps import Lowering, is_capturable
from braze.devices.cuda.libraries.dispatch import Libraries
from braze.errors import DeviceError, OutOfMemoryError
from braze.runtime.callbacks import Host, callbacks_in, require_host
from braze.runtime.device import Device, Fence, Program, Shortcut
from braze.runtime.distributed.peers import Peers
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.staging import staged
from braze.runtime.executable.thunks import collectives_in
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.memory.pool import MemoryPool


class CudaDevice(Device):
    def __init__(self, ordinal: int = 0) -> None:
        self.gpu = Gpu(ordinal)
        self.target, self.description, self.uuid = self.gpu.target, self.gpu.name, self.gpu.uuid
        self.context = Context(self.gpu)
        self.idle_probe = entry_point("cuStreamQuery"), int(self.context.stream)
        self.sharing = CudaSharing(self.context, ordinal)
        self.pool = MemoryPool(self._acquire, self._give_back, self.gpu.memory_bytes)
        self.host_pool = MemoryPool(self._pin, self._unpin)
        self._modules, self._libraries = Modules(self.context), Libraries(self, self.context)
        self._transfers = Transfers(self.context)
        self._quick = QuickDownload(self.context)
        self.quick_download = self._quick.function, self._quick.argument

    @cached_property
    def mailbox(self) -> Mailbox:
        return Mailbox(self.context)

    @cached_property
    def collective_stream(self) -> CollectiveStream:
        return CollectiveStream(self.context)

    def _acquire(self, size: int) -> int | None:
        self.context.activate()
        with suppress(OutOfMemoryError):
            return self._allocate(size)
        cuda.cuStreamSynchronize(self.context.stream)  # enqueued frees return their memory only now
        self.context.collect()
        with suppress(OutOfMemoryError):
            return self._allocate(size)
        return None

    def _allocate(self, size: int) -> int:
        return int(
            cuda.cuMemAllocAsync(size, self.context.stream) if self.gpu.has_memory_pools else cuda.cuMemAlloc(size)
        )

    def _give_back(self, address: int, size: int) -> None:
        self.context.activate()
        if self.gpu.has_memory_pools:
            cuda.cuMemFreeAsync(address, self.context.stream)
        else:
            cuda.cuStreamSynchronize(self.context.stream)
            cuda.cuMemFree(address)

    def _pin(self, size: int) -> int | None:
        self.context.activate()
        with suppress(OutOfMemoryError):
            return int(cuda.cuMemHostAlloc(size, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        return None

    def _unpin(self, address: int, size: int) -> None:
        self.fence().wait()
        cuda.cuMemFreeHost(address)

    def warm_up(self) -> None:
        self.context.activate()
        launcher()
        self._libraries.open(Matmul)

    def load(self, executable: Executable) -> Program:
        if executable.target.device != "cuda":
            raise DeviceError(f"{executable.name} was compiled for the {executable.target.device} device, not for cuda")
        self.context.activate()
        self.context.collect()
        callbacks = list(callbacks_in(executable.thunks))
        sites = Sites(self.mailbox, executable, callbacks) if callbacks else None
        lowering = Lowering(staged(executable), self.gpu, self._modules, self._libraries, sites)
        return CudaProgram(self, executable, lowering)

    def upload(self, destination: int, host_source: int, size: int) -> None:
        self._transfers.upload(destination, host_source, size)

    def download(self, host_destination: int, source: int, size: int) -> None:
        if size:
            self._transfers.download(host_destination, source, size)
            self._quick.pin()
        else:
            self.fence().wait()
        self.context.collect()

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.context.activate()
            cuda.cuMemcpyAsync(destination, source, size, self.context.stream)

    def copy_from(self, other: Device, destination: int, source: int, size: int) -> None:
        assert isinstance(other, CudaDevice)
        sender = GpuMover(other.context)
        sender.reclaim(GpuMover(self.context).take([destination], [size], sender.offer([source], [size], True)))

    def fence(self) -> Fence:
        return EventFence(self.context)


class CudaProgram(Program):
    def __init__(self, device: CudaDevice, executable: Executable, lowering: Lowering) -> None:
        self.executable = executable
        self._pool, self._host_pool, self._lock = device.pool, device.host_pool, threading.RLock()
        self._bar = launcher().bar
        self._sites, self._arena = lowering.sites, executable.arena_allocation
        self._table = np.array([0] * (self._arena + 2) + [*(self._sites.addresses if self._sites else ())], np.int64)
        self._table_address = self._table.ctypes.data
        self._last_host_arena: int | None = None
        self._arena_bytes = lowering.arena_bytes
        arena_class = device.pool.size_class(self._arena_bytes) if self._arena_bytes else None
        self._door = Door(given_bytes=8 * executable.constants_allocation, arena_class=arena_class)
        if lowering.private_bytes:
            # Releasing calls no driver function, and the stream orders the block's next use after our last.
            self._private = device.pool.allocate(lowering.private_bytes)
            private = self._table[executable.constants_allocation] = self._private.address
            constants = np.frombuffer(executable.constants, np.uint8)
            device.upload(private, constants.ctypes.data, constants.size)
        aliases = {len(executable.parameters) + result: parameter for result, parameter in executable.aliases}
        collectives, has_nccl = (
            collectives_in(executable.thunks) if executable.partitioning else (),
            executable.target.has_nccl,
        )
        self._session = (
            Session(device.context, device.collective_stream, collectives, has_nccl) if collectives else None
        )
        if not all(map(is_capturable, lowering.steps)):
            self._enqueue = Segmenter(device, device.context, self._table, aliases, self._session).replay(
                lowering.steps
            )
            return
        replay = replay_for(device.context, self._table, lowering.steps, aliases)
        self._enqueue, self._door.run = replay.enqueue, replay.native_run
        if replay.native_run and not (self._sites or executable.host_arena_bytes):
            self.shortcut = Shortcut(launcher().enter, ctypes.addressof(self._door), replay.fail)

    def launch(self, addresses: int, host: Host | None = None, peers: Peers | None = None) -> None:
        if self._sites is None:
            return self._launch(addresses, peers)
        host = require_host(host, self.executable.name)
        self._sites.mailbox.launch(lambda: self._launch(addresses, peers), self._sites, host)

    def _launch(self, addresses: int, peers: Peers | None) -> None:
        door, arena, host_arena = self._door, None, None
        with self._lock:
            if door.barred:
                raise DeviceError(REENTERED)
            try:
                self._bar(ctypes.addressof(door))
                ctypes.memmove(self._table_address, addresses, door.given_bytes)
                if self._arena_bytes:
                    # Most nodes touch the arena, so the block that it had last time saves the largest patch.
                    arena = self._pool.allocate(self._arena_bytes, door.last_arena)
                    door.last_arena, self._table[self._arena] = arena.value, arena.address
                if size := self.executable.host_arena_bytes:
                    host_arena = self._host_pool.allocate(size, self._last_host_arena)
                    self._last_host_arena, self._table[self._arena + 1] = host_arena.value, host_arena.address
                with self._session.among(peers) if self._session else nullcontext():
                    self._enqueue()
            finally:
                door.barred = False
                arena = host_arena = None  # a traceback would keep them
