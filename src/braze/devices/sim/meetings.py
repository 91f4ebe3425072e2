"""The native code of barriers and shuffles.

Released threads go on top of the ready ones: block by block, in a block warp by warp, and at each level in a
random order. So one warp or block runs as far ahead as it may, which is what shows a missing barrier.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from braze.devices.sim import abi
from braze.devices.sim.abi import Wait
from braze.devices.sim.routines import abandon, define, random_below, record_at, slot_of, suspend, thread_at
from braze.devices.sim.state import MAX_WAVE_BLOCKS, Fault, Meeting
from braze.native.builder import Module, Value, constant
from braze.native.records import View, is_clear, is_set
from braze.runtime.target import WARP


def define_meetings(module: Module) -> None:
    for each in (_define_release_warp, _define_release_blocks, _define_meet, _define_shuffle, _define_count):
        each(module)


@contextmanager
def _in_any_order(state: View, count: Value, most: int) -> Iterator[Value]:
    """Loop over the numbers below `count`. Without a seed they descend, so that the lowest ends on top."""
    f = state.function
    order = f.stack(f"[{most} x i64]")
    with f.loop(0, count) as index:  # Fisher and Yates's shuffle, inside out
        place = f.select(is_set(f, state["shuffled"]), random_below(state, f.add(index, 1)), index)
        f.store_word(order, index, f.load_word(order, place))
        f.store_word(order, place, f.sub(count, f.add(index, 1)))
    with f.loop(0, count) as index:
        yield f.load_word(order, index)


def _define_release_warp(module: Module) -> None:
    """`release_warp(state, first, count)` puts those threads on top of the ready ones."""
    f, state = define(module, "release_warp", "void", "i64", "i64")
    _, first, count = f.parameters
    with _in_any_order(state, count, WARP) as lane:
        number = f.add(first, lane)
        f.store_word(state["ready"], f.sub(state.increase("ready_count", 1), 1), number)
        thread_at(state, number)["site"] = 0


def _define_release_blocks(module: Module) -> None:
    """`release_blocks(state, first, count)` does so for the blocks in those slots."""
    f, state = define(module, "release_blocks", "void", "i64", "i64")
    _, first, count = f.parameters
    threads, bits = state["thread_count"], state["thread_bits"]
    warps = f.binary("udiv", f.add(threads, WARP - 1), WARP)
    with _in_any_order(state, count, MAX_WAVE_BLOCKS) as block, _in_any_order(state, warps, WARP) as warp:
        start = f.mul(warp, WARP)
        number = f.add(f.binary("shl", f.add(first, block), bits), start)
        lanes = f.intrinsic("smin", f.sub(threads, start), constant("i64", WARP))
        f.call("release_warp", "void", state.address, number, lanes)
    # Interruptions that mix warps also keep any of them from getting far ahead, so half the time they do not.
    state["mixed_span"] = f.select(is_set(f, random_below(state, 2)), f.binary("shl", count, bits), WARP)


def _all_arrived(state: View, first: Value, site: Value, count: Value | int) -> Value:
    """Count the current thread among those from `first` on. Divergence is not counted, and so ends as a deadlock."""
    f = state.function
    index = f.add(f.mul(f.binary("udiv", first, WARP), len(Wait)), f.binary("urem", site, len(Wait)))
    meeting = record_at(f, Meeting, state["meetings"], index)
    meeting["site"] = expected = f.select(is_clear(f, meeting["arrived"]), site, meeting["site"])
    arrived = f.add(meeting["arrived"], f.cast("zext", f.compare("eq", expected, site), "i64"))
    complete = f.compare("eq", arrived, count)
    meeting["arrived"] = f.select(complete, 0, arrived)
    return complete


def _define_meet(module: Module) -> None:
    f, state = define(module, abi.MEET, "void", "i64")
    site, number = f.parameters[1], state["current"]
    thread_at(state, number)["site"] = site
    wait = f.binary("urem", site, len(Wait))
    with f.when(f.compare("ult", wait, Wait.BARRIER)):
        first = f.binary("and", number, -WARP)
        with f.when(_all_arrived(state, first, site, WARP)):
            f.call("release_warp", "void", state.address, first, constant("i64", WARP))
    with f.when(f.compare("uge", wait, Wait.BARRIER)):
        blocks, slot = f.variable(constant("i64", 1)), f.variable(slot_of(state, number))
        for wider, field in ((Wait.CLUSTER_BARRIER, "cluster_blocks"), (Wait.GRID_BARRIER, "wave_blocks")):
            with f.when(f.compare("eq", wait, wider)):
                blocks.set(state[field])
                slot.set(f.sub(slot.get(), f.binary("urem", slot.get(), blocks.get())))
        first = f.binary("shl", slot.get(), state["thread_bits"])
        with f.when(_all_arrived(state, first, site, f.mul(blocks.get(), state["thread_count"]))):
            f.call("release_blocks", "void", state.address, slot.get(), blocks.get())
    suspend(state)


def _define_shuffle(module: Module) -> None:
    f, state = define(module, abi.SHUFFLE, "i32", "i64", "i32", "i64")
    _, site, word, mask = f.parameters
    number = state["current"]
    thread, partner = thread_at(state, number), thread_at(state, f.binary("xor", number, mask))
    # A thread may offer its next word before its partner has taken this one, but it can get no further ahead.
    parity = f.binary("and", thread.increase("shuffles", 1), 1)
    f.store_word(thread.field_address("offered_even"), parity, word)
    f.call(abi.MEET, "void", state.address, site)
    f.ret(f.load_word(partner.field_address("offered_even"), parity, "i32"))


def _define_count(module: Module) -> None:
    """On a GPU each grid barrier flips its counter's top bit, and hangs or lets blocks through if others are set."""
    f, state = define(module, abi.COUNT, "void", "ptr")
    counter = f.parameters[1]
    value = f.load("i32", counter)
    with f.when(is_set(f, f.binary("shl", value, 1))):
        abandon(state, Fault.COUNTER)
    with f.when(is_clear(f, state["current"])):
        f.store(f.binary("xor", value, -(2**31)), counter)
