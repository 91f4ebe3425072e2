"""What a pass does with the mapped elements of its product."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braze.codegen.chains.fragments import Run, Staged, as_terms
from braze.codegen.chains.frame import ChainFrame, Turn
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import build
from braze.ir.expr import Expr, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables
from braze.ir.types import BOOL, F32
from braze.plan.chains.ops import (
    PIVOT_SLACK,
    QUAD,
    RESULT_WIDTH,
    Consumer,
    Pivot,
    Reduction,
    SecondProduct,
    Stored,
    padded_width,
)

_ACROSS_QUAD = 1, 2
_LARGEST = float(np.finfo(F32).max)


class Consuming(ABC):
    def __init__(self, frame: ChainFrame, consumer: Consumer, number: int) -> None:
        self.frame, self.builder, self.number = frame, frame.builder, number
        self.results = [next(frame.free_results) for _ in range(consumer.inputs)]

    @abstractmethod
    def add(self, tiles: Sequence[Tile], turn: Turn) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def _store(self, result: Value, tile: Tile, position: Expr, excess: Expr) -> None:
        mask = self.builder.mask([self.frame.row - (self.frame.rows - 1), excess])
        self.builder.store(ir.Store((self.frame.memory(result),), position), [tile], mask)

    def _land(self, stored: Stored, tile: Tile, column: Expr, columns: int, excess: Expr) -> None:
        frame = self.frame
        point = dict(zip(axis_variables((frame.batches, frame.rows, columns)), (frame.batch, frame.row, column)))
        self._store(
            self.results[0], frame.builder.convert(tile, stored.type.dtype), stored.position.substitute(point), excess
        )

    def _store_totals(self, tiles: Sequence[Tile], excess: Expr, *inner: Expr) -> None:
        frame = self.frame
        for result, tile in zip(self.results, tiles, strict=True):
            self._store(result, tile, linearise([frame.batch, frame.part, frame.row, *inner], result.shape), excess)


class _Reducing(Consuming):
    def __init__(self, frame: ChainFrame, reduction: Reduction, number: int) -> None:
        super().__init__(frame, reduction, number)
        self.combiner = Combiner.of(reduction.combiner)
        self.in_order = reduction.in_order and Combiner.of(reduction.in_order)
        self.identities = [self.builder.literal(identity.array) for identity in reduction.identities]
        self.totals = [self.builder.declare(identity, frame.row_registers) for identity in self.identities]
        frame.online_totals += self.totals if reduction.online else []

    def add(self, tiles: Sequence[Tile], turn: Turn) -> None:
        frame, builder = self.frame, self.builder
        tiles = [frame.builder.convert(tile, total.dtype) for tile, total in zip(tiles, self.totals)]
        if turn.excess.high > 0:
            tiles = builder.select(builder.mask([turn.excess]), tiles, self.identities)
        totals: Sequence[Tile] = frame.read(self.totals)
        if self.in_order:
            for strip in frame.unstack(tiles, frame.strip.expr):
                for element in frame.unstack(strip, frame.element.expr):
                    totals = builder.combine(self.in_order, totals, element)
        else:
            totals = builder.combine(self.combiner, totals, builder.fold(self.combiner, tiles, frame.column_registers))
        frame.assign(self.totals, totals)

    def finish(self) -> None:
        totals = self.builder.fold(self.combiner, self.frame.read(self.totals), (), _ACROSS_QUAD)
        self.frame.row_totals[self.number] = totals[0]
        self._store_totals(totals, self.frame.thread % QUAD)


class _Multiplying(Consuming):
    """The results that a thread holds of one product are just the terms that it must give to the next."""

    def __init__(self, frame: ChainFrame, product: SecondProduct, number: int) -> None:
        super().__init__(frame, product, number)
        builder, factor = self.builder, next(frame.free_factors)
        self.width, self.product = factor.shape[1], product
        padded, vectors = padded_width(self.width), frame.tiling.staged // frame.element.extent
        strip = builder.variable(ir.UNROLLED, padded // (QUAD * RESULT_WIDTH)).expr
        self.first, self.element = strip * QUAD * RESULT_WIDTH, builder.variable(ir.VECTOR, RESULT_WIDTH)
        self.factor = Staged(frame, factor, padded, vectors, frame.element)
        self.total = builder.declare(frame.zero, [*frame.row_registers, *strip.variables, self.element])
        frame.factors.append(self.factor)
        frame.online_totals += [self.total] if product.online else []

    def add(self, tiles: Sequence[Tile], turn: Turn) -> None:
        frame, builder = self.frame, self.builder
        block = builder.variable(ir.UNROLLED, RESULT_WIDTH // 2)
        right = self.factor.fragments(self.first, block, (turn.number * frame.strip.extent + frame.strip.expr) * QUAD)
        op = ir.Mma((frame.strip, frame.element), frame.half, block, self.element)
        left = as_terms(builder, tiles[0], turn.excess)
        builder.assign(self.total, builder.mma(op, left, right, builder.read(self.total)))

    def finish(self) -> None:
        run = Run(self.first + self.frame.thread % QUAD * RESULT_WIDTH, self.element)
        total, column, excess = self.builder.read(self.total), run.start + self.element.expr, run.excess(self.width)
        if self.product.divisor is not None:
            reciprocal = self.builder.call(Fn.DIV, 1, self.frame.row_totals[self.product.divisor])
            total = self.builder.call(Fn.MUL, total, reciprocal)
        if self.product.landing:
            self._land(self.product.landing, total, column, self.width, excess)
        else:
            self._store_totals([total], excess, column)


class _Storing(Consuming):
    def __init__(self, frame: ChainFrame, stored: Stored, number: int) -> None:
        super().__init__(frame, stored, number)
        self.stored = stored

    def add(self, tiles: Sequence[Tile], turn: Turn) -> None:
        self._land(self.stored, tiles[0], turn.column, self.frame.columns, turn.excess)

    def finish(self) -> None:
        """It keeps nothing."""


class _Pivoting(Consuming):
    """A pivot is always finite, so that infinite logits give zero or infinity, and not NaN."""

    def __init__(self, frame: ChainFrame, pivot: Pivot, number: int) -> None:
        super().__init__(frame, pivot, number)
        self.lowest = self.builder.literal(np.asarray(-_LARGEST, F32))
        self.pivot = frame.pivot = self.builder.declare(self.lowest, frame.row_registers)

    def add(self, tiles: Sequence[Tile], turn: Turn) -> None:
        frame, builder = self.frame, self.builder
        if turn.excess.high > 0:  # there a product may meet the sides of another column, and so escape its mask
            tiles = builder.select(builder.mask([turn.excess]), tiles, [self.lowest])
        largest, either = Combiner.of(build.combiner(Fn.MAX, F32)), Combiner.of(build.combiner(Fn.OR, BOOL))
        old, (peak,) = builder.read(self.pivot), builder.fold(largest, tiles, frame.column_registers)
        passed = builder.call(Fn.LT, builder.call(Fn.ADD, old, PIVOT_SLACK), peak)
        votes = builder.ballot(builder.fold(either, [passed], frame.row_registers)[0])
        with builder.branch(builder.call(Fn.NE, votes, 0), uniform=False):
            (peak,) = builder.fold(largest, [peak], (), _ACROSS_QUAD)
            new = builder.call(Fn.MIN, builder.call(Fn.MAX, old, peak), _LARGEST)
            scale = builder.call(Fn.EXP, builder.call(Fn.SUB, old, new))
            for total in frame.online_totals:
                builder.assign(total, builder.call(Fn.MUL, builder.read(total), scale))
            builder.assign(self.pivot, new)

    def finish(self) -> None:
        self._store_totals([self.builder.read(self.pivot)], self.frame.thread % QUAD)


CONSUMERS: dict[type, Callable[[ChainFrame, Any, int], Consuming]] = {
    Reduction: _Reducing,
    SecondProduct: _Multiplying,
    Stored: _Storing,
    Pivot: _Pivoting,
}
