"""Settings of the Python interpreter that suit a compiler, for as long as any thread is compiling."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from braze.ir.interning import trim_memos
from braze.runtime.process.forks import require_unforked, spoil_children_while
from braze.runtime.process.garbage_collection import few_collections
from braze.runtime.process.shared_setting import SharedSetting

_SWITCH_SECONDS = 1e-4
"""A thread that drives LLVM or `ptxas` wants the GIL a dozen times for a batch, and each time waits this long."""


def _prepare_undo() -> Callable[[], None]:
    interval = sys.getswitchinterval() + 5e-7  # Python keeps whole microseconds and rounds down, which would lose one

    def undo() -> None:
        sys.setswitchinterval(interval)
        trim_memos()

    return undo


_switching = SharedSetting(_prepare_undo, lambda: sys.setswitchinterval(_SWITCH_SECONDS))
spoil_children_while(lambda: _switching.holders)  # LLVM's lock may be held


@contextmanager
def tuned_for_compiling() -> Iterator[None]:
    require_unforked()
    with few_collections(), _switching.changed():
        yield
