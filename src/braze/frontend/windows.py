"""Sliding windows, which are views of the padded input, and the reductions over them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from braze.frontend.formula import Term, where
from braze.frontend.importer import Instruction, Rules, inline_canonical
from braze.frontend.items import Item, Tensor, parts, unflatten
from braze.frontend.reductions import combine_once, fold_from, fold_operands, reduce_axes
from braze.frontend.scalar_functions import Function, exchanged, promoted, scalar_region
from braze.ir import build, movement, ops
from braze.ir.expr import delinearise
from braze.ir.functions import Fn
from braze.ir.graph import Value, make, trace
from braze.ir.indexing import axes, identity_position
from braze.ir.sizes import ceil_div
from braze.ir.types import Shape, TensorType, is_narrow_float

_PASS_TERMS = 24
"""Storing a value and reading it again takes about as long as combining so many terms."""


def _dilated(extent: int, dilation: int) -> int:
    return (extent - 1) * dilation + 1 if extent else 0


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    input_dilation: int = 1
    dilation: int = 1

    def count(self, extent: int) -> int:
        """How many windows fit."""
        room = self.low + _dilated(extent, self.input_dilation) + self.high - _dilated(self.size, self.dilation)
        return max(room // self.stride + 1, 0)


def read_windows(op: Instruction, sizes: Sequence[int], input_dilation: str, dilation: str) -> list[Window]:
    """The last two arguments name attributes."""
    padding = op.attribute("padding")
    edges = np.asarray(memoryview(padding)).tolist() if padding is not None and sizes else [(0, 0)] * len(sizes)
    steps = (op.integers(name) or [1] * len(sizes) for name in ("window_strides", input_dilation, dilation))
    return [Window(size, stride, *edge, *rest) for size, edge, stride, *rest in zip(sizes, edges, *steps)]


def windows_of(operand: Value, fill: Value, windows: Sequence[Window]) -> Value:
    """A tensor with an axis for each of the window's positions, then one for each of its dimensions."""
    counts = [window.count(extent) for window, extent in zip(windows, operand.shape, strict=True)]
    padded = movement.pad(operand, fill, [(each.low, each.high, each.input_dilation - 1) for each in windows])
    shape = (*counts, *(window.size for window in windows))
    point = axes(shape)
    steps = zip(windows, point, point[len(windows) :])
    return movement.view(padded, shape, [outer * each.stride + inner * each.dilation for each, outer, inner in steps])


def _reduce_windows(
    combiner: Function, inputs: Sequence[Value], identities: Sequence[Value], windows: Sequence[Window]
) -> Sequence[Value]:
    may_store = combiner.fn in (Fn.MAX, Fn.MIN) or (combiner.fn and not is_narrow_float(inputs[0].dtype))
    if may_store and (staged := _in_stages(combiner, inputs, identities, windows)):
        return staged
    views = [windows_of(value, identity, windows) for value, identity in zip(inputs, identities)]
    return _reduce_trailing(combiner, views, identities, len(windows))


def _terms(shape: Shape, windows: Sequence[Window]) -> int:
    return math.prod(window.count(extent) * window.size for window, extent in zip(windows, shape))


