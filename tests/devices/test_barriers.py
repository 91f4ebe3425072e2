"""Barriers of every scope and private arrays, in every way that a kernel can be launched."""

import numpy as np
import pytest
from devices.barrier_kernels import Ring, crowded, look_up
from devices.handmade import Draft, get, ints, put, run_kernel

from braze.devices import open_device
from braze.errors import DeviceError
from braze.runtime.call import call
from braze.runtime.executable.thunks import RepeatThunk, WhileThunk

RINGS = {
    "warp": lambda cores: Ring("warp", 3, 160),
    "warp scratch": lambda cores: Ring("warp", 3, 160, in_scratch=True),
    "group": lambda cores: Ring("group", 3, 1024),
    "cluster of 1": lambda cores: Ring("cluster", 2, 100),
    "cluster of 3": lambda cores: Ring("cluster", 12, 100, cluster=3),
    "cluster of 8": lambda cores: Ring("cluster", 16, 256, cluster=8),
    "grid of 1": lambda cores: Ring("grid", 1, 33),
    "grid": lambda cores: Ring("grid", cores, 40),
    "grid of clusters": lambda cores: Ring("grid", 8, 64, cluster=2),
}


def count_down(item, f, left, unfinished):
    count = get(item, left)
    put(item, left, 0, f.sub(count, 1))
    item.store(f.cast("zext", f.compare("sgt", count, 0), "i8"), unfinished, 1)


def directly(draft, thunk):
    return thunk, 1


def in_a_graph(draft, thunk):
    return RepeatThunk(3, (thunk,)), 3


def in_a_while_body(draft, thunk):
    unfinished = draft.temporary(1)
    return WhileThunk((draft.launch(count_down, [], [draft.slices[-1], unfinished]),), unfinished, (thunk,)), 3


def check(device, ring, launched, runs):
    """The counter is zeroed once for each run, and so must last from one launch to the next."""
    arrays = [ring.start(), ints(0), ints(3)]
    draft = Draft(device, arrays, arrays)
    thunk, launches = launched(draft, draft.launch(ring.body(), [], draft.slices[3:5], **ring.launch))
    program = draft.load(thunk, aliases=((0, 0), (1, 1), (2, 2)))
    expected = ring.start()
    for _ in range(launches):
        expected = ring.expected(expected)
    held = []
    for _ in range(runs):
        np.testing.assert_array_equal(call(program, device, arrays)[0], expected)
        held.append(device.pool.allocate(arrays[0].nbytes))  # the next run has other addresses


@pytest.mark.parametrize("launched", [directly, in_a_graph, in_a_while_body])
@pytest.mark.parametrize("name", RINGS)
def test_words_go_round_a_ring(gpu, name, launched):
    ring = RINGS[name](gpu.target.cores)
    if ring.cluster > 1 and gpu.target.capability < 90:
        pytest.skip("needs clusters")
    check(gpu, ring, launched, runs=2)


@pytest.mark.gpu
def test_a_full_grid_passes_thousands_of_barriers():
    device = open_device("cuda")
    check(device, Ring("grid", device.target.cores, 1024, trips=1000), directly, runs=1)


def test_a_grid_that_cannot_be_resident_is_refused(gpu):
    ring = Ring("grid", 2 * gpu.target.cores + 1, 1024)
    with pytest.raises(DeviceError, match="at once"):
        check(gpu, ring, directly, runs=1)


def test_the_largest_group_runs_with_all_its_scratch_and_more_values_than_registers(gpu):
    values, items = 150, 1024
    x = np.random.default_rng(0).uniform(1, 2, (values, items)).astype(np.float32)
    scratch = gpu.target.max_scratch_bytes
    found = run_kernel(gpu, crowded(gpu.target, values, items), [], x, items=items, scratch=scratch)
    for _ in range(3):
        x[0] = np.cbrt(x[-1, ::-1])
        x = x + np.roll(x, 1, 0)
    np.testing.assert_allclose(found, x, rtol=1e-6)


def test_a_private_array_takes_dynamic_indices(gpu):
    indices = np.random.default_rng(0).integers(0, 1000, 1024, dtype=np.int32)
    np.testing.assert_array_equal(run_kernel(gpu, look_up, [], indices, items=1024), indices * np.arange(1024))
