"""The native code that runs a launch: one wave at a time, and in it one thread at a time.

A wave is the blocks that may wait for each other: one block, a cluster, or a cooperative grid. A thread runs
until it ends, has to wait, or is interrupted just before a write. Only then does the next need a stack of its
own, so a kernel that never waits runs much as a plain loop.
"""

import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from braze.devices.cpu.interpreter import define_entry
from braze.devices.sim import abi
from braze.devices.sim.fibers import CONVENTIONS, Convention, define_switch, new_fiber
from braze.devices.sim.guards import define_guards
from braze.devices.sim.mbarriers import define_mbarriers
from braze.devices.sim.meetings import define_meetings
from braze.devices.sim.products import define_warp_products
from braze.devices.sim.routines import define, random_below, record_at, slot_of, thread_at
from braze.devices.sim.state import LAUNCH_SHAPE, Fault, Launch, Region, State
from braze.devices.sim.warpgroup_products import define_warpgroup_products
from braze.errors import DeviceError
from braze.native.builder import Module, Value, constant
from braze.native.jit import Library, jit
from braze.native.once import once
from braze.native.records import View, is_clear, is_set

_PREFETCH_TURNS, _PREFETCH_BYTES = 4, 384


@once
def scheduler() -> Library:
    """Holds `abi.SERVICES`, and the entries `launch`, `fill(address, size, byte)` and `reseed(state)`."""
    if platform.machine() not in CONVENTIONS:
        raise DeviceError(f"The sim device needs {' or '.join(CONVENTIONS)}, not {platform.machine()}")
    module, convention = Module(), CONVENTIONS[platform.machine()]
    define_switch(module, convention)
    _define_run_next(module, convention)
    services = define_meetings, define_warp_products, define_mbarriers, define_warpgroup_products, define_guards
    for each in (_define_fiber, *services, _define_launch, _define_fill, _define_reseed):
        each(module)
    return jit(module)


def _define_run_next(module: Module, convention: Convention) -> None:
    """`run_next(state, save)` suspends the caller, for the top ready thread or else for the launch."""
    f, state = define(module, "run_next", "void", "ptr")
    resumed = f.variable(state.field_address("scheduler"))
    with f.when(is_set(f, state["ready_count"])):
        state["current"] = number = f.load_word(state["ready"], state.increase("ready_count", -1))
        thread = thread_at(state, number)
        with f.when(is_clear(f, thread["started"])):
            stack_end = f.offset(state["stacks"], f.mul(state.increase("fibers", 1), state["stack_stride"]))
            thread["stack"] = new_fiber(f, convention, stack_end, "fiber")
        resumed.set(thread.field_address("stack"))
        _prefetch_stack(state)
    f.call("switch", "void", state.address, f.parameters[1], resumed.get())


def _prefetch_stack(state: View) -> None:
    """A grid's stacks fit in no cache, and each lies on a page of its own."""
    f = state.function
    soon = f.intrinsic("smax", f.sub(state["ready_count"], _PREFETCH_TURNS), constant("i64", 0))
    stack = thread_at(state, f.load_word(state["ready"], soon))["stack"]
    read, keep, data = (constant("i32", number) for number in (0, 3, 1))
    for offset in range(0, _PREFETCH_BYTES, 64):
        f.call("llvm.prefetch.p0", "void", f.offset(stack, offset), read, keep, data)


def _define_fiber(module: Module) -> None:
    f, state = define(module, "fiber", "void")
    with f.while_(lambda: constant("i1", 1)):
        number = state["current"]
        thread, slot = thread_at(state, number), slot_of(state, number)
        thread["started"] = 1
        position = f.add(state["first_block"], slot), f.sub(number, f.binary("shl", slot, state["thread_bits"]))
        f.call(state["kernel"], "void", state.address, state["scalars"], *(f.cast("trunc", x, "i32") for x in position))
        thread["started"] = 0
        state.increase("unfinished", -1)

        below = f.sub(state["ready_count"], 1)
        state["current"] = following = f.load_word(state["ready"], f.intrinsic("smax", below, constant("i64", 0)))
        with f.when(f.binary("or", f.compare("slt", below, 0), is_set(f, thread_at(state, following)["started"]))):
            f.call("run_next", "void", state.address, state.field_address("discarded"))
        state["ready_count"] = below


@contextmanager
def _each_wave(state: View, waves: Value) -> Iterator[Value]:
    """Multiplying by an odd number, adding, and folding the high bits down each permute the numbers of `bits` bits."""
    f = state.function
    bits = f.sub(64, f.intrinsic("ctlz", waves, constant("i1", 0)))
    mask, half = f.sub(f.binary("shl", 1, bits), 1), f.add(f.binary("lshr", bits, 1), 1)
    rounds = [(f.binary("or", random_below(state, 2**32), 1), random_below(state, 2**32)) for _ in range(2)]
    with f.loop(0, f.add(mask, 1)) as turn:
        mixed = turn
        for factor, addend in rounds:
            mixed = f.binary("and", f.add(f.mul(mixed, factor), addend), mask)
            mixed = f.binary("xor", mixed, f.binary("lshr", mixed, half))
        wave = f.select(is_set(f, state["shuffled"]), mixed, turn)
        with f.when(f.compare("slt", wave, waves)):
            yield wave


def _define_launch(module: Module) -> None:
    f = define_entry(module, "launch")
    launch = View(f, Launch, f.parameters[0])
    state = launch.follow("state", State)
    for field in ("kernel", *LAUNCH_SHAPE.split()):
        state[field] = launch[field]
    state["regions"] = record_at(f, Launch, launch.address, 1).address
    state["scalars"] = record_at(f, Region, state["regions"], launch["region_count"]).address
    shared, blocks = record_at(f, Region, state["regions"], abi.SHARED_REGION), launch["wave_blocks"]
    with _each_wave(state, launch["waves"]) as wave:
        state["first_block"], state["unfinished"] = f.mul(wave, blocks), f.mul(blocks, launch["thread_count"])
        state["ready_count"], state["fibers"] = 0, 0
        f.call("memset", "ptr", shared["start"], constant("i32", abi.POISON), f.mul(blocks, launch["shared_stride"]))
        f.call("release_blocks", "void", state.address, constant("i64", 0), blocks)
        f.call("run_next", "void", state.address, state.field_address("scheduler"))
        with f.when(is_set(f, state["unfinished"])):
            state["fault"] = f.select(is_set(f, state["fault"]), state["fault"], int(Fault.DEADLOCK))
            f.ret()
    with f.when(f.compare("sgt", blocks, 1)):  # the next kernel's stacks would lie on other pages
        size = f.mul(f.mul(blocks, launch["thread_count"]), launch["stack_stride"])
        f.call("madvise", "i32", state["stacks"], size, constant("i32", mmap.MADV_DONTNEED))


def _define_fill(module: Module) -> None:
    f = define_entry(module, "fill")
    words = f.parameters[0]
    f.call("memset", "ptr", f.load_word(words, 0, "ptr"), f.load_word(words, 2, "i32"), f.load_word(words, 1))


def _define_reseed(module: Module) -> None:
    f = define_entry(module, "reseed")
    state = View(f, State, f.load_word(f.parameters[0], 0, "ptr"))
    state["random"] = state["seed"]
