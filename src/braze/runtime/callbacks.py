"""The host's side of a program that calls Python functions."""

import itertools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from braze.errors import BrazeError, HandlerError
from braze.ir.callback import Callback
from braze.ir.packing import packed, unpacked
from braze.ir.types import TensorType
from braze.native.memory import memory_at
from braze.runtime.executable.thunks import CaseThunk, LibraryThunk, Thunk, sequences

Read = Callable[[int, int, int], object]
"""Takes a host address, a device address and a size, and copies to the host while the device stands still."""


_keys = itertools.count()


def fresh_key() -> list[np.ndarray]:
    """The function that every program has, which seeds `stablehlo.rng`."""
    return [np.asarray(next(_keys), np.uint64)]


def failure_of(error: BaseException) -> str:
    return "A callback failed.\n" + "".join(traceback.format_exception(error)).rstrip()


class Host(ABC):
    """Answers the callbacks of one run, one at a time, on a thread of the device's."""

    @abstractmethod
    def call(self, index: int, operands: list[np.ndarray], read: Read) -> Sequence[np.ndarray]:
        """It may keep the operands. It must not give the device work, nor wait for it."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """A call has raised. The run makes no more calls and ends early, with its results undefined."""

    def handler_failed(self, error: HandlerError) -> None:
        """The run ends early in the same way. If this raises, the device reports the failure."""
        raise error

    def answer(self, callback: Callback, addresses: Sequence[int], read: Read) -> bool:
        """Make a call on host memory, given an address for each slice of its thunk. Returns whether it succeeded."""
        remaining = iter(addresses)

        def memory(type: TensorType) -> np.ndarray:
            return np.frombuffer(memory_at(next(remaining), type.nbytes) if type.size else bytearray(), np.uint8)

        try:
            operands = [unpacked(memory(type).copy(), type) for type in callback.operands]
            for type, result in zip(callback.results, self.call(callback.index, operands, read), strict=True):
                memory(type)[:] = packed(np.broadcast_to(np.asarray(result, type.dtype), type.shape))
        except BaseException as error:
            self.fail(error)
            return False
        return True


def require_host(host: Host | None, name: str) -> Host:
    if host is None:
        raise BrazeError(f"{name} calls Python functions, so it runs only in the JAX program that defines them")
    return host


def callbacks_in(thunks: Sequence[Thunk], branches: bool = True) -> Iterator[Callback]:
    """All the callbacks in some thunks, or those that lie outside every branch."""
    for thunk in thunks:
        if isinstance(thunk, LibraryThunk) and isinstance(thunk.call, Callback):
            yield thunk.call
        elif branches or not isinstance(thunk, CaseThunk):
            for sequence in sequences(thunk):
                yield from callbacks_in(sequence, branches)
