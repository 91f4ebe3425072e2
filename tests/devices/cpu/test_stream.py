"""Order, asynchrony and failure. Events, never clocks, decide what has happened."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from devices import handmade
from devices.handmade import Draft, get, ints, put

from braze.devices import open_device
from braze.devices.cpu import memory
from braze.devices.cpu import program as programs
from braze.devices.cpu.device import MAX_STAGED_BYTES
from braze.devices.cpu.steps import PythonStep
from braze.errors import DeviceError, OutOfMemoryError
from braze.runtime.call import call
from braze.runtime.executable.thunks import CopyThunk, LibraryThunk, RepeatThunk


@dataclass(frozen=True)
class Callback:
    function: object


@pytest.fixture
def host(monkeypatch):
    device = open_device("host")
    monkeypatch.setitem(device.libraries, Callback, lambda call, thunk: [PythonStep(call.function, thunk.results)])
    return device


def launch(program, *addresses):
    words = np.array(addresses, np.uint64)
    program.launch(words.ctypes.data)
    words[:] = 0


def callback(device, function):
    return Draft(device, [], []).load(LibraryThunk(Callback(function), (), ()))


@contextmanager
def held_up(device):
    release = threading.Event()
    launch(callback(device, lambda: release.wait(60)))
    try:
        yield release
    finally:
        release.set()


def increment(item, f, x):
    put(item, x, 0, f.add(get(item, x), 1))


def test_work_waits_its_turn_and_an_upload_takes_its_source_at_once(host):
    draft = Draft(host, [], [ints(0)])
    program = draft.load(draft.launch(increment, [], draft.slices))
    leases = host.pool.allocate(4), host.pool.allocate(4)
    first, second = (lease.address for lease in leases)
    source, seen = ints(10), ints(0)
    with held_up(host):
        host.upload(first, source.ctypes.data, 4)
        source[0] = 99
        launch(program, first)
        host.copy(second, first, 4)
        launch(program, second)
        fence = host.fence()
        assert not fence.reached()
    host.download(seen.ctypes.data, second, 4)
    assert fence.reached() and seen == 12


def test_a_large_upload_follows_earlier_work(host):
    data = np.ones(MAX_STAGED_BYTES + 1, np.uint8)
    lease = host.pool.allocate(data.size)
    address, seen = lease.address, np.zeros_like(data)
    with held_up(host) as release:
        launch(callback(host, lambda: ctypes.memset(address, 7, data.size)))
        threading.Timer(0.02, release.set).start()
        host.upload(address, data.ctypes.data, data.size)
    host.download(seen.ctypes.data, address, data.size)
    assert np.array_equal(seen, data)


def test_memory_and_code_outlive_the_work_that_uses_them(host, monkeypatch):
    host.pool.trim()
    blocks = []

    class Watched(memory.Block):
        def __init__(self, size):
            super().__init__(size)
            blocks.append(weakref.ref(self))

    monkeypatch.setattr(memory, "Block", Watched)
    draft = Draft(host, [], [])
    program = draft.load(draft.launch(increment, [], [draft.temporary(1 << 20)]))
    with held_up(host):
        launch(program)
        references = [*blocks, weakref.ref(program)]
        del program
        host.pool.trim()
        gc.collect()
        assert len(references) == 2 and all(reference() for reference in references)
    call(callback(host, lambda: None), host, [])
    assert not any(reference() for reference in references)


def test_an_impossible_allocation_is_an_error(host):
    for size in (2**60, 2**63 - 2**58):
        with pytest.raises(OutOfMemoryError):
            host.pool.allocate(size)


def test_python_steps_alternate_with_kernels_in_a_loop(host):
    def double(address):
        ctypes.c_int32.from_address(address).value *= 2

    draft = Draft(host, [ints(0)], [ints(0)])
    result = tuple(draft.slices[1:])
    loop = RepeatThunk(4, (draft.launch(increment, [], result), LibraryThunk(Callback(double), (), result)))
    program = draft.load(CopyThunk(*draft.slices), loop)
    assert [call(program, host, [ints(n)])[0].item() for n in (0, 1, 2)] == [30, 46, 62]


def test_a_failure_reaches_the_fences_behind_it_and_no_others(host):
    with held_up(host):
        before = host.fence()
        launch(callback(host, lambda: {}["missing"]))
        behind = host.fence()
        launch(callback(host, lambda: None))
        further_behind = host.fence()
    before.wait()
    for fence in (further_behind, behind, behind):
        with pytest.raises(DeviceError, match="KeyError: 'missing'") as caught:
            fence.wait()
        assert isinstance(caught.value.__cause__, KeyError)
    host.fence().wait()


def test_a_failure_reaches_its_own_thread_though_another_waited_first(host):
    with held_up(host):
        launch(callback(host, lambda: 1 / 0))
    with ThreadPoolExecutor(1) as other:
        assert isinstance(other.submit(lambda: host.fence().wait()).exception(), DeviceError)
    with pytest.raises(DeviceError, match="ZeroDivisionError"):
        host.fence().wait()
    host.fence().wait()


def test_a_download_reports_an_earlier_failure(host):
    source, seen = ints(1), ints(0)
    launch(callback(host, lambda: 1 / 0))
    with pytest.raises(DeviceError, match="ZeroDivisionError"):
        host.download(seen.ctypes.data, source.ctypes.data, 4)
    assert seen == 0


def test_a_callback_that_waits_for_its_own_device_fails_and_does_not_hang(host):
    with pytest.raises(DeviceError, match="cannot wait"):
        call(callback(host, lambda: host.fence().wait()), host, [])


def test_a_descriptor_with_no_library_is_refused():
    with pytest.raises(DeviceError, match="no library for Callback"):
        callback(open_device("sim"), print)


@pytest.mark.parametrize(("short", "budget", "inline"), [(2**60, 2**60, True), (2**60, 0, False), (0, 2**60, False)])
def test_a_short_program_runs_inline_until_its_budget_is_spent(host, monkeypatch, short, budget, inline):
    def note_thread(item, f, count, thread):
        increment(item, f, count)
        put(item, thread, 0, f.call("pthread_self", "i64"))

    monkeypatch.setattr(programs, "SHORT_NANOSECONDS", short)
    monkeypatch.setattr(programs, "INLINE_BUDGET_NANOSECONDS", budget)
    draft = Draft(host, [ints(0)], [ints(0), np.zeros(1, np.uint64)])
    program = draft.load(RepeatThunk(100, (draft.launch(note_thread, [], draft.slices[1:]),)), aliases=((0, 0),))
    runs = [call(program, host, [ints(0)]) for _ in range(2)]
    assert [(count, thread == threading.get_ident()) for count, thread in runs] == [(100, False), (100, inline)]


def test_threads_share_a_device_and_a_program(device):
    draft = Draft(device, [ints(0)], [ints(0)])
    temporary = draft.temporary(4)
    loop = RepeatThunk(50, (draft.launch(increment, [], [temporary]),))
    program = draft.load(CopyThunk(draft.slices[0], temporary), loop, CopyThunk(temporary, draft.slices[1]))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: call(program, device, [ints(n)])[0].item(), range(400)))
    assert results == list(range(50, 450))


SCRIPT = """
import os, signal, threading, time
from devices.handmade import *
from braze.devices import open_device
from braze.devices.cpu.steps import PythonStep
from braze.errors import DeviceError
from braze.runtime.executable.thunks import LibraryThunk, RepeatThunk
device = open_device("host")
device.libraries[str] = lambda text, _: [PythonStep(lambda: (time.sleep(0.1), print(text, flush=True)))]
draft = Draft(device, [], [])
kernel = draft.launch(lambda item, f, x: item.atomic("add", x, item.group), [], [draft.temporary(4)], groups=8)
"""
ENDINGS = {
    "pending work is finished": ("draft.load(kernel, LibraryThunk('done', (), ())).launch(0)", "done"),
    "an interrupted loop is cancelled": (
        """
draft.load(RepeatThunk(2**62, (kernel,))).launch(0)
try:
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    device.download(0, 0, 4)
except KeyboardInterrupt:
    print("interrupted")
""",
        "interrupted",
    ),
    "a forked child gets an error": (
        """
program = draft.load(kernel)
if os.fork():
    os.wait()
else:
    try:
        program.launch(0)
    except DeviceError as error:
        print(error)
""",
        "was forked",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_exits_cleanly(ending):
    code, expected = ENDINGS[ending]
    environment = {**os.environ, "PYTHONPATH": str(Path(handmade.__file__).parents[1])}
    restore_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a job may ignore it
    command = [sys.executable, "-Wignore", "-c", restore_ctrl_c + SCRIPT + code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert expected in done.stdout
