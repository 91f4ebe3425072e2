"""Keeps collections of the whole heap, which take 0.1 s or more, out of the work that makes many objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from braze.runtime.process.shared_setting import SharedSetting

_THRESHOLDS = (200_000, 5, 1 << 30)
"""Graphs are cyclic, so a long program still needs young collections; but none need visit the rest of the heap."""
_FEW_OBJECTS = 350
_MOST_IN_A_ROW = 10

_thresholds = SharedSetting(
    lambda: partial(gc.set_threshold, *gc.get_threshold()),
    lambda: gc.set_threshold(*_THRESHOLDS) if gc.get_threshold()[0] else None,  # zero means never
)


def collect_young() -> None:
    """Python visits older objects only when it starts a collection itself, so this leaves it some of them."""
    objects, collections, _ = gc.get_count()
    if objects > _FEW_OBJECTS and collections <= _MOST_IN_A_ROW and gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(0)


@contextmanager
def few_collections() -> Iterator[None]:
    """Makes garbage collections rare, for as long as any thread is inside."""
    with _thresholds.changed():
        yield
        if len(_thresholds.holders) == 1:
            collect_young()
