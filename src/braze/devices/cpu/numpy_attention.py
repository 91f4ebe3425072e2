"""Evaluates any `Sdpa` in NumPy, rounding where a fused kernel does."""

from functools import partial

import numpy as np

from braze.devices.cpu.numpy_strided import array_at, strided_steps
from braze.devices.cpu.steps import Step
from braze.errors import DeviceError
from braze.ir.types import F32
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.attention import Sdpa
from braze.runtime.libraries.strided import VECTOR_BYTES


def numpy_attention(call: Sdpa, thunk: LibraryThunk) -> list[Step]:
    if problem := call.problem:
        raise DeviceError(f"Invalid library call: {problem}, in {call}")
    return strided_steps(partial(_evaluate, call), call.tensors, thunk, VECTOR_BYTES)


def _evaluate(call: Sdpa, *buffers: np.ndarray) -> None:
    piece = call.piece
    for addresses in call.piece_addresses([buffer.ctypes.data for buffer in buffers]):
        tensors = {part.role: array_at(address, part.tensor) for part, address in zip(piece.parts, addresses)}
        for role, found in (_backward if call.is_backward else _forward)(call, tensors).items():
            if role in tensors:
                tensors[role][...] = _summed(found, tensors[role].shape)


def _summed(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Add up the neighbouring members of the batch, and the neighbouring heads, that share a tensor."""
    return array.reshape(shape[0], -1, shape[1], array.shape[1] // shape[1], *shape[2:]).sum((1, 3))


def _per_head(tensors: dict[str, np.ndarray], role: str) -> np.ndarray:
    return tensors[role].astype(F32).repeat(tensors["query"].shape[1] // tensors[role].shape[1], 1)


def _logits(call: Sdpa, tensors: dict[str, np.ndarray]) -> np.ndarray:
    logits = _per_head(tensors, "query") @ _per_head(tensors, "key").mT * F32.type(call.scale)
    if "bias" in tensors:
        logits += tensors["bias"].astype(F32)
    query, key = np.indices(logits.shape[2:], sparse=True)
    for limit, distance in ((call.band.before, query - key), (call.band.after, key - query)):
        if limit is not None:
            logits = np.where(distance <= limit, logits, -np.inf)
    return logits


def _forward(call: Sdpa, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    logits = _logits(call, tensors)
    peak = logits.max(-1, keepdims=True)
    weights = np.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    output = weights.astype(call.dtype).astype(F32) @ _per_head(tensors, "value") / total
    return {"output": output, "statistics": peak + np.log(total), "peak": peak, "total": total}


def _backward(call: Sdpa, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    query, key, value, output, cotangent = (
        _per_head(tensors, role) for role in ("query", "key", "value", "output", "d_output")
    )
    probabilities = np.exp(_logits(call, tensors) - tensors["statistics"])
    slope = probabilities * (cotangent @ value.mT - (cotangent * output).sum(-1, keepdims=True))
    probabilities, slope = (each.astype(call.dtype).astype(F32) for each in (probabilities, slope))
    return {
        "d_query": slope @ key * call.scale,
        "d_key": slope.mT @ query * call.scale,
        "d_value": probabilities.mT @ cotangent,
        "d_bias": slope,
    }
