"""A device whose memory is main memory and whose programs the interpreter runs."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from braze.devices.cpu.bytecode import Code, Leaf
from braze.devices.cpu.foreign import foreign_steps
from braze.devices.cpu.interpreter import COPY_GROUP_BYTES, interpreter
from braze.devices.cpu.memory import main_memory_pool
from braze.devices.cpu.packed_launch import packed_steps
from braze.devices.cpu.program import CpuProgram
from braze.devices.cpu.routines import ROUTINES
from braze.devices.cpu.steps import CallbackStep, CollectiveStep, NativeStep, Step
from braze.devices.cpu.stream import Stream, Work
from braze.devices.cpu.workers import start_team
from braze.errors import DeviceError
from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.ir.foreign import ForeignCall
from braze.ir.sizes import ceil_div
from braze.native.jit import Library
from braze.runtime.device import Device, Fence, Program
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec
from braze.runtime.executable.launch_checks import check_dimensions, check_kernel
from braze.runtime.executable.staging import staged
from braze.runtime.executable.thunks import CopyThunk, KernelThunk, LibraryThunk
from braze.runtime.registry import symbol_of
from braze.runtime.target import Target

Implementation = Callable[[Any, LibraryThunk], list[Step]]
"""Resolves a library call, given its descriptor and its thunk."""

INLINE_COPY_BYTES = 1 << 20
MAX_STAGED_BYTES = 16 << 20
"""A larger upload waits for its turn, rather than hold a second copy meanwhile."""


class CpuDevice(Device):
    def __init__(self, target: Target, threads: int, libraries: Mapping[type, Implementation]) -> None:
        self.target = target
        self.libraries: dict[type, Implementation] = {**ROUTINES, ForeignCall: foreign_steps, **libraries}
        """The implementation of each library call, by the type of its descriptor."""
        self._team = start_team(threads, interpreter().library.address("work"))
        self._stream = Stream(target.device)
        self.pool, self.host_pool = main_memory_pool(self._stream), main_memory_pool(self._stream)
        self._images: WeakValueDictionary[bytes, Library] = WeakValueDictionary()

    @abstractmethod
    def _launch_steps(self, entry: int, spec: KernelSpec) -> list[Step]:
        """What runs the kernel whose code is at `entry`."""

    def _imports(self) -> Mapping[str, int]:
        """What kernels may call, besides the C library."""
        return {}

    def _prologue(self, executable: Executable) -> list[Step]:
        """What runs before the first thunk."""
        return []

    def load(self, executable: Executable) -> Program:
        made_for, here = ((target.device, target.architecture) for target in (executable.target, self.target))
        if made_for != here:
            raise DeviceError(f"{executable.name} was compiled for {' '.join(made_for)}, not for {' '.join(here)}")
        given, executable = executable, staged(executable)
        # Another thread may load the same image meanwhile, so entries come only from the copies that this one holds.
        libraries = {each.image: self._library(each.image) for each in executable.kernels if each.format == "object"}
        entries = [self._entry(kernel, libraries) for kernel in executable.kernels]
        code = Code(executable, self._prologue(executable), partial(self._resolve, executable, entries))
        pools = self.pool, self.host_pool
        return CpuProgram(given, code, [*libraries.values()], stream=self._stream, pools=pools, team=self._team)

    def _entry(self, kernel: LoaderSpec, libraries: Mapping[bytes, Library]) -> int:
        if kernel.format == "symbol":
            return symbol_of(kernel, self.target.device).address
        if kernel.format != "object":
            raise DeviceError(f"{kernel.entry} is code for a GPU, and cannot run on {self.target.device}")
        return libraries[kernel.image].address(kernel.entry)

    def _library(self, image: bytes) -> Library:
        library = self._images.get(image)
        if library is None:
            library = self._images[image] = Library(image, self._imports())
        return library

    def _resolve(self, executable: Executable, entries: list[int], thunk: Leaf) -> list[Step]:
        match thunk:
            case KernelThunk(kernel, spec):
                check_kernel(loader := executable.kernels[kernel], spec, self.target)
                check_dimensions(spec, self.target)
                if loader.packing is not None:
                    return packed_steps(entries[kernel], loader, spec)
                return self._launch_steps(entries[kernel], spec)
            case CopyThunk(source, destination):
                groups = ceil_div(source.size, COPY_GROUP_BYTES)
                return [NativeStep(interpreter().copy, (destination, source, source.size), groups)]
            case LibraryThunk(Callback() as callback, operands, results):
                return [CallbackStep(callback, operands + results)]
            case LibraryThunk(Collective() as collective, operands, results):
                return [CollectiveStep(collective, operands + results)]
            case LibraryThunk(call):
                if type(call) not in self.libraries:
                    raise DeviceError(f"The {self.target.device} device has no library for {type(call).__name__}")
                return self.libraries[type(call)](call, thunk)

    def upload(self, destination: int, host_source: int, size: int) -> None:
        def begin(idle: bool) -> Work | None:
            if not idle:
                return partial(ctypes.memmove, destination, ctypes.string_at(host_source, size), size)
            ctypes.memmove(destination, host_source, size)
            return None

        if size > MAX_STAGED_BYTES:
            self._move_in_turn(destination, host_source, size)
        else:
            self._stream.submit(begin)

    def download(self, host_destination: int, source: int, size: int) -> None:
        self._move_in_turn(host_destination, source, size)

    def _move_in_turn(self, destination: int, source: int, size: int) -> None:
        """Later work need not wait: it cannot have this memory before the caller is through with it."""
        self.fence().wait()
        ctypes.memmove(destination, source, size)

    def copy(self, destination: int, source: int, size: int) -> None:
        def begin(idle: bool) -> Work | None:
            if not idle or size > INLINE_COPY_BYTES:
                return partial(ctypes.memmove, destination, source, size)
            ctypes.memmove(destination, source, size)
            return None

        self._stream.submit(begin)

    def fence(self) -> Fence:
        return self._stream.fence()
