"""Correct kernels give the right answer in every order, and planted bugs show."""

from dataclasses import replace

import numpy as np
import pytest
from devices.handmade import Draft, get, ints, put, run_kernel

from braze.errors import DeviceError, InvalidProgramError, UnsupportedError
from braze.native.builder import constant
from braze.runtime.call import call
from braze.runtime.executable.kernel import Slice, WorkDimensions
from braze.runtime.executable.thunks import CopyThunk, RepeatThunk

X = np.arange(64, dtype=np.int32)


def block_sum(synchronise):
    def body(item, f, x, y):
        total = get(item, x, f.add(f.mul(item.group, 1024), item.item))
        for mask in (16, 8, 4, 2, 1):
            total = f.add(total, item.shuffle_xor(total, mask))
        with f.when(f.compare("eq", f.binary("and", item.item, 31), 0)):
            put(item, item.scratch, f.binary("lshr", item.item, 5), total)
        if synchronise:
            item.barrier()
        with f.when(f.compare("eq", item.item, 0)):
            sum = f.variable(constant("i32", 0))
            with f.loop(0, constant("i32", 32)) as warp:
                sum.set(f.add(sum.get(), get(item, item.scratch, warp)))
            put(item, y, item.group, sum.get())

    return body


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("synchronise", [True, False])
def test_a_block_sum_is_right_only_with_its_barrier(sim, seed, synchronise):
    x = np.random.default_rng(0).integers(0, 1000, (5, 1024), dtype=np.int32)
    sim.set_seed(seed)
    y = run_kernel(sim, block_sum(synchronise), [x], np.zeros(5, np.int32), groups=5, items=1024, scratch=128)
    assert np.array_equal(y, x.sum(1)) == synchronise


@pytest.mark.parametrize("second_barrier", [True, False])
def test_scratch_reused_in_a_loop_needs_a_barrier_after_the_read(sim, second_barrier):
    def rotate(item, f, x, y):
        value = f.variable(get(item, x, item.item))
        with f.loop(0, constant("i32", 5)):
            put(item, item.scratch, item.item, value.get())
            item.barrier()
            value.set(get(item, item.scratch, f.binary("urem", f.add(item.item, 1), 50)))
            if second_barrier:
                item.barrier()
        put(item, y, item.item, value.get())

    y = run_kernel(sim, rotate, [X[:50]], X[:50], items=50, scratch=200)
    assert np.array_equal(y, np.roll(X[:50], -5)) == second_barrier


def test_one_warp_may_shuffle_alone_and_vectors_survive_a_switch(sim):
    def body(item, f, x, y):
        offset = f.mul(item.item, 16)
        values = f.mul(item.load("<4 x float>", f.offset(x, offset), 16), 3.0)
        with f.when(f.compare("uge", item.item, 32)):
            item.shuffle_xor(item.item, 1)
        item.barrier()
        item.store(f.intrinsic("sin", values), f.offset(y, offset), 16)

    x = np.linspace(0, 1, 256, dtype=np.float32)
    np.testing.assert_allclose(run_kernel(sim, body, [x], x, items=64), np.sin(3 * x), rtol=1e-6)


def arrival_order(sim, seed, groups, items):
    def body(item, f, y):
        ticket = f.variable(constant("i32", -1))
        with f.while_(lambda: f.compare("slt", ticket.get(), 0)):
            seen = get(item, y)
            with f.when(f.compare("eq", item.compare_and_swap(y, seen, f.add(seen, 1)), seen)):
                ticket.set(seen)
        put(item, y, f.add(ticket.get(), 1), f.add(f.mul(item.group, items), item.item))

    sim.set_seed(seed)
    return run_kernel(sim, body, [], np.zeros(groups * items + 1, np.int32), groups=groups, items=items)[1:].tolist()


@pytest.mark.parametrize(("groups", "items"), [(37, 1), (64, 1), (1, 100), (6, 33)])
def test_the_seed_chooses_the_order(sim, groups, items):
    plain, first, again, second = (arrival_order(sim, seed, groups, items) for seed in (None, 1, 1, 2))
    assert plain == sorted(first) == sorted(second) == list(range(groups * items))
    assert plain != first == again != second


def test_an_update_that_is_not_atomic_is_lost(sim):
    def body(item, f, y):
        put(item, y, 0, f.add(get(item, y), 1))

    assert run_kernel(sim, body, [], ints(0), items=256) < 256


