"""Settings of the Python interpreter that suit a compiler, for as long as any thread is compiling."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from braze.ir.interning import trim_memos
from braze.runtime.process.forks import require_unforked, spoil_children_while
from braze.runtime.process.garbage_collection import few_collections

_SWITCH_SECONDS = 1e-4
"""A thread that drives LLVM or `ptxas` wants the GIL a dozen times for a batch, and each time waits this long."""

_lock = threading.RLock()
_compilations = 0
_restore = ExitStack()
spoil_children_while(lambda: _compilations)  # LLVM's lock may be held


@contextmanager
def tuned_for_compiling() -> Iterator[None]:
    global _compilations
    require_unforked()
    with _lock:
        _compilations += 1
        if _compilations == 1:
            _restore.enter_context(few_collections())
            # Python keeps whole microseconds and rounds down, which would lose one each time.
            _restore.callback(sys.setswitchinterval, sys.getswitchinterval() + 5e-7)
            sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            _compilations -= 1
            if not _compilations:
                trim_memos()
                _restore.close()
