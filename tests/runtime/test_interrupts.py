"""Ctrl-C inside the locks of other libraries is not lost, and leaves none held."""

import sys
import threading

import llvmlite.binding as llvm
import pytest
from llvmlite.binding import ffi

import braze.native.jit  # noqa: F401
from braze.runtime.process.service_threads import if_threads_start


def test_a_thread_that_cannot_start_ends_the_block():
    done = []
    with if_threads_start():
        threading.current_thread().start()
        done.append(True)
    assert not done


def test_ctrl_c_that_breaks_a_lock_is_raised():
    with pytest.raises(KeyboardInterrupt), if_threads_start(), (lock := threading.Lock()):
        lock.release()
        raise KeyboardInterrupt


def test_an_earlier_ctrl_c_is_not_raised_again():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        test_a_thread_that_cannot_start_ends_the_block()


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_llvm_is_free_after_ctrl_c_at_its_lock(method):
    def interrupt(frame, event, _):
        if frame.f_code.co_name == method and event == ("c_return" if method == "__enter__" else "call"):
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        llvm.get_process_triple()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    assert not ffi.lib._lock._lock._is_owned()