def test_results_arena_scratch_and_private_arrays_start_poisoned(sim):
    def leak(item, f, temporary, from_arena, from_scratch, from_stack):
        array = f.stack("[4 x i32]")
        put(item, from_stack, item.group, get(item, array))
        put(item, from_arena, item.group, get(item, temporary, item.group))
        put(item, from_scratch, item.group, get(item, item.scratch))
        for memory, index in ((temporary, item.group), (item.scratch, 0), (array, 0)):
            put(item, memory, index, constant("i32", 7))

    draft = Draft(sim, [], [ints(0, 0, 0)] * 4)
    program = draft.load(draft.launch(leak, [], [draft.temporary(12), *draft.slices[:3]], groups=3, scratch=4))
    for _ in range(2):
        assert np.array_equal(call(program, sim, []), np.full((4, 3), -1))


def reads_past_the_end(item, f, x, y):
    get(item, x, f.add(item.item, 1))


def reads_before_the_start(item, f, x, y):
    get(item, x, f.sub(item.item, 1))


def writes_half_a_vector_outside(item, f, x, y):
    item.store(constant("<4 x i32>", 0), f.offset(y, 248), 8)


def goes_around_the_work_item(item, f, x, y):
    f.load("i32", f.offset(x, 2**40))


def reads_wildly(item, f, x, y):
    f.load("i32", f.offset(x, -(2**62)))


def overruns_scratch(item, f, x, y):
    item.barrier()
    put(item, item.scratch, item.item, item.item)


def claims_too_much_alignment(item, f, x, y):
    item.load("<4 x i32>", f.offset(x, 8), 16)


def writes_an_input(item, f, x, y):
    put(item, x, 3, item.item)


def adds_outside(item, f, x, y):
    item.atomic("add", f.offset(y, 256), item.item)


def swaps_unaligned(item, f, x, y):
    item.compare_and_swap(f.offset(y, 2), item.item, item.item)


def overruns_a_private_array(item, f, x, y):
    put(item, f.stack("[63 x i32]"), item.item, item.item)


def reads_before_a_private_array(item, f, x, y):
    f.load("i32", f.offset(f.offset(f.stack("[4 x i32]"), 4), -2, "i32"))


def misaligns_a_private_vector(item, f, x, y):
    f.load("<4 x i32>", f.offset(f.stack("[8 x i32]"), 4))


def divides_by_zero(item, f, x, y):
    put(item, y, item.item, f.binary("udiv", 7, get(item, x, item.item)))


def overflows_a_division(item, f, x, y):
    divisors = f.pack([constant("i32", 1), f.binary("xor", f.mul(item.item, 2), -1)])
    item.store(f.binary("srem", -(2**31), divisors), y, 8)


def skips_a_barrier(item, f, x, y):
    with f.when(f.compare("ult", item.item, 40)):
        item.barrier()


def waits_at_two_barriers(item, f, x, y):
    for predicate in ("ult", "uge"):
        with f.when(f.compare(predicate, item.item, 32)):
            item.barrier()


def shuffles_in_half_a_warp(item, f, x, y):
    with f.when(f.compare("ult", item.item, 16)):
        item.shuffle_xor(item.item, 1)
    item.barrier()


BUGS = {
    reads_past_the_end: "thread 63 of block 0 reads 4 bytes at offset 256 of buffer 0, out of bounds of its 256 bytes",
    reads_before_the_start: "thread 0 of block 0 reads 4 bytes at offset -4 of buffer 0, out of bounds",
    writes_half_a_vector_outside: "writes 16 bytes at offset 248 of buffer 1, out of bounds",
    goes_around_the_work_item: f"at offset {2**40} of buffer 0, out of bounds",
    reads_wildly: "far from any buffer",
    overruns_scratch: "thread 63 of block 0 writes 4 bytes at offset 252 of shared memory, out of bounds",
    claims_too_much_alignment: "offset 8 of buffer 0, which is not aligned to the 16 bytes",
    writes_an_input: "writes 4 bytes at offset 12 of buffer 0, which is invariant",
    adds_outside: "writes 4 bytes at offset 256 of buffer 1, out of bounds",
    swaps_unaligned: "not aligned to the 4 bytes",
    overruns_a_private_array: "thread 63 .* at offset 252 of a private array, out of bounds of its 252 bytes",
    reads_before_a_private_array: "at offset -4 of a private array, out of bounds",
    misaligns_a_private_vector: "at offset 4 of a private array, which is not aligned to the 16 bytes",
    divides_by_zero: "thread 0 of block 0 divides by zero",
    overflows_a_division: "thread 0 of block 0 .* overflows a division",
    skips_a_barrier: "deadlocks: threads 0-39 wait at barrier 1; threads 40-63 have ended",
    waits_at_two_barriers: "threads 0-31 wait at barrier 1; threads 32-63 wait at barrier 2",
    shuffles_in_half_a_warp: "threads 0-15 wait at shuffle 1; threads 16-63 wait at barrier 1",
}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.__name__)
def test_a_planted_bug_is_named_and_leaves_the_device_usable(sim, bug):
    with pytest.raises(DeviceError, match=f"kernel {bug.__name__}_0, .*{BUGS[bug]}"):
        run_kernel(sim, bug, [X], X, items=64, scratch=252)
    ones = np.ones(1024, np.int32)
    assert run_kernel(sim, block_sum(True), [ones], ints(0), items=1024, scratch=128) == 1024


