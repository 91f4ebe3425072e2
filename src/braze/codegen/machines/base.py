"""The interface between kernel lowering, which is the same everywhere, and one kind of processor."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from braze.codegen.machines.tensor_unit import TensorUnit
from braze.codegen.tile.ir import Copies
from braze.native.builder import Function, Module, Value, vector_width
from braze.runtime.executable.kernel import Argument, LoaderSpec, TensorMap
from braze.runtime.target import Target

AtomicOperation = Literal["add", "fadd", "max", "min", "umax", "umin", "and", "or", "xor"]


@dataclass(frozen=True)
class Prototype:
    """What a kernel takes. Its blocks and threads are numbered along one dimension each."""

    name: str
    """A unique, valid identifier."""
    written: tuple[bool, ...]
    """For each buffer, whether the kernel writes it. A written buffer overlaps no other."""
    scalars: int
    threads: int
    shared_bytes: int
    cluster: int = 1
    """The blocks in a cluster, which have consecutive numbers: up to 8, and more than one only from sm_90."""
    cooperative: bool = False
    """Whether all its blocks run at once, as `grid_barrier` needs."""
    min_blocks: int | None = None
    """The fewest blocks that a multiprocessor must hold (`minnctapersm`). Fewer lets each have more registers."""
    facts: tuple[Argument, ...] | None = None
    """What is known of each argument, if the kernel serves one launch. Its buffers may then overlap or be unaligned."""
    copies: Copies | None = None
    """The copies of the kernel that one launch runs side by side, which only a GPU has."""
    whole_lines: bool = False
    tensor_maps: tuple[TensorMap, ...] = ()
    accumulators: int = 0
    """The registers that each thread keeps for warpgroup products. A kernel with any has a `TensorUnit`."""

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return tuple(map(Argument, self.written)) if self.facts is None else self.facts

    def pointer_attributes(self, *, aliasing: bool) -> list[str]:
        """LLVM's, for each buffer: either how it may alias, or its alignment; and its size, if that is known."""
        found = []
        for each in self.arguments:
            words = ["noalias"] * each.exclusive + ["readonly"] * (not each.written)
            words = words if aliasing else [f"align {each.alignment}"]
            found.append(" ".join(words + [f"dereferenceable({each.size})"] * bool(each.size)))
        return found

    @property
    def arity(self) -> int:
        return len(self.written) * (self.copies.copies if self.copies else 1) + len(self.tensor_maps) + self.scalars

    def require_cooperative(self) -> None:
        if not self.cooperative:
            raise ValueError(f"{self.name} has a grid barrier, but is not cooperative")


class WorkItem(ABC):
    """The code of one thread, under construction. Values are scalars unless said otherwise."""

    function: Function
    buffers: list[Value]
    scalars: list[Value]
    """The scalar arguments, each an i64."""
    group: Value
    """The number of this thread's block, an i32."""
    item: Value
    """The number of this thread in its block, an i32."""
    scratch: Value
    """The address of the memory that the block shares, aligned to 16 bytes."""
    tensor_unit: TensorUnit
    """The tensor cores, which only a kernel with accumulators has."""
    vector_adds: Collection[str] = ()
    """The vectors of floats that `atomic` can also add, in a buffer; pairs of 16-bit floats in shared memory too."""

    def _enter_copy(self, copies: Copies, buffers: int) -> Value:
        """Makes `group` count within this thread's copy of the kernel. Returns the number of its first
        buffer, an i64.
        """
        function = self.function
        copy, self.group = (function.binary(opcode, self.group, copies.blocks) for opcode in ("udiv", "urem"))
        return function.cast("zext", function.mul(copy, buffers), "i64")

    def load(self, type: str, address: Value, align: int) -> Value:
        """Read a scalar or a vector from a buffer or from shared memory."""
        return self.function.load(type, address, align)

    def store(self, value: Value, address: Value, align: int) -> None:
        self.function.store(value, address, align)

    def prefetch(self, address: Value) -> None:  # noqa: B027
        """A hint that part of a buffer will soon be read."""

    def wrote_panel(self) -> None:  # noqa: B027
        """Notes that the thread has written an operand of a warpgroup's product, which needs a fence."""

    def in_peer(self, address: Value, rank: Value) -> Value:
        """The same place in the shared memory of the cluster's block `rank`, an i32. Only `store` takes such an
        address.
        """
        raise ValueError("this machine has no clusters")

    @abstractmethod
    def warp_barrier(self) -> None:
        """Wait for all 32 threads of the warp, and make their writes visible. Other warps may be anywhere."""

    @abstractmethod
    def barrier(self) -> None:
        """Wait for every thread of the block, and make their writes visible."""

    @abstractmethod
    def cluster_barrier(self) -> None:
        """Wait for every thread of the cluster, and make their writes visible."""

    @abstractmethod
    def grid_barrier(self, counter: Value) -> None:
        """Wait for every thread of a cooperative kernel, and make their writes visible.

        `counter` points to 4 bytes in a written buffer, which are zero at first and which nothing else touches.
        A kernel leaves them fit for the next launch, though not always zero.
        """

    @abstractmethod
    def shuffle_xor(self, word: Value, mask: int) -> Value:
        """The i32 that the thread numbered `item ^ mask` passes. All 32 threads of the warp take part."""

    def shuffled(self, value: Value, mask: int) -> Value:
        """`shuffle_xor` for a value of any type."""
        function = self.function
        if (count := vector_width(value.type)) > 1:
            return function.pack([self.shuffled(function.extract(value, index), mask) for index in range(count)])
        if value.type in ("i64", "double"):
            halves = self.shuffled(function.emit("<2 x i32>", f"bitcast {value} to <2 x i32>"), mask)
            return function.emit(value.type, f"bitcast {halves} to {value.type}")
        widen, narrow = ("bitcast", "bitcast") if value.type == "float" else ("zext", "trunc")
        return function.cast(narrow, self.shuffle_xor(function.cast(widen, value, "i32"), mask), value.type)

    def ballot(self, flag: Value) -> Value:
        """An i32 with the i1 of each thread of the warp. All 32 threads take part."""
        function = self.function
        word = function.binary("shl", function.cast("zext", flag, "i32"), function.binary("and", self.item, 31))
        for mask in (1, 2, 4, 8, 16):
            word = function.binary("or", word, self.shuffle_xor(word, mask))
        return word

    @abstractmethod
    def atomic(self, operation: AtomicOperation, address: Value, value: Value) -> None:
        """Update an i32, i64, float or double in a buffer or in shared memory, with relaxed ordering."""

    @abstractmethod
    def compare_and_swap(self, address: Value, expected: Value, desired: Value) -> Value:
        """Replace an i32 or i64 in a buffer if it is `expected`, and return what was there."""


class Machine(ABC):
    def __init__(self, target: Target, spill_limit: int | None = None) -> None:
        self.target, self.spill_limit = target, spill_limit
        """On a GPU, `compile` raises `RegisterSpillError` for a kernel whose threads each spill more bytes."""

    @abstractmethod
    def kernel(self, module: Module, prototype: Prototype) -> AbstractContextManager[WorkItem]:
        """Define a kernel in `module`; the caller emits the body of one thread inside the `with`."""

    @abstractmethod
    def compile(self, module: Module, prototypes: Sequence[Prototype]) -> list[LoaderSpec]:
        """Machine code for the kernels of `module`. Several threads may call this at once."""
