"""Lets a profiler stand between a program and its device."""

from collections.abc import Callable

from braze.runtime.callbacks import Host
from braze.runtime.device import Device, Program
from braze.runtime.distributed.peers import Peers

RECORDERS: dict[Device, Callable[[Program], Program]] = {}
"""For each device that is being recorded, what gives the program to launch in place of another."""


class Recordable(Program):
    def __init__(self, device: Device, program: Program) -> None:
        self._device, self._program = device, program
        self.executable, self.shortcut = program.executable, program.shortcut

    def launch(self, addresses: int, host: Host | None = None, peers: Peers | None = None) -> None:
        recorder = RECORDERS.get(self._device)  # which keeps its log allocated until the run is in the stream
        (recorder(self._program) if recorder else self._program).launch(addresses, host, peers)
