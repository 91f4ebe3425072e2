"""A barrier that is missing, or used wrongly, shows."""

from dataclasses import replace

import numpy as np
import pytest
from devices.barrier_kernels import Ring
from devices.handmade import Draft, get, ints, put, run_kernel

from braze.errors import DeviceError
from braze.native.builder import constant
from braze.runtime.call import call
from braze.runtime.executable.kernel import WorkDimensions

RINGS = [
    Ring("warp", 2, 96),
    Ring("warp", 2, 96, in_scratch=True),
    Ring("group", 2, 96, in_scratch=True),
    Ring("cluster", 6, 40, cluster=3),
    Ring("grid", 5, 40),
    Ring("grid", 4, 64, cluster=2),
]


def turn(sim, ring, narrowed=None, counter=0):
    arrays = [ring.start(), ints(counter)]
    draft = Draft(sim, arrays, arrays)
    thunk = draft.launch(ring.body(narrowed), [], draft.slices[2:], **ring.launch)
    return call(draft.load(thunk, aliases=((0, 0), (1, 1))), sim, arrays)[0]


@pytest.mark.parametrize("narrowed", [None, 0, 1])
@pytest.mark.parametrize("ring", RINGS, ids=str)
def test_a_narrower_barrier_will_not_do(sim, ring, narrowed):
    for seed in (None, 0, 1, 2):
        sim.set_seed(seed)
        assert np.array_equal(turn(sim, ring, narrowed), ring.expected(ring.start())) == (narrowed is None)


@pytest.mark.parametrize("unit", ["warp", "group"])
def test_one_unit_may_finish_a_loop_before_another_has_begun(sim, unit):
    def race(item, f, progress):
        number, wait = (
            (f.binary("lshr", item.item, 5), item.warp_barrier) if unit == "warp" else (item.group, item.barrier)
        )
        item.cluster_barrier()
        with f.loop(0, constant("i32", 50)) as trip:
            put(item, progress, number, trip)
            wait()
        with f.when(f.compare("slt", get(item, progress, f.binary("xor", number, 1)), 0)):
            put(item, progress, 2, number)

    shape = {"items": 64} if unit == "warp" else {"items": 64, "groups": 2, "cluster": 2}
    winners = set()
    for seed in range(12):
        sim.set_seed(seed)
        winners.add(run_kernel(sim, race, [], ints(-1, -1, -1), **shape)[2])
    assert winners >= {0, 1}


def test_each_group_of_a_wave_has_scratch_of_its_own(sim):
    def body(item, f, y):
        poison = get(item, item.scratch, 58_000)
        put(item, item.scratch, 58_000, item.group)
        item.grid_barrier(y)
        put(item, y, f.add(item.group, 1), f.mul(get(item, item.scratch, 58_000), poison))

    y = run_kernel(sim, body, [], np.zeros(133, np.int32), groups=132, scratch=227 << 10, cooperative=True)
    assert np.array_equal(y[1:], -np.arange(132))


def a_group_skips_the_grid_barrier(item, f, y):
    with f.when(f.compare("ne", item.group, 2)):
        item.grid_barrier(y)


def groups_wait_at_two_cluster_barriers(item, f, y):
    for parity in (0, 1):
        with f.when(f.compare("eq", f.binary("and", item.group, 1), parity)):
            item.cluster_barrier()


def half_a_warp_waits(item, f, y):
    with f.when(f.compare("ult", item.item, 48)):
        item.warp_barrier()


def overwrites_the_counter(item, f, y):
    item.grid_barrier(y)
    put(item, y, 0, constant("i32", 5))
    item.grid_barrier(y)


def one_group_overruns_scratch(item, f, y):
    put(item, item.scratch, f.binary("and", item.group, f.binary("lshr", item.group, 1)), item.item)


BUGS = {
    a_group_skips_the_grid_barrier: "In blocks 0-1, 3, threads 0-63 wait at grid barrier 1. In blocks 2, .* have ended",
    groups_wait_at_two_cluster_barriers: "0, 2, .* at cluster barrier 1. In blocks 1, 3, .* at cluster barrier 2",
    half_a_warp_waits: "threads 0-31, 48-63 have ended; threads 32-47 wait at warp barrier 1",
    overwrites_the_counter: "counter was not zeroed, or has been overwritten",
    one_group_overruns_scratch: "of block 3 writes 4 bytes at offset 4 of shared memory, out of bounds",
}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_named_and_leaves_the_device_usable(sim, bug):
    with pytest.raises(DeviceError, match=BUGS[bug]):
        run_kernel(sim, bug, [], ints(0), groups=4, items=64, scratch=4, cluster=2, cooperative=True)
    assert np.array_equal(turn(sim, RINGS[-1]), RINGS[-1].expected(RINGS[-1].start()))


def test_a_poisoned_counter_is_caught(sim):
    with pytest.raises(DeviceError, match="counter was not zeroed"):
        turn(sim, RINGS[-1], counter=-1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cooperative": False}, "is cooperative, but its launch is not"),
        ({"work": WorkDimensions((134, 1, 1), cluster=(2, 1, 1))}, "134 blocks, but only 132"),
        ({"work": WorkDimensions((4, 1, 1))}, "made for clusters of 2, but is given 1"),
        ({"work": WorkDimensions((3, 1, 1), cluster=(2, 1, 1))}, "has clusters of"),
        ({"work": WorkDimensions((16, 1, 1), cluster=(16, 1, 1))}, "has clusters of"),
    ],
)
def test_a_bad_launch_is_refused_at_load(sim, change, message):
    draft = Draft(sim, [], [RINGS[-1].start(), ints(0)])
    thunk = draft.launch(RINGS[-1].body(), [], draft.slices, **RINGS[-1].launch)
    with pytest.raises(DeviceError, match=message):
        draft.load(replace(thunk, spec=replace(thunk.spec, **change)))
