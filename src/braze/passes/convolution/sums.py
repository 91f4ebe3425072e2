"""A convolution as sums of products of views, for kernels to compute."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from braze.ir import build, movement, ops
from braze.ir.convolution import Convolution, Sweep
from braze.ir.expr import Expr, const, minimum
from braze.ir.factors import fresh_axis
from braze.ir.functions import Fn
from braze.ir.graph import Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, DType, Shape, is_narrow_float
from braze.passes.patterns import as_view

_LONGEST_STRIP, _MOST_TERMS = 16, 320
_PASS_LOADS = 8
"""A further pass over the result takes as long as so many loads from the cache, for each element."""
_MOST_TURNS = 9
"""Up to so many are all written out."""
_MUCH_REUSE = 64
"""From so many reads of each element, a copy of the image costs less than the index arithmetic of its padding."""
_MANY_GROUPS = 16
FEW_CHANNEL_PAIRS = 16
"""A group with fewer, as in a depthwise convolution, gives a matrix unit nothing to reuse."""


class Meeting(NamedTuple):
    """Where a position meets the image along one axis, at one of its turns."""

    place: Expr
    """The coordinate in the image, once that has `gap - 1` zeros between its elements. It may lie outside."""
    gap: int
    tap: Expr
    """It lies past the kernel's end if the position has fewer turns than others."""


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


def zero_where_positive(value: Value, excesses: Iterable[Expr]) -> Value:
    """The excesses are expressions of its coordinates."""
    for excess in (excess for excess in excesses if excess.high > 0):
        value = build.select(build.apply(Fn.LE, build.iota(value.shape, excess), 0), value, 0)
    return value


def sum_type(op: Convolution) -> DType:
    return F32 if is_narrow_float(op.dtype) else op.dtype


def _factors(op: Convolution, image: Value, kernel: Value, stored_order: Sequence[int] = ()) -> list[Value]:
    """Over the axes [*result, *turns, feature]: the elements, their weights, and conditions for a term to exist.

    Given an order of its axes, the padded image is stored first.
    """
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
    if stored_order:
        (stored,) = make(ops.Barrier(), movement.transpose(padded, stored_order))
        padded = movement.transpose(stored, np.argsort(stored_order).tolist())
    elements = movement.view(padded, shape, [batch, *places, group, feature])
    return [elements, movement.view(kernel, shape, [group, output, *chosen, feature]), *exist]


