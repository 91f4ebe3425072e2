"""The threads that others wait for. Python may run any program's finalisers on them, which must not wait in turn."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from braze.native.builder import Function, Value, constant
from braze.native.records import is_set

_libc, _KEY = ctypes.PyDLL(None), ctypes.c_uint()
_libc.pthread_key_create(ctypes.byref(_KEY), None)


def start_service(name: str, serve: Callable[[], object]) -> threading.Thread:
    """It lasts as long as the process."""

    def run() -> None:
        _libc.pthread_setspecific(_KEY, ctypes.c_void_p(1))
        serve()

    thread = threading.Thread(target=run, name=f"braze-{name}", daemon=True)
    thread.start()
    return thread


@contextmanager
def if_threads_start() -> Iterator[None]:
    """Ends the block quietly if it cannot start a thread, as when Python is exiting.

    Ctrl-C inside a lock of `threading` can become the same kind of error, and must not be lost with it.
    """
    handled = sys.exception()
    try:
        yield
    except RuntimeError as error:
        if isinstance(cause := error.__context__, KeyboardInterrupt) and cause is not handled:
            raise cause from None


def on_service_thread(f: Function) -> Value:
    return is_set(f, f.call("pthread_getspecific", "ptr", constant("i32", _KEY.value)))


def ended_by_ctrl_c() -> bool:
    """Tells an exit handler whether the user has given up on the work that is left."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
