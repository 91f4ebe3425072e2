"""What `braze.compile` and `braze.load` return."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from braze.errors import BrazeError
from braze.ir.callback import FRESH_KEY
from braze.ir.types import TensorType, elements_per_byte
from braze.runtime.arrays import DeviceArray, to_numpy
from braze.runtime.call import Argument, run
from braze.runtime.callbacks import Host, Read, callbacks_in, fresh_key
from braze.runtime.device import Device, Program
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.file_format import DamagedError, deserialise, serialise
from braze.runtime.process.forks import require_unforked
from braze.standalone.files import FilePath, read_file, replacing
from braze.standalone.inputs import Signature
from braze.standalone.portability import device_for, fitted


class KeysOnly(Host):
    """It has no function but `fresh_key`."""

    failed = False

    def call(self, index: int, operands: list[np.ndarray], read: Read) -> Sequence[np.ndarray]:
        if index != FRESH_KEY:
            raise LookupError(index)
        return fresh_key()

    def fail(self, error: BaseException) -> None:
        self.failed = True


def _as_unpacked(argument: Argument, device: Device) -> Argument:
    """An array of a packed type goes by way of the host, where each element has a byte."""
    if not isinstance(argument, np.ndarray) and argument.type.is_packed:
        argument = to_numpy(argument, device)
    is_packed = isinstance(argument, np.ndarray) and elements_per_byte(argument.dtype) > 1
    return np.asarray(argument).view(np.uint8) if is_packed else argument


class Compiled:
    """An executable that takes NumPy and DLPack arrays, by position or by name. Any thread may call it."""

    def __init__(self, saved: Saved) -> None:
        executable = saved.executable
        if any(callback.index != FRESH_KEY for callback in callbacks_in(executable.thunks)):
            raise BrazeError(
                f"{executable.name} calls Python functions (a callback, or jax.debug), so it runs only under JAX, "
                "in the program that defines them"
            )
        self.saved, self.name, self.target = saved, executable.name, executable.target
        unpacked, arrays = dict(saved.unpacked), enumerate(executable.parameters + executable.results)
        types = tuple(TensorType(type.shape, unpacked.get(index, type.dtype)) for index, type in arrays)
        self.inputs, self.results = dict(zip(saved.input_names, types)), types[len(executable.parameters) :]
        self.signature = Signature(self.name, self.inputs)

    def __repr__(self) -> str:
        return f"<{self.signature}, compiled for {self.target.device} {self.target.architecture}>"

    def __reduce__(self) -> tuple[type, tuple[Saved]]:
        """A process that receives it, as from `multiprocessing`, loads it for itself."""
        return Compiled, (self.saved,)

    @cached_property
    def _loaded(self) -> tuple[Program, Device]:
        device = device_for(self.saved.executable)
        return device.load(fitted(self.saved, device.target)), device

    def __call__(self, /, *arrays: Any, **named: Any) -> tuple[np.ndarray, ...]:
        """Run, and give the results in NumPy."""
        results = self.on_device(*arrays, **named)
        in_main_memory = self.target.device != "cuda"
        return tuple(to_numpy(result.shared, None) if in_main_memory else np.asarray(result) for result in results)

    def on_device(self, /, *arrays: Any, **named: Any) -> tuple[DeviceArray, ...]:
        """Run, wait, and leave the results in the device's memory."""
        require_unforked()
        bound = self.signature.bind(arrays, named)
        program, device = self._loaded
        arguments = [self.signature.argument(name, value, device) for name, value in bound.items()]
        if not self.saved.unpacked:
            return tuple(run(program, device, arguments, KeysOnly()))
        results = run(program, device, [_as_unpacked(each, device) for each in arguments], KeysOnly())
        return tuple(
            DeviceArray.holding(device, np.asarray(result).view(type.dtype)) if type.is_packed else result
            for result, type in zip(results, self.results)
        )

    def save(self, path: FilePath) -> None:
        """Write one file, which this release and every later one can `load`."""
        if self.target.device == "sim":
            raise BrazeError(f"{self.name} was compiled for the simulator, whose code cannot be saved")
        data = serialise(self.saved)
        with replacing(path) as file:
            file.write(data)


def load(path: FilePath) -> Compiled:
    """Read a saved executable and put it on its device. It holds machine code: trust it as you would a program."""
    return load_bytes(read_file(path), path)


def load_bytes(data: bytes, origin: FilePath) -> Compiled:
    try:
        compiled = Compiled(deserialise(data, Saved))
    except DamagedError as error:
        raise type(error)(f"{origin} cannot be loaded: {error}") from None
    _ = compiled._loaded
    return compiled
