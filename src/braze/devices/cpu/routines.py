"""Linear algebra and Fourier transforms, through SciPy."""

import numpy as np

from braze.devices.cpu.steps import PythonStep, Step
from braze.ir.lapack import run_routine
from braze.ir.linalg import Fft, Linalg, Routine
from braze.native.memory import memory_at
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.routines import check_buffers


def _scipy_routine(call: Routine, thunk: LibraryThunk) -> list[Step]:
    check_buffers(call, thunk)
    slices = thunk.operands + thunk.results

    def run(*addresses: int) -> None:
        run_routine(call, [np.frombuffer(memory_at(at, part.size), np.uint8) for part, at in zip(slices, addresses)])

    return [PythonStep(run, slices)]


ROUTINES = {Fft: _scipy_routine, Linalg: _scipy_routine}
