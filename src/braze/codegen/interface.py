"""The interface of emitters, which the compiler's fusions and users' composites share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from braze.codegen.names import Names
from braze.codegen.tile.ir import TileKernel
from braze.errors import InvalidProgramError
from braze.ir.types import TensorType
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, WorkDimensions
from braze.runtime.executable.launch_checks import check_dimensions, check_kernel
from braze.runtime.executable.thunks import KernelThunk, Thunk
from braze.runtime.target import Target

if TYPE_CHECKING:
    from braze.codegen.thread_maps import ThreadMap


class KernelTable:
    """The distinct kernels that some thunks launch."""

    def __init__(self, target: Target) -> None:
        self.target, self.names = target, Names()
        self.kernels: list[tuple[str, TileKernel | LoaderSpec]] = []
        """The kernels so far, each with its name. A thunk refers to one by position."""
        self._numbers: dict[Hashable, int] = {}

    def number(self, kernel: TileKernel | LoaderSpec, name: Callable[[], str]) -> int:
        """The kernel's position. If it is new, it is added under `name()`."""
        number = self._numbers.setdefault(kernel.text if isinstance(kernel, TileKernel) else kernel, len(self.kernels))
        if number == len(self.kernels):
            self.kernels.append((name(), kernel))
        return number

    def thunk(self, number: int, spec: KernelSpec) -> KernelThunk:
        """Raises unless the launch suits the device and the kernel."""
        check_dimensions(spec, self.target)
        _, kernel = self.kernels[number]
        if isinstance(kernel, LoaderSpec):
            check_kernel(kernel, spec, self.target)
            if kernel.contract and (built := kernel.contract.architecture) not in (None, self.target.architecture):
                raise InvalidProgramError(f"{spec.name} was built for {built}, and not for {self.target.architecture}")
        return KernelThunk(number, spec)


Context = TypeVar("Context", bound=KernelTable)
T = TypeVar("T")


class Emitter(ABC, Generic[Context]):
    """Turns one fusion into thunks."""

    @abstractmethod
    def emit(self, context: Context) -> Sequence[Thunk]:
        """They need not all be kernels, and there may be none."""


class KernelEmitter(Emitter[Context]):
    """An emitter of one kernel, which computes the fusion's `roots` from its `operands`."""

    @property
    @abstractmethod
    def roots(self) -> Sequence[TensorType]: ...

    @property
    @abstractmethod
    def operands(self) -> Sequence[TensorType]: ...

    @abstractmethod
    def launch_dimensions(self) -> WorkDimensions: ...

    @abstractmethod
    def thread_to_output(self, root: int) -> ThreadMap | None:
        """The elements of a root that each thread writes. None if that depends on data, or is not known."""

    @abstractmethod
    def thread_to_input(self, root: int, operand: int) -> ThreadMap | None:
        """The elements of an operand that each thread reads for a root. None if data decides, or it is not known."""


def nth(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise InvalidProgramError(f"There is no {what} {index}: the fusion has {len(items)}")
    return items[index]
