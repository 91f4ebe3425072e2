"""Fourier transforms through cuFFT, whose calls can be captured."""

import math
import threading
from collections.abc import Sequence

from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.libraries.dispatch import RoutineLibrary
from braze.devices.cuda.libraries.math_libraries import cufft
from braze.errors import InvalidProgramError
from braze.ir.linalg import Fft
from braze.ir.types import C128

_FORWARD, _INVERSE = -1, 1
_KINDS = {
    "FFT": ("c2c", "z2z", (_FORWARD,)),
    "IFFT": ("c2c", "z2z", (_INVERSE,)),
    "RFFT": ("r2c", "d2z", ()),
    "IRFFT": ("c2r", "z2d", ()),
}
"""The library's names in single and double precision, and the direction if it takes one."""
_TYPES = {"c2c": 0x29, "r2c": 0x2A, "c2r": 0x2C, "z2z": 0x69, "d2z": 0x6A, "z2d": 0x6C}
"""cufftType."""


class FftPlan:
    def __init__(self, context: Context, call: Fft) -> None:
        if call.kind == "IRFFT" and not call.spoils_input:
            raise InvalidProgramError(f"cuFFT would overwrite the operand of {call}")
        single, double, self._direction = _KINDS[call.kind]
        name = double if call.dtype == C128 else single
        self._function, self._source = f"exec_{name}", 2 if call.spoils_input else 0
        self._lock = threading.Lock()  # the stream and the workspace are part of the handle
        dense = 0, 1, 0  # with no embedding, the stride and the distance are ignored
        shape = len(call.lengths), list(call.lengths), *dense, *dense, _TYPES[name], math.prod(call.batch)
        with context.capture_lock:  # planning loads code and may synchronise, which would spoil a capture
            self._handle = cufft("create")
            context.dispose_after(self, cufft, "destroy", self._handle)
            cufft("set_auto_allocation", self._handle, 0)
            self.workspace_bytes: int = cufft("make_plan_many64", self._handle, *shape)

    def enqueue(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        with self._lock:
            cufft("set_stream", self._handle, stream)
            if self.workspace_bytes:
                cufft("set_work_area", self._handle, workspace)
            cufft(self._function, self._handle, addresses[self._source], addresses[1], *self._direction)


class Cufft(RoutineLibrary[Fft]):
    def make_plan(self, call: Fft) -> FftPlan:
        return FftPlan(self.context, call)
