"""Launches a kernel whose parameters are packed. Like a library's call, it is recorded again when addresses move."""

import ctypes
from collections.abc import Sequence

from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.driver.launch_configuration import configure_launch
from braze.devices.cuda.driver.modules import Function
from braze.devices.cuda.libraries.dispatch import DirectPlan
from braze.runtime.executable.kernel import KernelSpec
from braze.runtime.executable.launch_checks import check_sizes
from braze.runtime.executable.parameters import Packing, PackingFunction, pack


class PackedLaunch:
    workspace_bytes = 0

    def __init__(self, function: Function, packing: Packing | PackingFunction, spec: KernelSpec) -> None:
        self._function, self._packing, self._spec = function, packing, spec
        self._sizes = function.parameter_sizes()

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        parameters = pack(self._packing, addresses, self._spec.scalars)
        check_sizes(self._spec.name, list(map(len, parameters)), self._sizes)
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)  # the driver copies what they point to
        cuda.cuLaunchKernelEx(
            configure_launch(self._spec, stream), self._function.handle, ctypes.addressof(pointers), 0
        )


class CooperativePackedLaunch(PackedLaunch, DirectPlan):
    """Outside any graph, where nothing can run beside it or start early behind it."""
