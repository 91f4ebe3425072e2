"""Sorts through NumPy, whose vectorised quicksort on one core outruns a sorting network on many."""

import numpy as np

from braze.devices.cpu.numpy_strided import strided_steps
from braze.devices.cpu.steps import Step
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.row_sort import RowSort


def _sort(operand: np.ndarray, result: np.ndarray) -> None:
    result[...] = operand
    result.sort()


def sort_steps(call: RowSort, thunk: LibraryThunk) -> list[Step]:
    return strided_steps(_sort, [call.matrix] * 2, thunk)
