"""Keeps collections of the whole heap, which take 0.1 s or more, out of the work that makes many objects."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_THRESHOLDS = (200_000, 5, 1 << 30)
"""Graphs are cyclic, so a long program still needs young collections; but none need visit the rest of the heap."""
_FEW_OBJECTS = 350
_MOST_IN_A_ROW = 10

_lock = threading.RLock()
_holders = 0
_restore = ExitStack()


def collect_young() -> None:
    """Python visits older objects only when it starts a collection itself, so this leaves it some of them."""
    objects, collections, _ = gc.get_count()
    if objects > _FEW_OBJECTS and collections <= _MOST_IN_A_ROW and gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(0)


@contextmanager
def few_collections() -> Iterator[None]:
    """For as long as any thread is inside."""
    global _holders
    with _lock:
        _holders += 1
        if _holders == 1 and gc.get_threshold()[0]:  # zero means never
            _restore.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(*_THRESHOLDS)
    try:
        yield
        if _holders == 1:
            collect_young()
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _restore.close()
