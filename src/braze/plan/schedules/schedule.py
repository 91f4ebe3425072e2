"""A schedule: how the axes of a region are spread over the levels of the machine."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from braze.ir.expr import Expr, Var, delinearise
from braze.ir.graph import Value
from braze.ir.interning import Record
from braze.ir.sizes import ceil_div
from braze.runtime.target import WARP


class Scope(IntEnum):
    """The levels of the machine, each with a barrier of its own."""

    THREAD = 0
    WARP = 1
    BLOCK = 2
    CLUSTER = 3
    GRID = 4

    def __repr__(self) -> str:
        return self.name.lower()


BLOCK, THREAD = "cta", "thread"
"""The names of the variables that number a kernel's blocks, and a block's threads."""

EXCHANGE_BYTES = 32 * 1024
"""The shared memory that exchanges rotate through. Past it, a barrier is better than fitting fewer blocks."""


@dataclass(frozen=True, eq=False)
class Split(Record):
    """Some axes, flattened and cut into digits. From major to minor: block, loop, unroll, thread, vector element."""

    axes: tuple[Var, ...] = ()
    loop: int = 1
    unroll: int = 1
    threads: int = 1
    """A power of two."""
    width: int = 1
    """How many neighbouring elements a thread holds. Only on `host` need this not divide the minor axis."""
    peel: Expr | None = None
    """For one axis whose rows start anywhere: the elements before a row's first aligned vector.

    The digits then cover only the vectors that every row has. A few elements at both ends are left over.
    """

    @cached_property
    def row_padding(self) -> int:
        """With several axes, the minor one counts as longer by this much, so that it takes whole vectors."""
        return -self.axes[-1].extent % self.width if len(self.axes) > 1 else 0

    @cached_property
    def extent(self) -> int:
        *major, minor = [axis.extent for axis in self.axes] or [1]
        size = math.prod(major) * (minor + self.row_padding)
        return (size - self.peel.high) // self.width * self.width if self.peel else size

    @cached_property
    def registers(self) -> int:
        return self.unroll * self.width

    @cached_property
    def tile(self) -> int:
        """The elements that a block holds at one time."""
        return self.unroll * self.threads * self.width

    @cached_property
    def tiles(self) -> int:
        return ceil_div(self.extent, self.tile)

    @cached_property
    def blocks(self) -> int:
        return ceil_div(self.tiles, self.loop)


@dataclass(frozen=True)
class Transposition:
    """The last two outer splits form a tile, which a block traverses in either order, `threads` at a time."""

    threads: int
    width: int
    """The vector width along the last split."""
    other_width: int
    """The vector width along the split before that, for the loads and stores that are contiguous that way."""


@dataclass(frozen=True)
class Schedule:
    outer: tuple[Split, ...]
    inner: Split = Split()
    inner_is_minor: bool = False
    """Whether neighbouring threads differ along the inner axes, rather than the outer."""
    transposition: Transposition | None = None
    ordered: bool = False
    """The inner axes are those along which scatter updates may collide, and one thread takes them in order."""
    bins: tuple[Value, ...] = ()
    """The results of scatters that each block first gathers in shared memory. If there are two outer splits, the first
    numbers the slices of those results, and a block gathers one slice.
    """
    min_blocks: int | None = None
    """If the blocks are few: how many share a multiprocessor. Left alone, `ptxas` gives up registers, and with
    them loads in flight, to fit more.
    """
    clustered: bool = False
    """Whether the blocks along one row form a cluster, and so finish their reductions themselves."""
    whole_lines: bool = False
    """Whether loads ask L2 for all of a cache line, of which neighbouring blocks read the rest."""

    @property
    def cluster(self) -> int:
        return self.inner.blocks if self.clustered else 1

    @property
    def outer_blocks(self) -> int:
        return math.prod([split.blocks for split in self.outer])

    @property
    def splits(self) -> tuple[Split, ...]:
        """All splits, from that along which threads are furthest apart to that along which they are neighbours."""
        return (*self.outer, self.inner) if self.inner_is_minor else (self.inner, *self.outer)

    @property
    def blocks(self) -> int:
        return self.outer_blocks * self.inner.blocks

    @property
    def threads(self) -> int:
        return self.transposition.threads if self.transposition else math.prod([s.threads for s in self.splits])

    @property
    def meets_in_shared_memory(self) -> bool:
        """Whether the threads along the inner axes lie in several warps, so that reducing them takes a barrier."""
        return self.inner.threads > 1 and (self.inner.threads if self.inner_is_minor else self.threads) > WARP

    def block_digits(self, block: Expr) -> list[Expr]:
        """Where a block lies along the inner split and each outer one. The first outer split takes all that remain."""
        blocks = [self.inner.blocks, *(split.blocks for split in self.outer)]
        blocks[1] = max(blocks[1], (block.high + 1) // math.prod([blocks[0], *blocks[2:]]))
        if self.clustered:  # the blocks of a cluster have consecutive numbers
            return [block % blocks[0], *delinearise(block // blocks[0], blocks[1:])]
        return delinearise(block, blocks)
