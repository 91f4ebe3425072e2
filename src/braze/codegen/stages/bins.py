"""Gives each block its own copy of a small scatter result, so that few atomics reach memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from braze.codegen.stages.elemental import Place
from braze.codegen.stages.layout import Grid
from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Combiner, Memory
from braze.ir import build, ops
from braze.ir.expr import Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import BOOL, I32, I64, is_float
from braze.plan.schedules.schedule import Scope
from braze.plan.steps import KernelStep


def _bits(builder: TileBuilder, tile: ir.Tile) -> ir.Tile:
    """They tell a sum that came to zero from a bin that is still at minus zero, which alone changes nothing."""
    word = I32 if tile.dtype.itemsize == 4 else I64
    return builder.apply(ops.Elementwise(Fn.BITCAST, word), tile) if is_float(tile.dtype) else tile


@contextmanager
def private_bins(builder: TileBuilder, step: KernelStep, grid: Grid, places: dict[Value, Place]) -> Iterator[int]:
    """Redirects `places` to shared memory around the region's code. Yields the bytes that this takes."""
    assert step.schedule
    if not step.schedule.bins:
        yield 0
        return

    @contextmanager
    def each_bin(value: Value) -> Iterator[tuple[Expr, Expr]]:
        threads, last = grid.thread.high + 1, value.type.size - 1
        with builder.step(), builder.loop(const(ceil_div(last + 1, threads))) as iteration:
            yield minimum(iteration * threads + grid.thread, const(last)), iteration * threads + grid.thread - last

    flushes, size = [], 0
    for value in step.schedule.bins:
        combiner = Combiner.of(step.region.producers[value].node.op.graphs[0])
        assert combiner.function
        own = Memory(value.dtype, "shared", 0, size, value.type.nbytes, Scope.BLOCK)
        neutral = build.identity(combiner.function, value.dtype)
        identity = builder.literal(np.copysign(neutral, -1) if neutral == 0 and is_float(value.dtype) else neutral)
        with each_bin(value) as (position, excess):
            builder.store(ir.Store((own,), position), [identity], builder.mask([excess]))
        flushes.append((value, own, places[value].memory, combiner, identity))
        places[value], size = Place(own), size + round_up(own.size, 16)
    with builder.step():
        yield size
    for value, own, shared, combiner, identity in flushes:
        with each_bin(value) as (position, excess):
            total = builder.load(own, position)
            touched = builder.apply(ops.Elementwise(Fn.NE, BOOL), _bits(builder, total), _bits(builder, identity))
            builder.store(ir.Store((shared,), position, combiner, True), [total], builder.mask([excess], touched))
