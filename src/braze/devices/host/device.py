"""The `host` device."""

from functools import partial

from braze.devices.cpu.device import CpuDevice
from braze.devices.cpu.numpy_matmul import numpy_matmul
from braze.devices.cpu.steps import NativeStep, Step
from braze.devices.host.products import contraction_steps
from braze.devices.host.sorts import sort_steps
from braze.devices.host.target import host_target
from braze.runtime.executable.kernel import KernelSpec
from braze.runtime.libraries.contraction import Contraction
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.libraries.row_sort import RowSort


class HostDevice(CpuDevice):
    def __init__(self, sharers: int = 1) -> None:
        """It takes its share of the cores, as one of so many devices."""
        target = host_target()
        super().__init__(
            target,
            max(1, target.cores // sharers),
            {Contraction: partial(contraction_steps, target), Matmul: numpy_matmul, RowSort: sort_steps},
        )
        self.description = f"{target.architecture} CPU, {target.cores} core{'s' if target.cores > 1 else ''}"

    def _launch_steps(self, entry: int, spec: KernelSpec) -> list[Step]:
        return [NativeStep(entry, (*spec.buffers, *spec.scalars), spec.work.group_count)]
