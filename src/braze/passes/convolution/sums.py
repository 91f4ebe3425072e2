"""A convolution as sums of products of views, for kernels to compute."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from braze.ir import build, movement
from braze.ir.convolution import Convolution
from braze.ir.expr import Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axes, axis_variables
from braze.ir.sizes import ceil_div
from braze.ir.types import F32, DType, Shape, is_narrow_float
from braze.passes.patterns import as_view

_STRIPS = (4, 7, 5, 6, 3, 2, 1)
"""Their lengths, from the best."""
_MOST_TURNS = 9
"""Up to so many are all written out."""
_MANY_GROUPS = 16


class Meeting(NamedTuple):
    """Along one axis, where a position meets the image at one of its turns."""

    place: Expr
    """In the image, once that has `gap - 1` zeros between its elements. It may lie outside."""
    gap: int
    tap: Expr
    """Past the kernel's end if the position has fewer turns than others."""


def find_meetings(op: Convolution, image: Value, kernel: Value) -> tuple[Shape, list[Meeting]]:
    """The shape [*result, *turns]. Each position visits only the taps that meet an element of the image."""
    (result,) = op.result_types([image.type, kernel.type])
    # If a dilation shares a factor with the spacing, some positions meet nothing: those axes get their zeros.
    periods = [sweep.spacing if math.gcd(sweep.spacing, sweep.dilation) == 1 else 1 for sweep in op.sweeps]
    shape = (*result.shape, *map(ceil_div, kernel.shape[2:-1], periods))
    point, meetings = axes(shape), []
    for sweep, period, position, turn in zip(op.sweeps, periods, point[1:], point[len(result.shape) :]):
        start = position * sweep.stride - sweep.low
        first = start * -pow(sweep.dilation, -1, period) % period
        place = (start + first * sweep.dilation) // period + turn * sweep.dilation
        meetings.append(Meeting(place, sweep.spacing // period, first + turn * period))
    return shape, meetings


def sum_type(op: Convolution) -> DType:
    return F32 if is_narrow_float(op.dtype) else op.dtype


def _factors(op: Convolution, image: Value, kernel: Value) -> list[Value]:
    """Over the axes [*result, *turns, feature]: the elements, their weights, and conditions for a term to exist."""
    shape, meetings = find_meetings(op, image, kernel)
    shape = (*shape, image.shape[-1])
    (batch, *_, group, output), feature = axes(shape)[: len(image.shape)], axes(shape)[-1]

    places, padding, chosen, exist = [], [], [], []
    for (place, gap, tap), count, extent in zip(meetings, kernel.shape[2:], image.shape[1:]):
        before = max(-place.low, 0)
        padding.append((before, max(place.high - (extent - 1) * gap, 0), gap - 1))
        places.append(place + before)
        chosen.append(minimum(tap, const(count - 1)))
        if tap.high >= count:
            exist.append(build.apply(Fn.LT, build.iota(shape, tap), count))

    padded = movement.pad(image, build.constant(0, image.dtype), [(0, 0, 0), *padding, (0, 0, 0), (0, 0, 0)])
    elements = movement.view(padded, shape, [batch, *places, group, feature])
    return [elements, movement.view(kernel, shape, [group, output, *chosen, feature]), *exist]


def as_sums(op: Convolution, image: Value, kernel: Value, *, in_strips: bool = False) -> Value:
    """The result has its channels where the image has, first or last. Strips are quicker, but take more code."""
    factors, rank = _factors(op, image, kernel), len(image.shape)
    shape, (*_, space, group, _) = factors[0].shape, axis_variables(image.shape)
    position_axis, turn_axes = rank - 3, range(rank, len(shape) - 1)
    stride = as_view(image)[1].stride
    is_space_minor, is_window_large = stride(space) == 1, shape[turn_axes[-1]] > shape[position_axis]

    def term(element: Value, weight: Value, *conditions: Value) -> Value:
        product = build.apply(Fn.MUL, *(build.convert(each, sum_type(op)) for each in (element, weight)))
        return reduce(lambda kept, condition: build.select(condition, kept, 0), conditions, product)

    def total(terms: Value) -> Value:
        return build.convert(build.reduce(Fn.ADD, terms, range(rank, len(shape))), op.dtype)

    # No strip lies along the axis that neighbouring items take.
    has_other_axis = in_strips and stride(group) == 1 and group.extent >= _MANY_GROUPS
    counts = [1] * len(shape)
    if has_other_axis or (in_strips and is_space_minor and is_window_large):
        counts[position_axis] = _strip(shape[position_axis])
    if has_other_axis or (in_strips and is_space_minor and not is_window_large):
        is_short = math.prod(shape[axis] for axis in turn_axes) <= _MOST_TURNS
        for axis in turn_axes if is_short else turn_axes[-1:]:
            counts[axis] = shape[axis] if shape[axis] <= _MOST_TURNS else _strip(shape[axis])
    if not is_space_minor or is_window_large or image.shape[-2:] == (1, 1):
        return _by_strips(term, total, factors, counts, position_axis)
    order = [0, rank - 2, rank - 1, *range(1, rank - 2), *range(rank, len(shape))]
    found = _by_strips(term, total, [movement.transpose(each, order) for each in factors], counts, position_axis)
    return movement.transpose(found, np.argsort(order[:rank]).tolist())


def _strip(extent: int) -> int:
    return next(count for count in _STRIPS if extent % count == 0)


def _by_strips(
    term: Callable[..., Value], total: Callable[[Value], Value], factors: Sequence[Value], counts: list[int], woven: int
) -> Value:
    """Writes out this many neighbours along each axis, which then share most of what they load.

    Those along the axis `woven` give separate results. The others are added up.
    """
    shape = tuple(extent // count for extent, count in zip(factors[0].shape, counts))
    terms: list[list[Value]] = [[] for _ in range(counts[woven])]
    for offsets in itertools.product(*map(range, counts)):
        point = [at * count + offset for at, count, offset in zip(axes(shape), counts, offsets)]
        terms[offsets[woven]].append(term(*(movement.view(each, shape, point) for each in factors)))
    sums = [total(reduce(partial(build.apply, Fn.ADD), each)) for each in terms]
    *before, strips = sums[0].shape[: woven + 1]
    after = sums[0].shape[woven + 1 :]
    joined = movement.concatenate([movement.reshape(each, (*before, strips, 1, *after)) for each in sums], woven + 1)
    return movement.reshape(joined, (*before, strips * len(sums), *after))
