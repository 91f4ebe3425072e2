"""What a device makes of a kernel launch or a library call when it loads an executable."""

from collections.abc import Callable
from dataclasses import dataclass

from braze.ir.callback import Callback
from braze.ir.collective import Collective
from braze.runtime.executable.kernel import Slice


@dataclass(frozen=True, slots=True)
class NativeStep:
    """Calls `void entry(ptr words, i64 first, i64 end)` on ranges of groups, perhaps from several threads at once."""

    entry: int
    words: tuple[Slice | int, ...]
    """A slice arrives as its address."""
    groups: int = 1
    owner: object = None
    """Whatever owns the memory that the words point to. It lives as long as the program."""


@dataclass(frozen=True, slots=True)
class PythonStep:
    """Calls `function` on the stream's thread with the address of each slice. What it raises ends the run."""

    function: Callable[..., None]
    slices: tuple[Slice, ...] = ()
    guard: int | None = None
    """The address of a byte. While that is zero the step is skipped, without entering Python."""


@dataclass(frozen=True, slots=True)
class CallbackStep:
    """Asks the run's host, on the stream's thread. If that fails, the run ends but the stream goes on."""

    callback: Callback
    slices: tuple[Slice, ...]
    guard: None = None


@dataclass(frozen=True, slots=True)
class CollectiveStep:
    """Exchanges data with the run's peers, on the stream's thread."""

    collective: Collective
    slices: tuple[Slice, ...]
    guard: None = None


HostStep = PythonStep | CallbackStep | CollectiveStep
Step = NativeStep | HostStep
