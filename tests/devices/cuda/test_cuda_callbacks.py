"""The mailbox, below JAX, so that the mock driver can run it too."""

import gc
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from devices.cuda.programs import Sketch
from runtime.moments import at_every_moment, ctrl_c

from braze.devices.cuda.callbacks.mailbox_kernels import WINDOW_BYTES
from braze.errors import BrazeError
from braze.ir.callback import Callback
from braze.ir.types import U8, TensorType
from braze.runtime.callbacks import Host
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, WhileThunk

pytestmark = pytest.mark.gpu


class Answering(Host):
    def __init__(self, function):
        self.function, self.calls, self.failure = function, 0, None

    def call(self, index, operands, read):
        self.calls += 1
        self.read = read
        return [self.function(*operands)]

    def fail(self, error):
        self.failure = error


def callback(source, destination):
    types = ((TensorType((part.size,), U8),) for part in (source, destination))
    return LibraryThunk(Callback(0, *types, pure=True), (source,), (destination,))


class Loaded:
    """A program from one array of bytes to another, which `thunks` makes from their slices."""

    def __init__(self, rig, size, thunks):
        sketch = Sketch([size], [size])
        self.device, self.size = rig.device, size
        self.program = rig.device.load(sketch.executable(rig.target, thunks(*sketch.parameters, *sketch.results)))
        self.addresses = np.array(rig.addresses(self.program.executable), np.uint64)

    def launch(self, given, host):
        array = np.asarray(given, np.uint8)
        self.device.upload(int(self.addresses[0]), array.ctypes.data, self.size)
        self.program.launch(self.addresses.ctypes.data, host)

    def result(self):
        array = np.empty(self.size, np.uint8)
        self.device.download(array.ctypes.data, int(self.addresses[1]), self.size)
        return array


def count_down(x, y):
    return [CopyThunk(x, y), WhileThunk((), Slice(y.allocation, 0, 1), (callback(y, y),))]


def test_each_run_has_its_own_host_and_a_failure_ends_only_its_loop(rig):
    loaded = Loaded(rig, 4, count_down)
    hosts = [Answering(lambda x: x - 1), Answering(lambda x: x - 1 + 0 // (int(x[0]) - 3)), Answering(lambda x: x - 2)]
    for host in hosts:
        loaded.launch([6, 7, 8, 9], host)
    assert loaded.result().tolist() == [0, 1, 2, 3]
    assert [host.calls for host in hosts] == [6, 4, 3]
    assert [type(host.failure) for host in hosts] == [type(None), ZeroDivisionError, type(None)]


def test_a_branch_that_is_not_taken_calls_nothing(rig):
    loaded = Loaded(rig, 4, lambda x, y: [CaseThunk(x, ((CopyThunk(x, y),), (callback(x, y),)))])
    host = Answering(lambda x: x + 1)
    for index, calls in enumerate([0, 1]):
        loaded.launch([index, 0, 0, 0], host)
        assert (loaded.result().tolist(), host.calls) == ([2 * index, index, index, index], calls)


def test_large_operands_and_reads_of_device_memory(rig):
    given = np.random.default_rng(0).integers(0, 256, 2 * WINDOW_BYTES + 20, np.uint8)
    loaded = Loaded(rig, given.size, lambda x, y: [callback(x, y)])

    def add_to_itself(x):
        fetched = np.zeros_like(x)
        host.read(fetched.ctypes.data, int(loaded.addresses[0]), x.size)
        return x[::-1] + fetched

    host = Answering(add_to_itself)
    loaded.launch(given, host)
    np.testing.assert_array_equal(loaded.result(), given[::-1] + given)


def test_a_dropped_program_is_still_answered_and_then_the_thread_sleeps(rig):
    loaded, host = Loaded(rig, 4, count_down), Answering(lambda x: x - 1)
    with pytest.raises(BrazeError, match="calls Python functions"):
        loaded.launch([3] * 4, None)
    loaded.launch([3] * 4, host)
    loaded.program = None
    gc.collect()
    assert (loaded.result().tolist(), host.calls) == ([0] * 4, 3)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "braze-callbacks")
    clock, used = time.pthread_getcpuclockid(thread.ident), [-1]
    while len(used) < 50 and used.count(used[-1]) < 2:
        time.sleep(0.1)
        used.append(time.clock_gettime_ns(clock))
    assert used[-1] == used[-2]


def test_after_ctrl_c_at_any_moment_the_next_run_has_its_own_host(rig):
    loaded = Loaded(rig, 4, lambda x, y: [callback(x, y)])

    def check():
        loaded.launch([1] * 4, Answering(lambda x: x + 2))
        assert loaded.result().tolist() == [3] * 4

    check()
    at_every_moment(lambda: loaded.launch([1] * 4, Answering(lambda x: x + 1)), ctrl_c, check)


def test_a_callback_that_uses_its_device_fails_and_does_not_hang(rig):
    loaded, host = Loaded(rig, 4, lambda x, y: [callback(x, y)]), Answering(lambda x: loaded.result())
    loaded.launch([1] * 4, host)
    loaded.result()
    assert "A callback cannot use the device" in str(host.failure)


def test_under_a_watchdog_short_kernels_take_turns_to_wait_for_a_slow_callback(rig, monkeypatch):
    monkeypatch.setattr(rig.device.gpu, "target", replace(rig.target, has_watchdog=True))
    monkeypatch.setattr(rig.device.mailbox, "polls", 5)
    loaded = Loaded(rig, 4, count_down)

    def slowly(x):
        fetched = np.zeros_like(x)
        time.sleep(0.02)
        host.read(fetched.ctypes.data, int(loaded.addresses[0]), x.size)
        time.sleep(0.02)
        return x - fetched // 3

    host = Answering(slowly)
    loaded.launch([3, 6, 9, 12], host)
    assert (loaded.result().tolist(), host.calls) == ([0] * 4, 3)
