"""Remembers which events failed. A device reports a failure once, but the results stay wrong."""

import ctypes
import sys
import threading

from braze.errors import DeviceError
from braze.native.builder import Function, Value
from braze.native.records import View, record

_Span = record("Span", "first last")


class Failures:
    def __init__(self) -> None:
        self._span = _Span(sys.maxsize, 0)
        """Holds every event that failed, so that generated code can tell that the others did not."""
        self.address = ctypes.addressof(self._span)
        self._ranges: list[tuple[int, int, str]] = []
        self._lock = threading.Lock()

    def add(self, first: int, last: int, error: DeviceError) -> None:
        with self._lock:
            self._ranges.append((first, last, sys.intern(str(error))))
            self._span.first, self._span.last = min(self._span.first, first), max(self._span.last, last)

    def check(self, event: int) -> None:
        if self._span.first <= event <= self._span.last:
            for first, last, message in self._ranges:
                if first <= event <= last:
                    raise DeviceError(message)


def has_not_failed(f: Function, failures: Value, event: Value) -> Value:
    """Emit a quick test of an event, given the `address` of its `Failures`. If it does not hold, `check` decides."""
    span, number = View(f, _Span, failures), f.cast("ptrtoint", event, "i64")
    return f.binary("or", f.compare("slt", number, span["first"]), f.compare("sgt", number, span["last"]))
