"""Ctrl-C inside the locks of other libraries is not lost, and leaves none held."""

import gc
import shutil
import sys
import threading
import time

import llvmlite.binding as llvm
import pytest
from llvmlite.binding import ffi
from runtime.moments import at_every_moment, ctrl_c

import braze.native.jit  # noqa: F401
from braze.compiler.python_settings import tuned_for_compiling
from braze.devices.cuda.toolchain import prestarted_tools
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


def test_python_s_settings_come_back_after_ctrl_c_at_any_moment():
    def settings():
        return gc.get_threshold(), round(sys.getswitchinterval(), 5)

    def work():
        with tuned_for_compiling():
            assert settings() != before

    def check():
        assert settings() == before

    before = settings()
    at_every_moment(work, ctrl_c, check)


def test_no_tool_is_left_waiting_after_ctrl_c_at_any_moment(monkeypatch):
    started, start = [], prestarted_tools._start
    monkeypatch.setattr(prestarted_tools, "_SPARE_SECONDS", 0.05)
    monkeypatch.setattr(prestarted_tools, "_start", lambda command: started.append(made := start(command)) or made)
    at_every_moment(lambda: prestarted_tools.run_ahead([shutil.which("cat")], lambda: "x", lambda *_: True, 60), ctrl_c)
    deadline = time.monotonic() + 30
    while any(process.returncode is None for process in started):
        assert time.monotonic() < deadline
        time.sleep(0.01)
