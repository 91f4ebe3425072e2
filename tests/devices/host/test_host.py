import os
from dataclasses import replace

import numpy as np
import pytest
from devices.handmade import Draft, get, ints, put, run_kernel

from braze.devices import open_device
from braze.devices.host import device as host_device
from braze.devices.host.target import host_target, usable_cores
from braze.errors import DeviceError
from braze.native.builder import constant
from braze.runtime.call import call
from braze.runtime.executable.thunks import RepeatThunk


@pytest.fixture(scope="module")
def crowded():
    """Six threads, however many cores there are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_device, "host_target", lambda: replace(host_target(), cores=6))
        return host_device.HostDevice()


def test_every_thread_takes_part_even_after_sleeping(crowded):
    def meet(item, f, arrived, threads):
        item.atomic("add", arrived, constant("i32", 1))
        patience, zero = f.variable(constant("i32", 20_000)), constant("i32", 0)

        def waits():
            missing = f.compare("slt", item.compare_and_swap(arrived, zero, zero), 6)
            return f.binary("and", missing, f.compare("sgt", patience.get(), 0))

        with f.while_(waits):
            f.call("usleep", "i32", constant("i32", 1000))
            patience.set(f.sub(patience.get(), 1))
        put(item, threads, item.group, f.call("pthread_self", "i64"))

    draft = Draft(crowded, [ints(0)], [ints(0), np.zeros(6, np.uint64)])
    program = draft.load(draft.launch(meet, [], draft.slices[1:], groups=6), aliases=((0, 0),))
    for _ in range(3):
        assert len(set(call(program, crowded, [ints(0)])[1])) == 6


def test_each_launch_sees_all_of_the_last(crowded):
    def rotate(size):
        def body(item, f, x, y):
            put(item, y, f.binary("urem", f.add(item.group, 1), size), f.add(get(item, x, item.group), 1))

        return body

    def idle(item, f):
        pass

    x = np.arange(100, dtype=np.int32)
    draft = Draft(crowded, [x], [x])
    pair = draft.slices[1], draft.temporary(x.nbytes)
    there, back = (draft.launch(rotate(100), [a], [b], groups=100) for a, b in (pair, pair[::-1]))
    program = draft.load(RepeatThunk(5001, (there, draft.launch(idle, [], [], groups=3), back)), aliases=((0, 0),))
    assert np.array_equal(call(program, crowded, [x])[0], np.roll(x, 2) + 10_002)


def test_kernels_call_libm_and_the_compilers_helpers():
    def body(item, f, x, y):
        value = f.call("erf", "double", get(item, x, item.group, "double"))
        item.store(f.cast("fptrunc", value, "half"), f.offset(y, item.group, "half"), 2)

    y = run_kernel(open_device("host"), body, [np.array([0, 0.5, -9])], np.zeros(3, np.float16), groups=3)
    assert y.tolist() == [0, np.float16(0.5204998778), -1]


def test_a_call_to_a_missing_function_is_an_error():
    with pytest.raises(DeviceError, match="calls no_such_function"):
        run_kernel(open_device("host"), lambda item, f, y: f.call("no_such_function", "void"), [], ints(0))


def test_an_executable_for_another_processor_is_refused():
    host = open_device("host")
    executable = Draft(host, [], []).load().executable
    with pytest.raises(DeviceError, match="compiled for host z80"):
        host.load(replace(executable, target=replace(host.target, architecture="z80")))


@pytest.mark.parametrize(("limit", "cores"), [("max 100000", 8), ("250000 100000", 3), ("2000000 100000", 8)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, limit, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu.max").write_text(limit)
    assert usable_cores(tmp_path / "cpu.max") == cores
