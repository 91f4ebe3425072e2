"""Connections among the processes of one job. They carry the data of CPU devices, and tell when a process has ended.

Each process listens on the interface by which it reaches the job's coordinator, and accepts only those who know a
secret that it has left in the coordinator's store. Messages are plain bytes, and nothing is ever unpickled.
"""

import json
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue

from braze.errors import DeviceError
from braze.runtime.distributed.peers import Departure, Job, Place
from braze.runtime.process.service_threads import start_service

START_SECONDS = 120
"""How long a process waits for each of the others to start Braze."""
_HEADER = struct.Struct("<qii?")
"""The run, the receiver's rank, the sender's rank, and whether the message is a departure."""
_PROCESS = struct.Struct("<i")

Address = tuple[int, int]
"""A run, and a rank in it."""


def _interface_towards(coordinator: tuple[str, int]) -> tuple[socket.AddressFamily, str]:
    with socket.create_connection(coordinator, START_SECONDS) as probe:
        return probe.family, probe.getsockname()[0]


def _connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


class Network:
    """Lasts as long as the process. Making it waits until every process has made its own."""

    def __init__(self, job: Job, gpus: Sequence[str]) -> None:
        """`gpus` has the `Place.gpu` of each of this process's devices."""
        self.process = job.process
        self.lost: set[int] = set()
        """The processes that have ended."""
        self.on_loss: list[Callable[[int], None]] = []
        self._inboxes: dict[Address, SimpleQueue] = {}
        self._links: dict[int, tuple[Connection, threading.Lock]] = {}
        self._arrivals, self._secret = threading.Condition(), secrets.token_hex()
        family, host = _interface_towards(job.coordinator)
        listener = socket.create_server((host, 0), family=family, backlog=job.processes)
        start_service("listener", partial(self._accept, listener))
        card = {"address": listener.getsockname()[:2], "secret": self._secret, "gpus": list(gpus)}
        job.put(f"braze/{job.process}", json.dumps(card))
        self.places: list[Place] = []
        """The places of the devices of all processes."""
        for process in range(job.processes):
            card = json.loads(job.get(f"braze/{process}", START_SECONDS) or self._missing(process))
            self.places += [Place(id, process, gpu) for id, gpu in enumerate(card["gpus"], len(self.places))]
            if process < self.process:
                self._connect(process, card)
        for process in range(self.process + 1, job.processes):
            with self._arrivals:
                if not self._arrivals.wait_for(partial(self._links.__contains__, process), START_SECONDS):
                    self._missing(process)

    def _missing(self, process: int) -> str:
        raise DeviceError(f"Process {process} has not started Braze, or cannot be reached, after {START_SECONDS} s")

    def _connect(self, process: int, card: dict) -> None:
        try:
            link = _connection(socket.create_connection(tuple(card["address"]), START_SECONDS))
            answer_challenge(link, card["secret"].encode())
            link.send_bytes(_PROCESS.pack(self.process))
        except (OSError, EOFError, AuthenticationError) as error:
            raise DeviceError(f"Process {process} cannot be reached at {card['address'][0]}: {error}") from None
        start_service("network", partial(self._listen, process, link))
        self._links[process] = link, threading.Lock()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                start_service("network", partial(self._admit, _connection(listener.accept()[0])))

    def _admit(self, link: Connection) -> None:
        try:
            deliver_challenge(link, self._secret.encode())
            (process,) = _PROCESS.unpack(link.recv_bytes(_PROCESS.size))
        except (OSError, EOFError, AuthenticationError, struct.error):
            return link.close()
        with self._arrivals:
            self._links[process] = link, threading.Lock()
            self._arrivals.notify()
        self._listen(process, link)

    def _listen(self, process: int, link: Connection) -> None:
        with suppress(OSError, EOFError):
            while True:
                run, receiver, sender, departs = _HEADER.unpack(link.recv_bytes())
                data = link.recv_bytes()
                self.inbox((run, receiver)).put((sender, Departure(data.decode()) if departs else data))
        self.lost.add(process)
        for action in list(self.on_loss):
            action(process)

    def inbox(self, address: Address) -> SimpleQueue:
        """Messages may come before their run has started here."""
        return self._inboxes.setdefault(address, SimpleQueue())

    def close_inbox(self, address: Address) -> None:
        self._inboxes.pop(address, None)

    def send(self, process: int, address: Address, sender: int, message: bytes | Departure) -> None:
        link, lock = self._links[process]
        try:
            with lock:
                link.send_bytes(_HEADER.pack(*address, sender, isinstance(message, Departure)))
                link.send_bytes(message.reason.encode() if isinstance(message, Departure) else message)
        except OSError:
            raise DeviceError(f"A collective needs process {process}, which has ended") from None