def _in_stages(
    combiner: Function, inputs: Sequence[Value], identities: Sequence[Value], windows: Sequence[Window]
) -> Sequence[Value] | None:
    """Takes overlapping windows an axis at a time, and a long one as runs of runs. None if that is no quicker."""
    shape, sizes = inputs[0].shape, [window.size for window in windows]
    if math.prod(sizes) < _PASS_TERMS:
        return None
    axis = sizes.index(max(sizes))
    own, alone = windows[axis], [Window()] * len(windows)
    first, second, tail = own, Window(), None
    if math.prod(sizes) == own.size:
        run = math.isqrt(own.size)
        whole, left_over = own.size // run * run * own.dilation, own.size % run
        first = own._replace(size=run, stride=1)
        second = Window(own.size // run, own.stride, high=-left_over * own.dilation, dilation=run * own.dilation)
        tail = own._replace(size=left_over, low=own.low - whole) if left_over else None

    def with_own(others: Sequence[Window], window: Window) -> list[Window]:
        return [*others[:axis], window, *others[axis + 1 :]]

    between = tuple(window.count(extent) for window, extent in zip(with_own(alone, first), shape))
    staged = _terms(shape, with_own(alone, first)) + _terms(between, with_own(windows, second))
    if staged + _PASS_TERMS * math.prod(between) >= _terms(shape, windows):
        return None
    partials = _reduce_windows(combiner, inputs, identities, with_own(alone, first))
    totals = _reduce_windows(combiner, partials, identities, with_own(windows, second))
    if tail:
        return combiner.map([*totals, *_reduce_windows(combiner, inputs, identities, with_own(windows, tail))])
    return totals


def _reduce_trailing(
    combiner: Function, inputs: Sequence[Value], identities: Sequence[Value], kept: int
) -> Sequence[Value]:
    shape = (*inputs[0].shape[:kept], *(extent for extent in inputs[0].shape[kept:] if extent != 1))
    squeezed = [movement.reshape(value, shape) for value in inputs]
    return reduce_axes(combiner, squeezed, identities, range(kept, len(shape)))


def _cumulative_axis(shape: Shape, windows: Sequence[Window]) -> int | None:
    """The only axis that has windows, if those are all its prefixes or all its suffixes."""
    moving = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(moving) != 1:
        return None
    extent = shape[moving[0]]
    return (
        moving[0] if windows[moving[0]] in (Window(extent, low=extent - 1), Window(extent, high=extent - 1)) else None
    )


def _reduce_window(op: Instruction, *operands: Tensor) -> list[Item]:
    windows = read_windows(op, op.integers("window_dimensions"), "base_dilations", "window_dilations")
    axis, function = _cumulative_axis(operands[0].shape, windows), scalar_region(op, 0)
    if axis is None or not function.is_plain:
        return fold_operands(op, function, operands, partial(_reduce_windows, windows=windows))
    flipped = [axis] if windows[axis].high else []

    def scan(combiner: Function, inputs: Sequence[Value], identities: Sequence[Value]) -> Sequence[Value]:
        graph = exchanged(combiner.graph) if flipped and not combiner.fn else combiner.graph
        prefixes = make(ops.Scan(axis, graph), *(movement.reverse(value, flipped) for value in inputs))
        results = [movement.reverse(value, flipped) for value in prefixes]
        return results if combiner.fn else combine_once(combiner, identities, results)

    return fold_operands(op, function, operands, scan)


def _selection_combiner(keeps_first: Function, position: TensorType) -> Function:
    """Combines (*element, position) in either order. Padding has position -1, and is never chosen."""
    graph, captured = keeps_first.graph, keeps_first.captured
    count = (len(graph.parameters) - len(captured)) // 2 + 1

    def combine(*values: Value) -> list[Value]:
        left, right = list(map(Term, values[:count])), list(map(Term, values[count : 2 * count]))
        in_order = left[-1] < right[-1]
        first, second = ([where(in_order, *pair) for pair in zip(*order)] for order in ((left, right), (right, left)))
        elements = [term.value for term in first[:-1] + second[:-1]]
        (preferred,) = inline_canonical(graph, [*elements, *values[2 * count :]])
        keep = Term(preferred) & (first[-1] >= 0)
        return [where(keep, *pair).value for pair in zip(first, second)]

    types = [*(each.type for each in graph.parameters[: count - 1]), position] * 2
    return Function(trace(types + [each.type for each in captured], combine), captured, commutes=True)


def _covering(per_window: Value, fill: Value, shape: Shape, windows: Sequence[Window]) -> Value:
    """For each element of `shape`, along trailing axes, the entries for all windows that may cover it."""
    overlaps = [ceil_div(window.size, window.stride) for window in windows]
    covered = (*shape, *overlaps)
    point = axes(covered)
    wanted = [(at + each.low) // each.stride - back for each, at, back in zip(windows, point, point[len(shape) :])]
    padding = [(max(-at.low, 0), max(at.high + 1 - count, 0), 0) for at, count in zip(wanted, per_window.shape)]
    padded = movement.pad(per_window, fill, padding)
    return movement.view(padded, covered, [at + low for at, (low, _, _) in zip(wanted, padding)])


def _select_and_scatter(op: Instruction, operand: Tensor, source: Tensor, initial: Tensor) -> list[Item]:
    shape, rank = operand.shape, len(operand.shape)
    initial_parts = promoted(op, [initial])
    if not source.type.size:
        return unflatten(op.types, [build.full(shape, part) for part in initial_parts])
    windows = read_windows(op, op.integers("window_dimensions", [1] * rank), "base_dilations", "window_dilations")
    positions = build.iota(shape, identity_position(shape))
    nowhere = build.constant(-1, positions.dtype)
    fills = [*(build.constant(0, part.dtype) for part in parts(operand)), nowhere]
    selection = _selection_combiner(scalar_region(op, 0), nowhere.type)
    chosen = _reduce_windows(selection, [*parts(operand), positions], fills, windows)[-1]

    def deliver(combiner: Function, sources: Sequence[Value], identities: Sequence[Value]) -> Sequence[Value]:
        if not combiner.fn:  # without a known identity, only a scatter can skip windows
            return combiner.scatter(
                [build.full(shape, identity) for identity in identities],
                sources,
                ([chosen], (positions.type.size,), lambda point, starts: delinearise(starts[0], shape)),
                mask=build.apply(Fn.LE, 0, chosen),
            )
        choices = _covering(chosen, nowhere, shape, windows)
        hit = build.apply(Fn.EQ, choices, movement.broadcast(positions, choices.shape, range(rank)))
        received = build.select(hit, _covering(sources[0], identities[0], shape, windows), identities[0])
        return _reduce_trailing(combiner, [received], identities, rank)

    return unflatten(op.types, fold_from(scalar_region(op, 1), promoted(op, [source]), initial_parts, deliver))


RULES: Rules = {"stablehlo.reduce_window": _reduce_window, "stablehlo.select_and_scatter": _select_and_scatter}
