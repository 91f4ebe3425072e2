"""Fourier transforms on a GPU: a generated kernel for each axis if its lines fit a block, or else cuFFT's operand.

    %z = fft[IRFFT, 64 x 64] concatenate(%real, %imag)

becomes the following. Each kernel computes its operands as it reads them, so nothing is packed or mirrored in memory.

    %columns = transformlines[inverse] %real, %imag, %twiddles                       [1, 64, 33, 2]
    %z = transformlines[inverse, planar] two_in_one(mirrored(%columns)), %twiddles   [32, 2, 64, 1]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from braze.frontend.items import stack, unstack
from braze.ir import build, movement, ops
from braze.ir.expr import minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.linalg import Fft
from braze.ir.ops import Results, Types
from braze.ir.sizes import ceil_div, floor_power_of_two, round_up
from braze.ir.types import DType, Shape, TensorType, component_type
from braze.passes.rows.ops import RowOp
from braze.runtime.target import Target

_LARGEST_RADIX = 16
_FEWEST_THREADS, _MOST_THREADS = 128, 512
_STRIP_BYTES = 32
"""The bytes of each part that a block takes from neighbouring columns. Half as much still works."""
_MOST_SEARCHED = 128
_FEWEST_STORED_BYTES, _MOST_STORED_BYTES = 1 << 20, 1 << 24


@dataclass(frozen=True)
class TransformLines(RowOp):
    """For operands real, imag and twiddles: transforms along the middle one of three axes. The result has a fourth,
    for its parts. More pairs of operands may precede the twiddles, and each gets a result and blocks of its own.
    """

    inverse: bool
    radices: tuple[int, ...]
    """The radix of each pass over a line, from the largest."""
    lines: int
    """The lines that each block transforms."""
    kept: int
    """How many of a line's results are stored."""
    width: int
    """The extent of the result's third axis. The operands' further columns are dropped."""
    parts: int = 2
    """One drops the imaginary part."""
    planar: bool = False
    """Whether the parts are the result's second axis instead."""

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        before, length, after = operands[0]
        return len(operands) // 2 * ceil_div(before * after, self.lines), self.lines * length // self.radices[0]

    def result_types(self, operands: Types) -> Results:
        plane = self.kept, self.width
        shape = (operands[0].shape[0], *((self.parts, *plane) if self.planar else (*plane, self.parts)))
        return (TensorType(shape, operands[0].dtype),) * (len(operands) // 2)


@cache
def _radices(length: int, most: int = _LARGEST_RADIX) -> tuple[int, ...] | None:
    """The radices that make up `length`: as few as possible, and then as even."""
    if length == 1:
        return ()
    rests = ((radix, _radices(length // radix, radix)) for radix in range(2, most + 1) if length % radix == 0)
    found = [(radix, *rest) for radix, rest in rests if rest is not None]
    return min(found, key=lambda radices: (len(radices), radices), default=None)


def _tiling(lines: int, length: int, after: int, dtype: DType, target: Target) -> tuple[tuple[int, ...], int] | None:
    """The radices and the lines for each block, or None if they do not fit one."""
    if not (radices := _radices(length)):
        return None
    if after == 1 and len(radices) == 1:  # neighbouring threads should take neighbouring elements
        radices = _radices(length, length // 2) or radices
    threads, strip = length // radices[0], min(after, _STRIP_BYTES // dtype.itemsize)
    room = min(_MOST_THREADS // threads, target.max_scratch_bytes // 2 // (length * dtype.itemsize))
    if room < ceil_div(strip, 2):
        return None
    strip = ceil_div(strip, 2) if lines < strip * target.cores * 3 // 4 else strip
    return radices, min(floor_power_of_two(min(max(_FEWEST_THREADS // threads, strip), room)), lines)


def _twiddles(radices: Sequence[int], dtype: DType) -> Value:
    """Each pass has a matrix [radix, span], where the span is the product of the radices before it."""
    spans = (math.prod(radices[:index]) for index in range(len(radices)))
    turns = np.concatenate([np.outer(range(r), range(span)).ravel() / (r * span) for r, span in zip(radices, spans)])
    return build.constant(np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], -1), dtype)


def _inlined(values: Sequence[Value]) -> list[Value]:
    """The nearest of the values that a kernel would compute them from."""
    found = list(values)
    for each in found:
        if isinstance(each.op, ops.View | ops.Elementwise) and len(found) < _MOST_SEARCHED:
            found += (operand for operand in each.operands if operand not in found)
    return found


def _reads_across(value: Value) -> bool:
    """Whether it is computed from a transposed array, which a kernel of its own would read in tiles."""
    for each in _inlined([value]):
        if isinstance(each.op, ops.View) and 2 * each.op.map.footprint >= value.type.size:
            minor = [axis for axis in axis_variables(each.shape) if axis.extent > 1][-1:]
            if any(abs(each.op.map.position.coefficient(axis)) > 2 for axis in minor):
                return True
    return False


def _is_better_stored(parts: Sequence[Value]) -> bool:
    """Whether a pass along columns would take narrow strips of several arrays, though one copy would stay in L2."""
    sources = [each for each in _inlined(parts) if not isinstance(each.op, ops.View | ops.Elementwise | ops.Iota)]
    large = sum(2 * each.type.size >= parts[0].type.size for each in sources)
    return large > 2 and _FEWEST_STORED_BYTES <= 2 * parts[0].type.nbytes <= _MOST_STORED_BYTES


def _aligned(columns: int, dtype: DType) -> int:
    """The width at which rows of complex numbers start on sectors, if that adds little."""
    unit = _STRIP_BYTES // (2 * dtype.itemsize)
    return round_up(columns, unit) if columns >= 8 * unit else columns


def _mirrored(real: Value, imag: Value, length: int) -> list[Value]:
    """All frequencies of a real signal from the first half. What would make the signal complex is ignored."""
    shape = (*real.shape[:-1], length)
    *point, frequency = axes(shape)
    real, imag = (movement.view(part, shape, [*point, minimum(frequency, length - frequency)]) for part in (real, imag))
    imag = build.select(build.apply(Fn.LE, build.iota(shape, frequency), length // 2), imag, build.apply(Fn.NEG, imag))
    return [real, build.select(build.apply(Fn.EQ, build.iota(shape, frequency * 2 % length), 0), 0, imag)]


def _two_in_one(real: Value, imag: Value) -> list[Value]:
    """From spectra of real rows, those of each even row plus i times the next."""
    axis = len(real.shape) - 2
    (a, c), (b, d) = (
        [movement.slice_axis(x, axis, range(odd, x.shape[axis], 2)) for odd in (0, 1)] for x in (real, imag)
    )
    return [build.apply(Fn.SUB, a, d), build.apply(Fn.ADD, b, c)]


def _along(op: Fft, parts: Sequence[Value], axis: int, target: Target, /, **fields: Any) -> Value | None:
    """One pass, whose result has the axes of `TransformLines`. `fields` are those that differ from a complex pass's."""
    whole, dtype = parts[0].shape, parts[0].dtype
    before, length, after = shape = math.prod(whole[:axis]), whole[axis], math.prod(whole[axis + 1 :])
    if not (tiling := _tiling(before * after, length, after, dtype, target)):
        return None
    lines = replace(TransformLines(op.kind.startswith("I"), *tiling, length, after), **fields)
    return make(lines, *(movement.reshape(part, shape) for part in parts), _twiddles(lines.radices, dtype))[0]


def _along_rows(op: Fft, parts: Sequence[Value], target: Target) -> Value | None:
    *outer, _ = parts[0].shape
    length, fields = op.lengths[-1], dict[str, Any]()
    if op.kind == "RFFT":
        fields["kept"] = _aligned(length // 2 + 1, parts[0].dtype) if len(op.lengths) > 1 else length // 2 + 1
    elif op.kind == "IRFFT":
        parts, fields = _mirrored(parts[0], parts[1], length), {"parts": 1}
        # Two rows share their rounding errors and NaNs, which is harmless only if an earlier pass has mixed them.
        if len(op.lengths) > 1 and op.lengths[-2] % 2 == 0:
            parts, fields = _two_in_one(*parts), {"planar": True}
    result = _along(op, parts, len(outer), target, **fields)
    return result and movement.reshape(result, (*outer, length) if op.kind == "IRFFT" else (*outer, result.shape[1], 2))


def _along_columns(op: Fft, parts: Sequence[Value], axis: int, target: Target) -> Value | None:
    """Half a spectrum has an odd width. Between this pass and that along the rows, it has spare columns."""
    shape, fields = parts[0].shape, {}
    parts = make(ops.Barrier(), *parts) if _is_better_stored(parts) else parts
    if "R" in op.kind and axis == len(shape) - 2:
        half = op.lengths[-1] // 2 + 1
        parts = [movement.repeat_last_column(part, _aligned(half, part.dtype)) for part in parts]
        shape = (*shape[:-1], half) if op.kind == "RFFT" else parts[0].shape
        fields["width"] = shape[-1]
    result = _along(op, parts, axis, target, **fields)
    return result and movement.reshape(result, (*shape, 2))


def transform_by_lines(op: Fft, operand: Value, target: Target) -> Value | None:
    """None if an axis is too long, or has a large prime factor."""
    dtype, last = component_type(op.dtype), len(op.batch) + len(op.lengths) - 1
    parts = [operand, build.full(operand.shape, 0, dtype)] if op.kind == "RFFT" else _parts(operand)
    parts = [make(ops.Barrier(), part)[0] if _reads_across(part) else part for part in parts]
    result = None
    for axis in range(len(op.batch), last + 1)[:: 1 if op.kind == "IRFFT" else -1]:
        parts = unstack(result) if result else parts
        if not (result := _along_rows(op, parts, target) if axis == last else _along_columns(op, parts, axis, target)):
            break
    return result


def _parts(interleaved: Value) -> list[Value]:
    if interleaved.op == ops.Concatenate(len(interleaved.shape) - 1):
        return [movement.reshape(part, part.shape[:-1]) for part in interleaved.operands]
    return unstack(interleaved)


def hermitian(op: Fft, spectrum: Value) -> Value:
    """The spectrum of a real signal that has the same inverse transform.

    The planes at the first and the middle frequency of the last axis are their own mirror images. An inverse
    transform ignores whatever breaks that symmetry, but cuFFT's result is then undefined.
    """
    real, imag = unstack(spectrum)
    shape, first = real.shape, len(op.batch)
    *point, frequency = axes(shape)
    on_plane = build.apply(Fn.EQ, build.iota(shape, frequency * 2 % op.lengths[-1]), 0)
    mirror = [*point[:first], *((at * -1 + n) % n for at, n in zip(point[first:], op.lengths)), frequency]

    def mean(part: Value, fn: Fn) -> Value:
        halves = (build.apply(Fn.MUL, each, 0.5) for each in (part, movement.view(part, shape, mirror)))
        return build.select(on_plane, build.apply(fn, *halves), part)

    if len(op.lengths) == 1:
        return stack([real, build.select(on_plane, 0, imag)], len(shape))
    return stack([mean(real, Fn.ADD), mean(imag, Fn.SUB)], len(shape))
