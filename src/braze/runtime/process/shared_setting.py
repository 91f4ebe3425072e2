"""A setting of the interpreter that is changed for as long as any thread needs that."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class SharedSetting:
    """Ctrl-C may come between any two lines, so each step can be repeated, and undone whether or not it was done."""

    def __init__(self, prepare_undo: Callable[[], Callable[[], object]], change: Callable[[], object]) -> None:
        self._prepare_undo, self._change = prepare_undo, change
        self._lock = threading.RLock()
        self._undo: Callable[[], object] | None = None
        self.holders: set[object] = set()

    @contextmanager
    def changed(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                self.holders.add(holder)
                if not self._undo:
                    self._undo = self._prepare_undo()
                    self._change()
            yield
        finally:
            try:
                self._leave(holder)
            finally:
                self._leave(holder)

    def _leave(self, holder: object) -> None:
        with self._lock:
            self.holders.discard(holder)
            if self._undo and not self.holders:
                self._undo()
                self._undo = None
