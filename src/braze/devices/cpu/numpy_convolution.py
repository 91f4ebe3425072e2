"""Evaluates any `Conv` as matrix products with the image's patches, a bounded number of them at a time."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from braze.devices.cpu.numpy_matmul import round_to_tf32
from braze.devices.cpu.numpy_strided import strided_steps
from braze.devices.cpu.steps import Step
from braze.ir.types import F32, F64
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.convolution import Conv

_PATCH_ELEMENTS = 1 << 21
"""The most that are copied out at once, unless one patch is larger."""


def numpy_convolution(conv: Conv, thunk: LibraryThunk) -> list[Step]:
    return strided_steps(partial(_evaluate, conv), conv.tensors, thunk)


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with blocks of at most `most` points."""
    sizes = [max(1, most // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    cuts = ([slice(start, start + size) for start in range(0, extent, size)] for extent, size in zip(shape, sizes))
    return itertools.product(*cuts)


def _patches(conv: Conv, padded: np.ndarray) -> np.ndarray:
    """A view of the padded image as [batch, *positions, *taps, channel]."""
    batch, *space, channel = padded.strides
    moves = (stride * step for steps in (conv.strides, conv.dilations) for stride, step in zip(space, steps))
    return as_strided(padded, (*conv.output[:-1], *conv.filter[1:-1], conv.image[-1]), (batch, *moves, channel))


def _evaluate(conv: Conv, *arrays: np.ndarray) -> None:
    wide = F64 if conv.dtype == F64 else F32
    *operands, result = arrays
    known = [round_to_tf32(array) if conv.tf32 else array.astype(wide, copy=False) for array in operands]
    tensors = dict(zip(conv.roles, [*known, np.zeros(result.shape, wide)]))
    padded = np.pad(tensors["image"], [(0, 0), *zip(conv.low, conv.high), (0, 0)])
    patches, channels = _patches(conv, padded), conv.filter[-1]
    outputs = conv.filter[0] * channels // conv.image[-1]
    for group in range(conv.image[-1] // channels):
        inputs, made = (slice(group * count, (group + 1) * count) for count in (channels, outputs))
        weights = tensors["filter"][made].reshape(outputs, -1)
        for block in _blocks(conv.output[:-1], _PATCH_ELEMENTS // weights.shape[1]):
            _ACCUMULATE[conv.unknown](patches[block][..., inputs], weights, tensors["output"][block][..., made])
    tensors["image"] = padded[:, *(slice(low, low + extent) for low, extent in zip(conv.low, conv.image[1:]))]
    result[...] = tensors[conv.unknown]


def _into_output(patches: np.ndarray, weights: np.ndarray, output: np.ndarray) -> None:
    output[...] = (patches.reshape(-1, weights.shape[1]) @ weights.T).reshape(output.shape)


def _into_filter(patches: np.ndarray, weights: np.ndarray, output: np.ndarray) -> None:
    weights += output.reshape(-1, len(weights)).T @ patches.reshape(-1, weights.shape[1])


def _into_image(patches: np.ndarray, weights: np.ndarray, output: np.ndarray) -> None:
    shares = (output.reshape(-1, len(weights)) @ weights).reshape(patches.shape)
    for taps in np.ndindex(patches.shape[output.ndim - 1 : -1]):  # patches overlap, but not within one tap
        patches[..., *taps, :] += shares[..., *taps, :]


_ACCUMULATE = {"output": _into_output, "filter": _into_filter, "image": _into_image}
