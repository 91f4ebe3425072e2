"""Refuses work in a forked child, where it would wait for threads and locks that were left in the parent."""

import os
from collections.abc import Callable

from braze.errors import DeviceError

FORKED = (
    "Braze cannot be used in a process that was forked after it started, since threads and GPU contexts do not "
    "survive a fork. Use the 'spawn' or 'forkserver' start method of multiprocessing."
)

_spoilt = False


def spoil_children_while(is_busy: Callable[[], object]) -> None:
    def note() -> None:
        global _spoilt
        _spoilt = _spoilt or bool(is_busy())

    os.register_at_fork(after_in_child=note)


def require_unforked() -> None:
    if _spoilt:
        raise DeviceError(FORKED)
