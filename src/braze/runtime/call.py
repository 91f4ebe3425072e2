"""Runs a program on arrays, and waits for it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from braze.errors import BrazeError, DeviceError
from braze.ir.types import TensorType
from braze.runtime.arrays import DeviceArray
from braze.runtime.callbacks import Host
from braze.runtime.device import Device, Program
from braze.runtime.executable.executable import Executable
from braze.runtime.memory.borrowed_arrays import drop_finished, keep_until_read
from braze.runtime.memory.dlpack import SharedArray

Argument = np.ndarray | SharedArray
"""An array in the host's memory, or a dense one in the device's."""


def placed(executable: Executable, device: Device, arguments: Sequence[Argument]) -> list[Any]:
    """Memory on the device for each parameter and then each result. No argument is ever overwritten."""
    aliases = dict(executable.aliases)
    overwritten = set(aliases.values())
    arrays: list[Any] = [
        DeviceArray.holding(device, argument)
        if isinstance(argument, np.ndarray) or index in overwritten or argument.address % device.sharing.alignment
        else argument
        for index, argument in enumerate(arguments)
    ]
    for index, type in enumerate(executable.results):
        arrays.append(arrays[aliases[index]] if index in aliases else DeviceArray(device, type))
        arrays[-1].type = type  # a donor has only the same size
    return arrays


def launch(program: Program, device: Device, arrays: Sequence[Any], host: Host | None) -> None:
    addresses = np.array([array.address for array in arrays], np.uint64)
    try:
        program.launch(addresses.ctypes.data, host)
        device.fence().wait()
    except BaseException:  # the run may go on
        with suppress(DeviceError):  # a device that can make no fence runs nothing
            keep_until_read(device, [array for array in arrays if isinstance(array, SharedArray)])
        raise
    drop_finished()


def run(program: Program, device: Device, arguments: Sequence[Argument], host: Host | None = None) -> list[DeviceArray]:
    """The arguments have the types of the parameters."""
    arrays = placed(program.executable, device, arguments)
    launch(program, device, arrays, host)
    return arrays[len(arguments) :]


def call(program: Program, device: Device, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Upload `arrays`, run once, and return the results."""
    executable = program.executable
    arrays = [np.asarray(array) for array in arrays]
    given = tuple(TensorType(array.shape, array.dtype) for array in arrays)
    if given != executable.parameters:
        expected, found = (", ".join(map(str, types)) for types in (executable.parameters, given))
        raise BrazeError(f"{executable.name} takes ({expected}), but was given ({found})")
    return [np.asarray(result) for result in run(program, device, arrays)]
