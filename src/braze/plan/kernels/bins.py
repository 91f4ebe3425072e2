"""Privatisation: each block gathers a scatter's result, or a slice of it, in bins, so that few atomics reach memory.

scatter into buffer 0      =>      map: the identity, to shared +0
                                   scatter into shared +0
                                   scatter: the bins that have changed, from shared +0 into buffer 0
"""

import numpy as np

from braze.cost.tuning import Tuning
from braze.ir import build, ops
from braze.ir.expr import ZERO
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, make, trace
from braze.ir.indexing import IndexMap, identity_position
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import I32, I64, TensorType, is_float
from braze.plan.fusion.partition import find_stages
from braze.plan.fusion.region import Region
from braze.plan.kernels.tree import POSITION, Body, Home, Leaf
from braze.plan.schedules.schedule import Schedule, Scope, Split
from braze.plan.steps import KernelStep


def _fill_and_flush(value: Value, slices: int) -> tuple[Graph, Graph]:
    """A bin of floats starts at minus zero, which changes nothing. Its bits tell it from a sum that came to zero."""
    (combiner,), dtype, shape = value.op.graphs, value.dtype, (value.type.size // slices,)
    function = build.combiner_function(combiner)
    assert function
    neutral = build.identity(function, dtype)
    neutral = np.copysign(neutral, -1) if neutral == 0 and is_float(dtype) else neutral
    word = dtype if not is_float(dtype) else I32 if dtype.itemsize == 4 else I64

    def flush(whole: Value, bins: Value) -> tuple[Value, ...]:
        changed = build.apply(Fn.NE, build.bitcast(bins, word), build.constant(np.asarray(neutral, dtype).view(word)))
        return make(ops.Scatter(IndexMap(shape, identity_position(shape)), combiner, True), whole, bins, changed)

    def fill() -> list[Value]:
        """A lone bin would be a mere reshape of the constant, which no stage writes, so this is a bitcast of it."""
        return [build.apply(Fn.BITCAST, build.full(shape, neutral, dtype), dtype=dtype)]

    return trace([], fill), trace([TensorType(shape, dtype)] * 2, flush)


def _by_each_block(graph: Graph, homes: dict[Value, Home], like: Leaf) -> Leaf:
    region, threads = Region(find_stages(graph, Tuning()).stages).coalesced(), like.thread.high + 1
    split = Split(tuple(region.axes), loop=ceil_div(region.size, threads), threads=threads)
    return Leaf(KernelStep(region, Schedule((split,)), list(region.producers)), homes, ZERO, like.thread)


def with_bins(leaf: Leaf) -> tuple[Body, int]:
    """The leaf between the filling and the flushing of its bins, and the shared memory that those take."""
    assert isinstance(leaf.step, KernelStep) and leaf.step.schedule
    fills, flushes, homes, end = [], [], dict(leaf.homes), 0
    *batch, _ = (schedule := leaf.step.schedule).outer
    slices, own = (batch[0].extent, schedule.block_digits(leaf.block)[1]) if batch else (1, ZERO)
    for value in schedule.bins:
        size = value.type.size // slices
        whole = homes[value]._replace(is_contended=True, position=own * size + POSITION.expr if batch else None)
        bins = Home("shared", 0, end, size * value.dtype.itemsize, Scope.BLOCK)
        homes[value] = bins._replace(position=POSITION.expr % size) if batch else bins
        end += round_up(bins.size, 16)
        fill, flush = _fill_and_flush(value, slices)
        fills.append(_by_each_block(fill, {fill.nodes[-1].results[0]: bins}, leaf))
        flushes.append(_by_each_block(flush, {flush.parameters[1]: bins, flush.results[0]: whole}, leaf))
    return [*fills, leaf._replace(homes=homes), *flushes], end
