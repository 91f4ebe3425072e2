"""A compiled program."""

from dataclasses import dataclass
from functools import cached_property

from braze.ir.partitioning import Partitioning
from braze.ir.sizes import round_up
from braze.ir.types import DType, Shape, TensorType
from braze.runtime.executable.kernel import LoaderSpec, Slice
from braze.runtime.executable.thunks import Thunk
from braze.runtime.target import Target


@dataclass(frozen=True)
class Executable:
    """Its allocations are numbered: each parameter, each result, the constants, the arena, then the host's arena."""

    name: str
    target: Target
    parameters: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    thunks: tuple[Thunk, ...]
    kernels: tuple[LoaderSpec, ...]
    constants: bytes = b""
    arena_bytes: int = 0
    """Temporary memory, which holds nothing from one run to the next."""
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and a donated parameter, which must be given the same address.

    The program overwrites such a parameter. A caller that cannot give it away passes a copy.
    """
    donated: frozenset[int] = frozenset()
    """The parameters that the caller gives away, whether or not a result reuses them."""
    flops: int = 0
    transcendentals: int = 0
    """Like `flops`, this counts the program as it was written."""
    scopes: tuple[str, ...] = ()
    """For each of the thunks' `leaves`, if known, the user's names around its work, as in "Encoder/Dense_0"."""
    partitioning: Partitioning | None = None
    host_arrays: frozenset[int] = frozenset()
    """The positions, among the parameters and then the results, of those in host memory."""
    host_arena_bytes: int = 0
    """Temporary memory on the host, for what the program offloads."""
    layouts: tuple[tuple[int, Shape], ...] = ()
    """For each array that is not row-major, its position as in `host_arrays`, and its axes from major to minor."""

    @property
    def constants_allocation(self) -> int:
        return len(self.parameters) + len(self.results)

    @property
    def arena_allocation(self) -> int:
        return self.constants_allocation + 1

    @property
    def host_arena_allocation(self) -> int:
        return self.constants_allocation + 2

    def is_on_host(self, allocation: int) -> bool:
        return allocation in self.host_arrays or allocation == self.host_arena_allocation

    @cached_property
    def allocation_sizes(self) -> list[int]:
        own = len(self.constants), self.arena_bytes, self.host_arena_bytes
        return [*(type.nbytes for type in self.parameters + self.results), *own]

    def holds(self, part: Slice) -> bool:
        """Whether `part` lies in its allocation, or at most reaches the end of its last word, as atomics do."""
        size = self.allocation_sizes[part.allocation] if 0 <= part.allocation < len(self.allocation_sizes) else -4
        return 0 <= part.offset <= part.offset + part.size <= round_up(size, 4)


@dataclass(frozen=True)
class Saved:
    """What a saved file holds."""

    executable: Executable
    input_names: tuple[str, ...]
    processor_features: tuple[str, ...] = ()
    """What `host` kernels need of a processor, as LLVM names it."""
    unpacked: tuple[tuple[int, DType], ...] = ()
    """Arrays of packed types that the executable holds as `uint8`, a byte for each element, as those of format 1 do.

    Each has its position among the parameters and then the results, and the type that the caller knows it by.
    """
