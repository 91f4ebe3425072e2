"""One device's NCCL communicators, through NVIDIA's bindings."""

import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from braze.devices.cuda import INSTALL_HINT
from braze.devices.cuda.driver.context import Context, EventFence
from braze.errors import DeviceError
from braze.ir.collective import Collective
from braze.ir.types import dtype_name
from braze.runtime.distributed.nccl_types import SUMMED_TYPES
from braze.runtime.distributed.peers import Peers

GRACE_SECONDS = 5
"""A process that ends may have done its part. Collectives that are still unfinished after this have failed."""
_BYTE, _SUM = SUMMED_TYPES["uint8"], 0
Group = tuple[int, ...]


def call_nccl(function: str, *arguments: Any) -> Any:
    """The first call loads the library. `function` may be a dotted name."""
    try:
        found: Any = importlib.import_module("nccl.bindings.nccl")
        for name in function.split("."):
            found = getattr(found, name)
        return found(*arguments)
    except Exception as error:  # the bindings and the loader each have exceptions of their own
        if type(error).__name__ == "NCCLError":
            raise DeviceError(f"NCCL's {function} failed with {error}. NCCL_DEBUG=WARN shows why.") from None
        raise DeviceError(f"NCCL's {function} cannot be called ({error}). {INSTALL_HINT}") from error


@contextmanager
def _as_one_launch() -> Iterator[None]:
    call_nccl("group_start")
    try:
        yield
    finally:
        call_nccl("group_end")


def _group_of(collective: Collective, peers: Peers) -> Group:
    return tuple(range(len(peers.places))) if collective.kind == "permute" else collective.group_of(peers.rank)


class Communicators:
    """There is one for each group of devices, for as long as the process lasts."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._open: dict[Group, Any] = {}
        """The open communicators, by the ids of their members."""
        self._processes: dict[Group, set[int]] = {}
        self._is_watching = False

    def prepare(self, collectives: Sequence[Collective], summary: bytes, peers: Peers) -> None:
        """NCCL would wait for ever for a rank that never comes. So all meet first, where a failure has a name.

        `summary` stands for all the program's collectives, on which the ranks must agree.
        """
        if peers.network and not self._is_watching:
            self._is_watching = True
            peers.network.on_loss.append(partial(self._abandon, peers.blame))
        peers.meet(range(len(peers.places)), summary)
        for group in dict.fromkeys(_group_of(collective, peers) for collective in collectives):
            if (ids := tuple(peers.places[rank].id for rank in group)) not in self._open:
                self._processes[ids] = {peers.places[rank].process for rank in group}
                self._open[ids] = self._join(group, peers)

    def _join(self, group: Group, peers: Peers) -> Any:
        own = peers.places[peers.rank]
        if peers.network and any(each.gpu == own.gpu and each.process != own.process for each in peers.network.places):
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            os.environ.setdefault("NCCL_HOSTID", f"{own.gpu}-{own.process}")
        self._context.activate()
        name = peers.meet(group, bytes(call_nccl("get_unique_id")) if peers.rank == group[0] else b"")
        identity = call_nccl("UniqueId.from_buffer", bytearray(name))
        return call_nccl("comm_init_rank", len(group), identity, group.index(peers.rank))

    def _abandon(self, blame: Callable[[DeviceError], object], process: int) -> None:
        """Runs on the thread that has noticed the end of a process. An abort frees the kernels that wait for it."""
        if not any(process in self._processes[ids] for ids in list(self._open)):
            return
        with suppress(DeviceError):
            time.sleep(GRACE_SECONDS / 2)  # in which this device's thread enqueues the rest of its run
            enqueued = EventFence(self._context)
            time.sleep(GRACE_SECONDS / 2)
            if not enqueued.reached() or self._lock.locked():
                blame(DeviceError(f"A collective needs process {process}, which has ended"))
                while self._open:  # all share one stream
                    call_nccl("comm_abort", self._open.popitem()[1])

    def enqueue(self, collective: Collective, addresses: Sequence[int], peers: Peers) -> None:
        """Enqueues a collective, given the addresses of its operands and then of its results."""
        group, kind = _group_of(collective, peers), collective.kind
        if (communicator := self._open.get(tuple(peers.places[rank].id for rank in group))) is None:
            raise DeviceError("A collective needs a process that has ended")
        rest = communicator, int(self._context.stream)
        sent, received = collective.routes(peers.rank)
        self._context.activate()
        with self._lock, _as_one_launch():
            for piece, source, destination in zip(collective.pieces, addresses, addresses[len(collective.pieces) :]):
                size = piece.nbytes
                if kind == "all_gather":
                    call_nccl(kind, source, destination, size, _BYTE, *rest)
                elif kind in ("all_reduce", "reduce_scatter"):
                    call_nccl(kind, source, destination, piece.size, SUMMED_TYPES[dtype_name(piece.dtype)], _SUM, *rest)
                else:
                    for function, start, routes in ("send", source, sent), ("recv", destination, received):
                        for peer, number in routes:
                            call_nccl(function, start + number * size, size, _BYTE, group.index(peer), *rest)
        # A library may wait for this GPU while it holds the GIL, which the other devices need to enqueue their halves.
        peers.greet({peer for peer, _ in sent + received})
