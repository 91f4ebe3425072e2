"""The tile IR's operations for tensor cores: mbarriers, copies of boxes and warpgroup products.

They are Hopper's TMA and `wgmma`. Other GPUs run the same operations with `cp.async` and `mma.sync`.
Their `offset`s count bytes of the block's shared memory. The kernel that uses them orders its own accesses, so the
pass that derives barriers leaves them alone.

A matrix in shared memory lies in *panels*. A panel has one line of `LINE_BYTES` for each step along the major axis, and
the next panel continues along the minor axis. Each line is swizzled as TMA and `wgmma` expect.
"""

from dataclasses import dataclass
from typing import NamedTuple

from braze.ir.expr import Expr, Var
from braze.ir.types import DType
from braze.runtime.executable.kernel import TensorMap

SLICE_BYTES = 32
"""The depth that one `wgmma` instruction sums over."""
HALF_OF_TF32, TF32_NAN = 1 << 12, 2**31 - 1
"""Adding the first to the bits of a float32 rounds it to TF32. A NaN gets the second as its bits instead."""


class Panels(NamedTuple):
    """How an operand of a product lies in shared memory."""

    depth_is_minor: bool
    panel_bytes: int


class Fragment(NamedTuple):
    """The register variables of a tile in the layout of a product's result.

    Lane l of a warp holds row `l // 4 + 8 * half` and column `8 * block + 2 * (l % 4) + element`.
    """

    half: Var
    block: Var
    element: Var


@dataclass(frozen=True)
class Bind:
    """Makes an int32 scalar an index variable. Unlike a lookup it is not clamped, so it must be in range."""

    variable: Var


@dataclass(frozen=True)
class Uniform:
    """An int32 that all lanes of the warp have alike, marked so that it can stay in a uniform register."""


@dataclass(frozen=True)
class Elect:
    """True in the lanes of the warp that start its copies: one with TMA, and otherwise all."""


@dataclass(frozen=True)
class SetRegisters:
    """Changes how many registers each thread of the warpgroup has."""

    count: int
    grows: bool


@dataclass(frozen=True)
class InitBarrier:
    """Makes an mbarrier, each phase of which ends after so many arrivals."""

    offset: Expr
    arrivals: int


@dataclass(frozen=True)
class Arrive:
    """Takes a mask. Where it holds, the thread arrives at an mbarrier."""

    offset: Expr


@dataclass(frozen=True)
class ArriveAfterCopies:
    """The elected lanes make one arrival at an mbarrier, whose phase then also waits for the copies they started."""

    offset: Expr
    copied_bytes: int


@dataclass(frozen=True)
class Wait:
    """Waits until an mbarrier's phase of this parity has ended. On a new one, parity 1 counts as ended."""

    offset: Expr
    parity: Expr


@dataclass(frozen=True)
class TensorCopy:
    """In the elected lanes, starts a copy of one box of a view into a panel. Its bytes count towards `barrier`."""

    view: TensorMap
    minor: Expr
    major: Expr
    plane: Expr
    offset: Expr
    barrier: Expr


@dataclass(frozen=True)
class Fence:
    """Makes what this thread has written to shared memory visible to the asynchronous units."""


@dataclass(frozen=True)
class Multiply:
    """Starts a warpgroup's product of 64 rows, into the `columns // 2` accumulator registers from `first` on.

    The left operand is in shared memory, or else it is the instruction's operand, in the layout `fragment`. A float32
    one there gives each eight of its columns in the order 0, 2, 4, 6, 1, 3, 5, 7.
    """

    first: int
    columns: int
    depth: int
    dtypes: tuple[DType, DType]
    """The types of the operands. Integers are summed in int32, and floats in float32."""
    adds: bool
    """Whether it adds to the accumulators, or replaces them."""
    right: Expr
    right_panels: Panels
    left: Expr | None = None
    left_panels: Panels | None = None
    fragment: Fragment | None = None


@dataclass(frozen=True)
class AwaitProducts:
    """Waits until only the latest `pending` products of this warp are under way."""

    pending: int = 0


@dataclass(frozen=True)
class ReadAccumulators:
    first: int
    fragment: Fragment


@dataclass(frozen=True)
class WriteAccumulators:
    first: int
    fragment: Fragment


AsyncOp = (Bind | Uniform | Elect | SetRegisters | InitBarrier | Arrive | ArriveAfterCopies | Wait | TensorCopy) | (
    Fence | Multiply | AwaitProducts | ReadAccumulators | WriteAccumulators
)