def _interleaved_images(image: Value) -> int:
    """How many neighbours in the batch lie closer together in memory than neighbours in space do."""
    position, (batch, *space, group, feature) = as_view(image)[1], axis_variables(image.shape)
    strides = [position.stride(axis) for axis in space if axis.extent > 1]
    if not strides or not all(strides) or group.extent * feature.extent > 1:
        return 1
    count = min(abs(stride) for stride in strides if stride)
    if batch.extent % count:
        return 1
    outer, inner = fresh_axis(batch.extent // count), fresh_axis(count)
    return count if position.substitute({batch: outer.expr * count + inner.expr}).stride(inner) == 1 else 1


def _as_groups(op: Convolution, image: Value, kernel: Value, count: int) -> Value:
    """Interleaved images become groups that share a kernel, so that the result is interleaved as they are."""
    rank, (batch, *space, _, _) = len(image.shape), image.shape
    split = movement.reshape(image, (batch // count, count, *space, 1))
    grouped = movement.transpose(split, [0, *range(2, rank - 1), 1, rank - 1])
    shape = (count, *kernel.shape[1:])
    found = as_sums(op, grouped, movement.view(kernel, shape, [const(0), *axes(shape)[1:]]), in_strips=True)
    apart = movement.transpose(found, [0, rank - 2, *range(1, rank - 2), rank - 1])
    return movement.reshape(apart, (batch, *found.shape[1:-2], 1, found.shape[-1]))


def as_sums(op: Convolution, image: Value, kernel: Value, *, in_strips: bool = False) -> Value:
    """The result has its channels where the image has, first or last. Strips are quicker, but take more code."""
    rank, (*_, space, group, _), stride = len(image.shape), axis_variables(image.shape), as_view(image)[1].stride
    is_space_minor = stride(space) == 1
    whole = find_meetings(op, image, kernel)[0]
    is_window_large = whole[-1] > whole[rank - 3]
    if in_strips and not is_window_large and (count := _interleaved_images(image)) > 1:
        return _as_groups(op, image, kernel, count)
    # No strip lies along the axis that neighbouring threads take.
    woven = rank - 3 - (stride(group) != 1 or group.extent < _MANY_GROUPS)
    counts = [1] * (len(whole) + 1)
    if in_strips and woven and kernel.shape[1] * min(image.shape[-1], image.shape[0]) < FEW_CHANNEL_PAIRS:
        first = max(woven - 2, 0) if is_window_large else woven - 1
        for axis, pair in enumerate(_strips(op.sweeps[first:woven], whole[rank + first :], whole[rank:]), first):
            counts[axis + 1], counts[rank + axis] = pair
        sweeps = [sweep._replace(positions=round_up(sweep.positions, n)) for sweep, n in zip(op.sweeps, counts[1:])]
        op = replace(op, sweeps=tuple(sweeps))
    elif in_strips and is_space_minor:
        axis = rank - 3 if is_window_large else len(whole) - 1
        counts[axis] = max(count for count in range(1, _MOST_TURNS + 1) if whole[axis] % count == 0)
    if in_strips and math.prod(whole[rank:]) <= _MOST_TURNS and (is_space_minor or counts[woven] > 1):
        counts[rank:-1] = whole[rank:]
    spatial = range(1, rank - 2)
    layout = [0, rank - 2, rank - 1, *spatial] if is_space_minor else [0, rank - 1, *spatial, rank - 2]
    reuse = min(math.prod(whole[1 : rank - 2]), math.prod(whole[rank:]))
    factors = _factors(op, image, kernel, layout if in_strips and reuse >= _MUCH_REUSE else ())
    shape = factors[0].shape

    def term(element: Value, weight: Value, *conditions: Value) -> Value:
        product = build.apply(Fn.MUL, *(build.convert(each, sum_type(op)) for each in (element, weight)))
        return reduce(lambda kept, condition: build.select(condition, kept, 0), conditions, product)

    def total(terms: Value) -> Value:
        return build.convert(build.reduce(Fn.ADD, terms, range(rank, len(shape))), op.dtype)

    order = list(range(len(shape)))
    if is_space_minor and not is_window_large and image.shape[-2:] != (1, 1):
        order[:rank] = layout
    factors, counts = [movement.transpose(each, order) for each in factors], [counts[axis] for axis in order]
    found = _by_strips(term, total, factors, counts, rank)
    return movement.strided_slice(
        movement.transpose(found, np.argsort(order[:rank]).tolist()), [*map(range, whole[:rank])]
    )


def _strips(sweeps: Sequence[Sweep], turns: Shape, all_turns: Shape) -> Sequence[tuple[int, int]]:
    """How many positions and turns along each of these axes take the fewest loads for each term.

    Along any but the last, a strip has one position or all, as the few of a filter's gradient allow.
    """

    def loads(pairs: Sequence[tuple[int, int]]) -> float:
        elements, spare = 1, 1.0
        for sweep, (strip, written) in zip(sweeps, pairs):
            elements *= min((strip - 1) * sweep.stride + (written - 1) * sweep.dilation + 1, strip * written)
            spare *= round_up(sweep.positions, strip) / sweep.positions
        results, weights = map(math.prod, zip(*pairs))
        cut = _PASS_LOADS * (spare > 1) / math.prod(all_turns)
        return spare * (1 / 4 + (elements + weights) / (results * weights)) + cut

    def fits(pairs: Sequence[tuple[int, int]]) -> bool:
        results, weights = map(math.prod, zip(*pairs))
        return results <= _LONGEST_STRIP and results * weights <= min(_MOST_TERMS, 4 * math.prod(all_turns))

    *outer, last = (
        [n for n in range(1, min(count, _MOST_TERMS) + 1) if count % n == 0] for count in turns[: len(sweeps)]
    )
    choices = [[(1, 1), *((sweep.positions, n) for n in divisors)] for sweep, divisors in zip(sweeps, outer)]
    return min(
        filter(fits, itertools.product(*choices, itertools.product(range(1, _LONGEST_STRIP + 1), last))), key=loads
    )


def _by_strips(
    term: Callable[..., Value], total: Callable[[Value], Value], factors: Sequence[Value], counts: list[int], rank: int
) -> Value:
    """Writes out this many neighbours along each axis, which then share most of what they load.

    Those along the first `rank` axes give separate results. The others are added up.
    """
    shape = tuple(extent // count for extent, count in zip(factors[0].shape, counts))

    def term_at(offsets: tuple[int, ...]) -> Value:
        point = [at * count + offset for at, count, offset in zip(axes(shape), counts, offsets)]
        return term(*(movement.view(each, shape, point) for each in factors))

    def woven(offsets: tuple[int, ...]) -> Value:
        if (axis := len(offsets)) == rank:
            terms = (term_at(offsets + turn) for turn in itertools.product(*map(range, counts[rank:])))
            return total(build.apply_in_turn(Fn.ADD, terms))
        parts = [woven((*offsets, offset)) for offset in range(counts[axis])]
        if len(parts) == 1:
            return parts[0]
        *before, strips = parts[0].shape[: axis + 1]
        after = parts[0].shape[axis + 1 :]
        joined = movement.concatenate(
            [movement.reshape(part, (*before, strips, 1, *after)) for part in parts], axis + 1
        )
        return movement.reshape(joined, (*before, strips * len(parts), *after))

    return woven(())
