"""Triangular solves with many right-hand sides, as a kernel in which each thread solves for a few of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from braze.frontend.matrices import Matrices
from braze.ir import movement
from braze.ir.graph import make
from braze.ir.ops import Results, Types
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, Shape
from braze.passes.rows.ops import RowOp
from braze.runtime.target import WARP

_MOST_THREADS = 128
_PLENTY = 1 << 16
"""From so many sides in all, a thread takes two, which share what it loads of the triangle."""


@dataclass(frozen=True)
class Substitute(RowOp):
    """For operands a [count, n, n] and b [count, n, sides]: the x for which the lower triangle of a times x is b."""

    unit: bool
    """Whether the diagonal counts as ones."""
    held: int
    """The sides for each thread."""

    def launch(self, operands: Sequence[Shape]) -> tuple[int, int]:
        count, _, sides = operands[1]
        tiles = ceil_div(sides, _MOST_THREADS * self.held)
        return count * tiles, round_up(ceil_div(sides, tiles * self.held), WARP)

    def result_types(self, operands: Types) -> Results:
        return (operands[1],)


def substitute_in_kernel(a: Matrices, b: Matrices, unit: bool) -> Matrices:
    count, sides = math.prod(b.shape[:-2]), b.shape[-1]
    held = 2 if b.dtype == F32 and sides > WARP and count * sides >= _PLENTY else 1
    operands = (movement.reshape(each.parts[0], (count, *each.shape[-2:])) for each in (a, b))
    return Matrices(movement.reshape(make(Substitute(unit, held), *operands)[0], b.shape))
