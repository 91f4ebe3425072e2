"""The `sim` device."""

import ctypes
from collections.abc import Mapping
from functools import partial

from braze.devices.cpu.device import CpuDevice
from braze.devices.cpu.numpy_attention import numpy_attention
from braze.devices.cpu.numpy_convolution import numpy_convolution
from braze.devices.cpu.numpy_matmul import numpy_matmul
from braze.devices.cpu.steps import NativeStep, PythonStep, Step
from braze.devices.sim import abi
from braze.devices.sim.checks import check_executable
from braze.devices.sim.faults import raise_fault
from braze.devices.sim.scheduler import scheduler
from braze.devices.sim.state import STACKS_BYTES, Memory, State, shared_stride, stack_stride
from braze.errors import DeviceError
from braze.runtime.device import Program
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import KernelSpec, Slice
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.convolution import Conv
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.target import SIMULATED_H100, WARP

DEFAULT_SEED = 0


class SimDevice(CpuDevice):
    description = "Simulated NVIDIA H100"

    def __init__(self) -> None:
        self._entries = {name: scheduler().address(name) for name in ("launch", "fill", "reseed", *abi.SERVICES)}
        super().__init__(SIMULATED_H100, 1, {Matmul: numpy_matmul, Conv: numpy_convolution, Sdpa: numpy_attention})
        self._memory = Memory(self.target)
        self._state = ctypes.addressof(self._memory.state)
        self.set_seed(DEFAULT_SEED)

    def set_seed(self, seed: int | None) -> None:
        """Choose the order of blocks and threads in each later run. With None they go by their numbers."""

        def apply() -> None:
            self._memory.state.shuffled, self._memory.state.seed = seed is not None, seed or 0

        self._stream.submit(lambda idle: apply)

    def load(self, executable: Executable) -> Program:
        check_executable(executable, self.target)
        return super().load(executable)

    def _imports(self) -> Mapping[str, int]:
        return {name: self._entries[name] for name in abi.SERVICES}

    def _prologue(self, executable: Executable) -> list[Step]:
        aliased, first = dict(executable.aliases), len(executable.parameters)
        fresh = [Slice(first + i, 0, type.nbytes) for i, type in enumerate(executable.results) if i not in aliased]
        fresh.append(Slice(executable.arena_allocation, 0, executable.arena_bytes))
        fresh.append(Slice(executable.host_arena_allocation, 0, executable.host_arena_bytes))
        poison = [NativeStep(self._entries["fill"], (slice, slice.size, abi.POISON)) for slice in fresh]
        return [NativeStep(self._entries["reseed"], (self._state,)), *poison]

    def _launch_steps(self, entry: int, spec: KernelSpec) -> list[Step]:
        words: list[Slice | int] = [self._state, entry, *_shape(entry, spec)]
        words += self._memory.shared, spec.scratch_bytes, spec.scratch_bytes
        for index, buffer in enumerate(spec.buffers):
            words += buffer, buffer.size, 0 if index in spec.invariant else buffer.size
        return [
            NativeStep(self._entries["launch"], (*words, *spec.scalars)),
            PythonStep(partial(raise_fault, self._memory, spec), guard=self._state + State.fault.offset),
        ]


def _shape(entry: int, spec: KernelSpec) -> tuple[int, ...]:
    """The count of waves, and the words of `LAUNCH_SHAPE`."""
    made_for = abi.Preamble.from_address(entry - ctypes.sizeof(abi.Preamble))
    blocks, cluster, threads = spec.work.group_count, spec.work.cluster[0], spec.work.item_count
    if made_for.cluster != cluster:
        raise DeviceError(f"Kernel {spec.name} was made for clusters of {made_for.cluster}, but is given {cluster}")
    if made_for.cooperative and not spec.cooperative:
        raise DeviceError(f"Kernel {spec.name} is cooperative, but its launch is not")
    wave = max(blocks, 1) if spec.cooperative else cluster
    stack = stack_stride(made_for.frame_bytes, wave)
    if wave * threads * stack > STACKS_BYTES:
        raise DeviceError(f"Kernel {spec.name} is too long to simulate with {wave * threads} threads at once")
    thread_bits, regions = (max(threads, WARP) - 1).bit_length(), abi.FIRST_BUFFER_REGION + len(spec.buffers)
    return blocks // wave, wave, cluster, threads, thread_bits, stack, shared_stride(spec.scratch_bytes), regions
