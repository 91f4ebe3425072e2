"""A ring of slots in shared memory, which loaders fill and consumers empty. Each slot has an mbarrier for both."""

from typing import NamedTuple

import numpy as np

from braze.codegen.tile.asynchronous import Arrive, InitBarrier, Wait
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Tile
from braze.ir.expr import Expr, const
from braze.ir.functions import Fn
from braze.ir.types import I32
from braze.plan.contractions.loads import Ring

MBARRIER_BYTES = 8


class PlacedRing(NamedTuple):
    ring: Ring
    start: int
    barriers: int

    @property
    def barrier_bytes(self) -> int:
        return 2 * MBARRIER_BYTES * self.ring.slots

    def offset(self, slot: Expr) -> Expr:
        return slot * self.ring.slot_bytes + self.start

    def full(self, slot: Expr) -> Expr:
        return slot * (2 * MBARRIER_BYTES) + self.barriers

    def empty(self, slot: Expr) -> Expr:
        return self.full(slot) + MBARRIER_BYTES

    def initialise(self, builder: TileBuilder, fillers: int, emptiers: int) -> None:
        for slot in map(const, range(self.ring.slots)):
            builder.issue(InitBarrier(self.full(slot), fillers))
            builder.issue(InitBarrier(self.empty(slot), emptiers))


class Cursor:
    """One warp's place in a ring. It is counted, since dividing by the number of slots would be slow."""

    def __init__(self, builder: TileBuilder, placed: PlacedRing, *, fills: bool) -> None:
        self.builder, self.placed, self._fills = builder, placed, fills
        self._slot, self._parity = (builder.declare(builder.literal(np.asarray(n, I32)), ()) for n in (0, fills))

    def acquire(self) -> Expr:
        """Waits for the next slot to be empty if this warp fills it, and otherwise to be full. Returns its number."""
        builder, placed = self.builder, self.placed
        slot, parity = builder.read(self._slot), builder.read(self._parity)
        number = builder.bind(slot, placed.ring.slots)
        builder.issue(Wait((placed.empty if self._fills else placed.full)(number), builder.bind(parity, 2)))
        wraps = builder.call(Fn.EQ, slot, placed.ring.slots - 1)
        builder.assign(self._slot, builder.call(Fn.SELECT, wraps, 0, builder.call(Fn.ADD, slot, 1)))
        builder.assign(self._parity, builder.call(Fn.SELECT, wraps, builder.call(Fn.XOR, parity, 1), parity))
        return number

    def skip(self, count: int, condition: Tile) -> None:
        """If the condition holds, passes over so many slots, which are for other consumers."""
        builder, slots = self.builder, self.placed.ring.slots
        slot, parity = builder.read(self._slot), builder.read(self._parity)
        total = builder.call(Fn.ADD, slot, builder.call(Fn.SELECT, condition, count % (2 * slots), builder.zero(I32)))
        builder.assign(self._slot, builder.call(Fn.REM, total, slots))
        builder.assign(
            self._parity, builder.call(Fn.AND, builder.call(Fn.ADD, parity, builder.call(Fn.DIV, total, slots)), 1)
        )

    def release(self, slot: Expr, mask: Tile) -> None:
        """Hands a slot to the other side. `mask` must hold in one lane at most."""
        barrier = (self.placed.full if self._fills else self.placed.empty)(slot)
        self.builder.issue(Arrive(barrier), mask)

    def latest(self, back: int = 0) -> Expr:
        """The slot that was acquired last, or so many before that."""
        slots, builder = self.placed.ring.slots, self.builder
        number = builder.call(Fn.SUB, builder.read(self._slot), back + 1)
        wrapped = builder.call(Fn.SELECT, builder.call(Fn.LT, number, 0), builder.call(Fn.ADD, number, slots), number)
        return builder.bind(wrapped, slots)