def test_a_shuffle_needs_a_whole_warp(sim):
    with pytest.raises(DeviceError, match="threads 32-39 wait at shuffle 1; the last warp has fewer than 32"):
        run_kernel(sim, lambda item, f, y: item.shuffle_xor(item.item, 1), [], X, items=40)


def test_an_overrun_into_a_neighbouring_argument_is_caught(sim):
    draft = Draft(sim, [], [])
    thunk = draft.launch(reads_past_the_end, [draft.temporary(256)], [draft.temporary(256)], items=64)
    with pytest.raises(DeviceError, match="out of bounds"):
        call(draft.load(RepeatThunk(10**12, (thunk,))), sim, [])


@pytest.mark.parametrize(("reads", "invariant"), [(1, frozenset()), (0, frozenset({0}))])
def test_the_prototype_and_the_launch_must_both_allow_a_write(sim, reads, invariant):
    draft = Draft(sim, [], [X, X])
    thunk = draft.launch(writes_an_input, draft.slices[:reads], draft.slices[reads:])
    with pytest.raises(DeviceError, match="invariant"):
        call(draft.load(replace(thunk, spec=replace(thunk.spec, invariant=invariant))), sim, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"work": WorkDimensions((1, 1, 1), (1025, 1, 1))}, "1025 items"),
        ({"work": WorkDimensions((2**31, 1, 1))}, "groups, but the limit"),
        ({"scratch_bytes": 228 << 10}, "bytes of scratch"),
        ({"buffers": (Slice(0, 16, 16), Slice(1, 0, 256))}, "buffer 0 at offset 16, which is not aligned"),
        ({"buffers": (Slice(1, 0, 16), Slice(1, 0, 256))}, "writes buffer 1, which overlaps buffer 0"),
        ({"buffers": (Slice(1, 0, 256), Slice(0, 0, 256))}, "writes parameter 0, which is not donated"),
        ({"buffers": (Slice(0, 0, 256), Slice(2, 0, 4))}, "writes the constants"),
        ({"buffers": (Slice(0, 0, 260), Slice(1, 0, 256))}, "does not lie within its allocation"),
        ({"scalars": (1,)}, "takes 2 arguments, but is given 3"),
    ],
)
def test_a_bad_launch_is_refused_at_load(sim, change, message):
    draft = Draft(sim, [X], [X])
    thunk = draft.launch(lambda item, f, x, y: None, draft.slices[:1], draft.slices[1:])
    with pytest.raises(InvalidProgramError if "scalars" in change else DeviceError, match=message):
        draft.load(RepeatThunk(2, (replace(thunk, spec=replace(thunk.spec, **change)),)), constants=bytes(4))


@pytest.mark.parametrize(("destination", "message"), [(Slice(0, 8, 16), "overlaps"), (Slice(0, 16, 8), "writes 8")])
def test_a_bad_copy_is_refused_at_load(sim, destination, message):
    with pytest.raises(DeviceError, match=message):
        Draft(sim, [], [X]).load(CopyThunk(Slice(0, 0, 16), destination))


def test_items_have_as_much_local_memory_as_on_a_gpu(sim):
    def with_array(words):
        def body(item, f, y):
            array = f.stack(f"[{words} x i32]")
            with f.loop(0, constant("i32", words)) as index:
                put(item, array, index, f.add(index, item.item))
            item.barrier()
            put(item, y, item.item, get(item, array, get(item, y, item.item)))

        return body

    assert run_kernel(sim, with_array(130_000), [], ints(129_999, 0, 5), items=3).tolist() == [129_999, 1, 7]
    with pytest.raises(UnsupportedError, match="bytes each"):
        run_kernel(sim, with_array(140_000), [], ints(0))
