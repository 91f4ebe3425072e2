"""Transfers become copies that need not wait for the kernels beside them."""

from braze.devices.cuda.graphs.dependencies import predecessors
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.staging import staged
from braze.runtime.executable.thunks import CopyThunk, LibraryThunk, RepeatThunk, accesses
from braze.runtime.libraries.transfer import Transfer
from braze.runtime.target import H100

ROW, TRIPS = 1024, 16
NEAR, OTHER, STACK = Slice(1, 0, ROW), Slice(1, ROW, ROW), Slice(2, 0, TRIPS * ROW)
WORK = CopyThunk(NEAR, OTHER), CopyThunk(OTHER, NEAR)


def waits(*body):
    """The copies of a loop, and for each all that it comes after."""
    loop = (RepeatThunk(TRIPS, body),)
    thunks = staged(Executable("", H100, (), (), loop, (), arena_bytes=2 * ROW, host_arena_bytes=STACK.size)).thunks
    ancestors = []
    for direct in predecessors(map(accesses, thunks), {}):
        ancestors.append(set(direct).union(*(ancestors[each] for each in direct)))
    return thunks, ancestors


def test_a_load_starts_three_trips_ahead():
    backwards = Transfer(False, STACK.size - ROW, -ROW, TRIPS)
    thunks, ancestors = waits(LibraryThunk(backwards, (STACK,), (NEAR,)), *WORK)
    assert [thunk.source for thunk in thunks[::4]] == [STACK.part(ROW * row, ROW) for row in reversed(range(TRIPS))]
    assert [max(each, default=-4) // 4 for each in ancestors[::4]] == [-1, -1, *range(-1, TRIPS - 3)]


def test_a_store_holds_up_nothing_for_three_trips():
    thunks, ancestors = waits(*WORK, LibraryThunk(Transfer(True, 0, ROW, TRIPS), (NEAR,), (STACK,)))
    assert thunks[7].destination == STACK.part(ROW, ROW)
    assert next(index for index, each in enumerate(ancestors) if 3 in each) // 4 == 3
