"""Evaluates any `Matmul` in NumPy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from braze.devices.cpu.steps import PythonStep, Step
from braze.ir.types import F32, F64
from braze.native.memory import memory_at
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.matmul import FLOAT8, Matmul, MatrixLayout


def _gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
}
# Sums of int8 products are exact in float64, which unlike the integers has a fast matrix product.
_ACCUMULATORS = {"f32": F32, "tf32": F32, "f64": F64, "i32": F64}
_FLOAT8_STEP, _FLOAT8_RUN, _FLOAT8_SUM_BITS = 32, 128, np.uint32(0xFFFFFC00)


def numpy_matmul(matmul: Matmul, thunk: LibraryThunk) -> list[Step]:
    return [PythonStep(partial(_evaluate, matmul), thunk.operands + thunk.results)]


def _view(address: int, layout: MatrixLayout, batch: int) -> np.ndarray:
    return layout.view(memory_at(address, layout.span_bytes(batch)), batch)


def round_to_tf32(x: np.ndarray) -> np.ndarray:
    """Keep ten bits of the fraction; ties go away from zero, as in PTX's `cvt.rna.tf32.f32`."""
    rounded = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


def _float8_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Imitates Hopper, whose tensor cores truncate a running sum that joins a float32 one only now and then."""
    total = np.zeros((*a.shape[:2], b.shape[2]), F32)
    for start in range(0, a.shape[2], _FLOAT8_RUN):
        running = np.zeros_like(total)
        for first in range(start, start + _FLOAT8_RUN, _FLOAT8_STEP):
            running += a[:, :, first : first + _FLOAT8_STEP] @ b[:, first : first + _FLOAT8_STEP]
            running = (running.view(np.uint32) & _FLOAT8_SUM_BITS).view(F32)
        total += running
    return total


def _evaluate(matmul: Matmul, *addresses: int) -> None:
    layouts = matmul.buffer_layouts.items()
    views = {name: _view(address, layout, matmul.batch) for (name, layout), address in zip(layouts, addresses)}
    destination = views.pop("D")
    with np.errstate(all="ignore"):
        wide = {name: view.astype(_ACCUMULATORS[matmul.compute], copy=False) for name, view in views.items()}
        a, b = (round_to_tf32(wide[name]) if matmul.compute == "tf32" else wide[name] for name in "AB")
        total = matmul.alpha * wide.get("scale", 1) * (_float8_product(a, b) if matmul.a.dtype in FLOAT8 else a @ b)
        if "C" in wide:
            total += matmul.beta * wide["C"]
        if "bias" in wide:
            total += wide["bias"]
        total = _ACTIVATIONS[matmul.activation](total)
        destination[...] = total.astype(np.int64) if matmul.compute == "i32" else total
