"""Arithmetic on positions that depend on data or on a loop's iteration, which index expressions cannot state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Tile
from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.types import I32


@dataclass(frozen=True)
class Number:
    """An int32 tile, or the boolean one that a comparison gives."""

    builder: TileBuilder
    tile: Tile

    def _tile_of(self, other: Number | int) -> Tile:
        return other.tile if isinstance(other, Number) else self.builder.literal(np.asarray(other, I32))

    def _apply(self, fn: Fn, *others: Number | int) -> Number:
        tiles = [self.tile, *map(self._tile_of, others)]
        return Number(self.builder, self.builder.apply(ops.Elementwise(fn, fn.result_type(tiles[-1].dtype)), *tiles))

    def __add__(self, other: Number | int) -> Number:
        return self._apply(Fn.ADD, other)

    def __sub__(self, other: Number | int) -> Number:
        return self._apply(Fn.SUB, other)

    def __mul__(self, other: Number | int) -> Number:
        return self._apply(Fn.MUL, other)

    def __lshift__(self, other: Number | int) -> Number:
        return self._apply(Fn.SHIFT_LEFT, other)

    def __rshift__(self, other: Number | int) -> Number:
        return self._apply(Fn.SHIFT_RIGHT_ARITHMETIC, other)

    def __and__(self, other: Number | int) -> Number:
        return self._apply(Fn.AND, other)

    def __or__(self, other: Number) -> Number:
        return self._apply(Fn.OR, other)

    def __invert__(self) -> Number:
        return self._apply(Fn.NOT)

    def __lt__(self, other: Number | int) -> Number:
        return self._apply(Fn.LT, other)

    def __le__(self, other: Number | int) -> Number:
        return self._apply(Fn.LE, other)

    def is_zero(self) -> Number:
        return self._apply(Fn.EQ, 0)

    def bit_count(self) -> Number:
        return self._apply(Fn.POPCOUNT)

    def at_most(self, other: Number | int) -> Number:
        return self._apply(Fn.MIN, other)

    def at_least(self, other: Number | int) -> Number:
        return self._apply(Fn.MAX, other)

    def choose(self, if_true: Number | int, if_false: Number | int) -> Number:
        return self._apply(Fn.SELECT, if_true, if_false)
