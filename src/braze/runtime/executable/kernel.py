"""Kernels as data: how one is launched, and where its code comes from."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from braze.errors import InvalidProgramError
from braze.runtime.executable.parameters import Packing, PackingFunction

Extent3 = tuple[int, int, int]
Extents = int | Sequence[int]
"""Extents along x, and perhaps y and z."""

ALIGNMENT = 256
"""Every allocation, and every slice that a kernel receives, starts at a multiple of this."""
MAX_CLUSTER_BLOCKS = 8
"""What every GPU that has clusters allows."""


def extent3(extents: Extents) -> Extent3:
    given = list(extents) if isinstance(extents, Sequence) else [extents]
    if not 1 <= len(given) <= 3 or not all(isinstance(extent, Integral) and extent >= 0 for extent in given):
        raise InvalidProgramError(f"An extent is one to three whole numbers, not {extents!r}")
    x, y, z = map(int, [*given, 1, 1][:3])
    return x, y, z


@dataclass(frozen=True, slots=True)
class Slice:
    """A range of bytes in one of an executable's allocations."""

    allocation: int
    offset: int
    size: int

    def overlaps(self, other: "Slice") -> bool:
        return (
            self.allocation == other.allocation
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )

    def part(self, start: int, size: int | None = None) -> "Slice":
        """`size` of its bytes, or all, from `start` on."""
        size = self.size - start if size is None else size
        if not 0 <= start <= start + size <= self.size:
            raise InvalidProgramError(f"A slice of {self.size} bytes has no {size} bytes from {start} on")
        return Slice(self.allocation, self.offset + start, size)


@dataclass(frozen=True, slots=True)
class WorkDimensions:
    """Groups of items. On a GPU these are blocks of threads; on `host` a group is a task of one item."""

    groups: Extent3
    items: Extent3 = (1, 1, 1)
    cluster: Extent3 = (1, 1, 1)
    """The groups in one cluster."""

    @staticmethod
    def of(groups: Extents, items: Extents = 1, cluster: Extents = 1) -> "WorkDimensions":
        return WorkDimensions(extent3(groups), extent3(items), extent3(cluster))

    @property
    def clusters(self) -> Extent3:
        """How many there are along each axis."""
        return extent3([groups // size for groups, size in zip(self.groups, self.cluster)])

    @property
    def group_count(self) -> int:
        return math.prod(self.groups)

    @property
    def item_count(self) -> int:
        return math.prod(self.items)

    @property
    def is_clustered(self) -> bool:
        return self.cluster != (1, 1, 1)


LINE_BYTES = 128
"""The width of every box that TMA copies, which is also the span over which shared memory is swizzled."""


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A view of one of a launch's buffers along three axes, minor first, from which TMA copies boxes of `lines`.

    Elements of a box that lie outside the view are zero.
    """

    buffer: int
    offset: int
    itemsize: int
    extents: Extent3
    strides: tuple[int, int]
    """The strides of the last two axes, in bytes like `offset`."""
    lines: int
    rounds_to_tf32: bool = False


@dataclass(frozen=True, slots=True)
class KernelSpec:
    """One launch. Unless its loader packs them, the kernel takes `buffers`, `tensor_maps` and `scalars`, in order."""

    name: str
    work: WorkDimensions
    buffers: tuple[Slice, ...]
    invariant: frozenset[int]
    """Positions in `buffers` that the kernel never writes."""
    scalars: tuple[int, ...] = ()
    """The bits of values that are fixed for this launch, such as symbolic extents."""
    scratch_bytes: int = 0
    """Memory that a group's items share: dynamic shared memory on a GPU."""
    cooperative: bool = False
    """Whether all its groups must run at once, because they wait for each other."""
    unbounded: bool = False
    """Whether it holds a loop that only its data can end."""
    tensor_maps: tuple[TensorMap, ...] = ()

    @property
    def arguments(self) -> tuple[Slice, ...]:
        return tuple(buffer for index, buffer in enumerate(self.buffers) if index in self.invariant)

    @property
    def results(self) -> tuple[Slice, ...]:
        """The buffers that it writes, and may also read."""
        return tuple(buffer for index, buffer in enumerate(self.buffers) if index not in self.invariant)


@dataclass(frozen=True, slots=True)
class Argument:
    """What a kernel's code may take for granted about one of its buffers."""

    written: bool
    exclusive: bool = True
    """No other buffer overlaps it, unless the kernel writes neither."""
    alignment: int = ALIGNMENT
    size: int = 0
    """It has at least this many bytes."""


def describe_arguments(buffers: Sequence[Slice], invariant: Set[int]) -> tuple[Argument, ...]:
    """All that is true of these buffers."""
    written = [(index, buffer) for index, buffer in enumerate(buffers) if index not in invariant and buffer.size]
    pairs = ((i, j) for i, ours in written for j, other in enumerate(buffers) if other.size and ours.overlaps(other))
    shared = {index for pair in pairs if pair[0] != pair[1] for index in pair}
    return tuple(
        Argument(index not in invariant, index not in shared, math.gcd(buffer.offset, ALIGNMENT), buffer.size)
        for index, buffer in enumerate(buffers)
    )


@dataclass(frozen=True, slots=True)
class Contract:
    """What is known of the launch that a user's kernel needs. None allows anything."""

    device: str
    architecture: str | None = None
    """The architecture that a program must be compiled for to use it. A saved program may be fitted to another."""
    parameter_sizes: tuple[int, ...] | None = None
    floats: frozenset[int] = frozenset()
    """The parameters that are known to be floats."""
    items: Extent3 | None = None
    cluster: Extent3 | None = None
    scratch_bytes: int = 0
    cooperative: bool = False
    arguments: tuple[Argument, ...] | None = None
    """The arguments of a kernel from Braze's builder, which also numbers its blocks along x alone."""


class Symbol:
    """A function in this process: a C function for `host`, or a CUfunction. `owner` keeps it loaded."""

    def __init__(self, name: str, address: int, owner: object) -> None:
        self.name, self.address, self.owner = name, address, owner

    def __str__(self) -> str:
        return f"the in-process symbol {self.name}"


@dataclass(frozen=True, slots=True, weakref_slot=True)
class LoaderSpec:
    """An entry point in an image of code. Kernels that were compiled together share one image."""

    format: Literal["cubin", "fatbin", "ptx", "object", "symbol"]
    image: bytes
    entry: str
    arity: int
    awaits_producers: bool = False
    """Whether it runs `griddepcontrol.wait` before it touches memory, so that it may be launched early."""
    ptx: bytes = b""
    """What a cubin was assembled from, if its target keeps that."""
    packing: Packing | PackingFunction | None = None
    contract: Contract | None = None
    """The compiler's own kernels have none: it makes each for its launch."""
    symbol: Symbol | None = None
    """A spec of the format "symbol" that lacks this is persistent: `entry` is looked up when it is loaded."""
    spill_bytes: int = 0
    """What each thread of one of the compiler's own kernels stores for want of registers."""
    registers: int | None = None
    """The registers of each thread, if Braze assembled it."""

    @property
    def is_savable(self) -> bool:
        """Whether it means the same in another process."""
        return self.symbol is None and not isinstance(self.packing, PackingFunction)

    def __repr__(self) -> str:
        return f"<{self.format} kernel {self.entry} of {self.arity} parameters>"
