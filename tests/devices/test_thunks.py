"""What every device does with hand-built executables."""

import numpy as np
import pytest
from devices.handmade import Draft, get, ints, put, run_kernel

from braze.errors import BrazeError
from braze.native.builder import constant
from braze.runtime.call import call
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, RepeatThunk, WhileThunk


def affine(item, f, x):
    factor, addend = (f.cast("trunc", scalar, "i32") for scalar in item.scalars)
    put(item, x, 0, f.add(f.mul(get(item, x), factor), addend))


@pytest.mark.parametrize("groups", [1, 2, 7, 5000])
def test_each_group_runs_once(device, groups):
    def body(item, f, x, y):
        put(item, y, item.group, f.add(get(item, y, item.group), get(item, x, item.group)))

    x = np.arange(1, groups + 1, dtype=np.int32)
    assert np.array_equal(run_kernel(device, body, [x], x, groups=groups), 2 * x)


def test_vectors_pass_through_scratch(device):
    width = device.target.vector_bytes
    type = f"<{width // 4} x float>"

    def body(item, f, x, y):
        offset = f.mul(item.group, width)
        item.store(item.load(type, f.offset(x, offset), width), item.scratch, 16)
        item.barrier()
        item.store(f.mul(item.load(type, item.scratch, 16), 0.5), f.offset(y, offset), width)

    x = np.arange(256, dtype=np.float32)
    assert np.array_equal(run_kernel(device, body, [x], x, groups=x.nbytes // width, scratch=width), x / 2)


ATOMICS = {
    "add": (np.add, "int64"),
    "fadd": (np.add, "float32"),
    "max": (np.maximum, "int32"),
    "min": (np.minimum, "int64"),
    "umax": (np.maximum, "uint32"),
    "umin": (np.minimum, "uint64"),
    "and": (np.bitwise_and, "int32"),
    "or": (np.bitwise_or, "int32"),
    "xor": (np.bitwise_xor, "int64"),
}


@pytest.mark.parametrize("operation", ATOMICS)
def test_atomics(device, operation):
    ufunc, dtype = ATOMICS[operation]
    x = np.random.default_rng(0).integers(-1000, 1000, (4, 5000)).astype(dtype)
    type = "float" if operation == "fadd" else f"i{8 * x.itemsize}"

    def body(item, f, x, y):
        item.atomic(operation, f.offset(y, f.binary("urem", item.group, 5000), type), get(item, x, item.group, type))

    assert np.array_equal(run_kernel(device, body, [x[1:]], x[0], groups=15000), ufunc.reduce(x, 0))


@pytest.mark.parametrize(("outer", "inner"), [(0, 3), (3, 0), (1, 1), (4, 5)])
def test_nested_repeats(device, outer, inner):
    draft = Draft(device, [ints(0)], [ints(0)])
    double, increment = (draft.launch(affine, [], draft.slices[1:], scalars=scalars) for scalars in [(2, 0), (1, 1)])
    program = draft.load(CopyThunk(*draft.slices), RepeatThunk(outer, (double, RepeatThunk(inner, (increment,)))))
    for start in (1, 2, 3):
        assert call(program, device, [ints(start)]) == [start * 2**outer + inner * (2**outer - 1)]


def test_a_while_loop_with_a_branch_counts_collatz_steps(device):
    def inspect(item, f, n, unfinished, odd):
        item.store(f.cast("zext", f.compare("ne", get(item, n), 1), "i8"), unfinished, 1)
        put(item, odd, 0, f.binary("and", get(item, n), 1))

    def halve(item, f, n):
        put(item, n, 0, f.binary("lshr", get(item, n), 1))

    draft = Draft(device, [ints(0)], [ints(0)])
    start, steps = draft.slices
    n, unfinished, odd = draft.temporary(4), draft.temporary(1), draft.temporary(4)
    branches = (draft.launch(halve, [], [n]),), (draft.launch(affine, [], [n], scalars=(3, 1)),)
    body = CaseThunk(odd, branches), draft.launch(affine, [], [steps], scalars=(1, 1))
    loop = WhileThunk((draft.launch(inspect, [n], [unfinished, odd]),), unfinished, body)
    program = draft.load(CopyThunk(start, n), CopyThunk(Slice(2, 0, 4), steps), loop, constants=bytes(4))
    assert [call(program, device, [ints(n)])[0].item() for n in (1, 6, 27, 1)] == [0, 8, 111, 0]


def test_a_case_out_of_range_takes_the_last_branch(device):
    draft = Draft(device, [ints(0)], [ints(0)])
    branches = tuple((CopyThunk(Slice(2, 256 * number, 4), draft.slices[1]),) for number in range(3))
    program = draft.load(CaseThunk(draft.slices[0], branches), constants=ints(10, 20, 30).repeat(64).tobytes())
    taken = [call(program, device, [ints(index)])[0].item() for index in (0, 1, 2, 3, -1, -(2**31))]
    assert taken == [10, 20, 30, 30, 30, 30]


@pytest.mark.parametrize("size", [0, 1, (256 << 10) + 1, 3_000_001])
def test_copies(device, size):
    x = np.random.default_rng(0).integers(0, 255, size, dtype=np.uint8)
    draft = Draft(device, [x], [x])
    assert np.array_equal(call(draft.load(CopyThunk(*draft.slices)), device, [x])[0], x)


def test_call_honours_aliases_spares_its_inputs_and_frees(device):
    x = np.arange(6, dtype=np.int32).reshape(2, 3).T
    scalar = np.array(5, np.int32)
    draft = Draft(device, [scalar, x], [x, scalar])
    thunks = draft.launch(affine, [], draft.slices[2:3], scalars=(1, 9)), CopyThunk(draft.slices[0], draft.slices[3])
    program = draft.load(*thunks, aliases=((0, 1),))
    in_use = device.pool.statistics().bytes_in_use
    updated, copied = call(program, device, [scalar, x])
    assert updated.tolist() == [[9, 3], [1, 4], [2, 5]] and x[0, 0] == 0
    assert copied.shape == () and copied == 5
    assert device.pool.statistics().bytes_in_use <= in_use


def test_call_refuses_other_types(device):
    with pytest.raises(BrazeError, match=r"takes \(int32\[1\]\), but was given \(int32\[2\]\)"):
        call(Draft(device, [ints(0)], []).load(), device, [ints(1, 2)])


def test_compare_and_swap_returns_what_was_there(device):
    def body(item, f, y):
        for index, expected in ((1, 3), (2, 5)):
            put(item, y, index, item.compare_and_swap(y, constant("i32", expected), constant("i32", 10 * index)))

    assert run_kernel(device, body, [], ints(5, 0, 0)).tolist() == [20, 5, 5]
