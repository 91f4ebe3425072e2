"""Times each thunk where it stands in the program, with its real data and with the caches as they really are.

A *stamp* is a tiny kernel that adds the time to a total, or subtracts it. One goes before each thunk and one after.
All write the same totals, and claim to write something that their thunk writes, so nothing overlaps them.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from braze.devices.cpu.interpreter import define_entry
from braze.devices.cuda.graphs import support_kernels
from braze.errors import DeviceError
from braze.ir.types import I64, U8, TensorType
from braze.native.builder import Module
from braze.native.clock import clock
from braze.native.jit import compile_object
from braze.runtime.arrays import DeviceArray
from braze.runtime.call import Argument, launch, placed, run
from braze.runtime.device import Device
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice
from braze.runtime.executable.thunks import (
    KernelThunk,
    LibraryThunk,
    Thunk,
    accesses,
    leaves,
    sequences,
    with_sequences,
)
from braze.standalone.compiled import KeysOnly

_STAMP = support_kernels.stamp().entry
_SLOT_BYTES = 16
"""A total of nanoseconds, and a count of stamps."""
_EMPTY_PAIRS = 5
_MOST_RUNS, _LONG_SECONDS = 6, 0.3


def _host_stamp() -> LoaderSpec:
    """The counterpart of `support_kernels.stamp` for `host`."""
    module = Module()
    f = define_entry(module, _STAMP)
    words = f.parameters[0]
    slot = f.offset(f.load_word(words, 0, "ptr"), f.load_word(words, 2))
    f.store_word(slot, 0, f.add(f.load_word(slot, 0), f.mul(clock(f), f.load_word(words, 3))))
    f.store_word(slot, 1, f.add(f.load_word(slot, 1), 1))
    return LoaderSpec("object", compile_object(module), _STAMP, 4)


def anchor_of(thunk: Thunk, default: Slice) -> Slice:
    """What a stamp claims to write, to keep its place beside `thunk`. A workspace may go unused, so is no good."""
    written = thunk.results if isinstance(thunk, LibraryThunk) else accesses(thunk)[1]
    return max(written, key=lambda part: part.size, default=default)


def _stamped(executable: Executable, totals: TensorType) -> Executable:
    """Every allocation becomes a parameter, and so keeps its number. The totals are last, and the first result."""
    sizes = executable.allocation_sizes[executable.constants_allocation :]
    parameters = (*executable.parameters, *executable.results, *(TensorType((size,), U8) for size in sizes), totals)
    whole, slots = Slice(len(parameters) - 1, 0, totals.nbytes), itertools.count()

    def between_stamps(thunks: Sequence[Thunk], written: Slice) -> list[Thunk]:
        offset = next(slots) * _SLOT_BYTES
        spec = KernelSpec(_STAMP, support_kernels.ONE_THREAD, (whole, written), frozenset())
        start, stop = (KernelThunk(len(executable.kernels), replace(spec, scalars=(offset, sign))) for sign in (-1, 1))
        return [start, *thunks, stop]

    def stamped(thunks: Sequence[Thunk]) -> tuple[Thunk, ...]:
        return tuple(each for thunk in thunks for each in stamp(thunk))

    def stamp(thunk: Thunk) -> list[Thunk]:
        if sequences(thunk):
            return [with_sequences(thunk, stamped)]
        return between_stamps([thunk], anchor_of(thunk, whole))

    thunks = [*stamped(executable.thunks), *(each for _ in range(_EMPTY_PAIRS) for each in between_stamps([], whole))]
    overwritten = [whole.allocation, *(parameter for _, parameter in executable.aliases)]
    return Executable(
        executable.name,
        executable.target,
        parameters,
        tuple(parameters[index] for index in overwritten),
        tuple(thunks),
        (*executable.kernels, support_kernels.stamp() if executable.target.is_gpu else _host_stamp()),
        aliases=tuple(enumerate(overwritten)),
        host_arrays=frozenset({executable.host_arena_allocation}),
    )


def _runs() -> Iterator[KeysOnly]:
    """The first is cold, so there are always two."""
    for count in range(_MOST_RUNS):
        start = time.perf_counter()
        yield (host := KeysOnly())
        if host.failed:
            raise DeviceError("it calls a Python function, which only JAX can give it")
        if count and time.perf_counter() - start > _LONG_SECONDS:
            return


def time_thunks(executable: Executable, device: Device, arguments: Sequence[Argument]) -> list[tuple[int, float]]:
    """For each of its `leaves`, how often that runs, and its seconds in all."""
    totals = TensorType((len(list(leaves(executable.thunks))) + _EMPTY_PAIRS, 2), I64)
    program = device.load(_stamped(executable, totals))
    memory = [DeviceArray(device, type) for type in executable.results]
    memory.append(DeviceArray.holding(device, np.frombuffer(executable.constants, np.uint8)))
    memory.append(DeviceArray(device, TensorType((executable.arena_bytes,), U8)))
    memory.append(DeviceArray(device, TensorType((executable.host_arena_bytes,), U8), on_host=True))
    given = [*arguments, *(array.shared for array in memory), np.zeros(totals.shape, I64)]
    samples = np.array([np.asarray(run(program, device, given, host)[0]) for host in _runs()])[1:]
    nanoseconds, counts = np.median(samples[..., 0], axis=0), samples[-1, :, 1] // 2
    seconds = np.maximum(nanoseconds - counts * np.median(nanoseconds[-_EMPTY_PAIRS:]), 0) / 1e9
    return list(zip(counts.tolist(), seconds.tolist()))[:-_EMPTY_PAIRS]


def time_whole(executable: Executable, device: Device, arguments: Sequence[Argument]) -> float:
    program, seconds = device.load(executable), []
    for host in _runs():
        arrays = placed(executable, device, arguments)
        device.fence().wait()
        start = time.perf_counter()
        launch(program, device, arrays, host)
        seconds.append(time.perf_counter() - start)
        del arrays  # so that the next run gets the same addresses
    return min(seconds)
