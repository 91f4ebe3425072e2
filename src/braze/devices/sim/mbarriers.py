"""The native code of mbarriers, which count arrivals and the bytes of copies, and end a phase when all have come."""

import ctypes

from braze.devices.sim import abi
from braze.devices.sim.routines import abandon, define, slot_of, suspend, thread_at
from braze.devices.sim.state import Fault
from braze.native.builder import Function, Module, Value
from braze.native.records import View, is_clear

# From the lowest bit, an mbarrier's word holds: its phase's parity; the arrivals of each phase; those that are yet to
# come; and the bytes that are yet to come.
_ARRIVALS_SHIFT, _PENDING_SHIFT, _BYTES_SHIFT = 1, 16, 32
_POISON = ctypes.c_int64(int.from_bytes(bytes([abi.POISON]) * 8)).value


def define_mbarriers(module: Module) -> None:
    for each in (_define_init, _define_arrive, _define_await):
        each(module)


def _define_init(module: Module) -> None:
    f, _ = define(module, abi.INIT_BARRIER, "void", "ptr", "i64")
    _, barrier, arrivals = f.parameters
    f.store(f.mul(arrivals, 1 << _ARRIVALS_SHIFT | 1 << _PENDING_SHIFT), barrier)


def _word(f: Function, state: View, barrier: Value) -> Value:
    word = f.load("i64", barrier)
    with f.when(f.compare("eq", word, _POISON)):
        abandon(state, Fault.MBARRIER)
    return word


def _define_arrive(module: Module) -> None:
    f, state = define(module, abi.ARRIVE, "void", "ptr", "i64", "i64", "i1")
    _, barrier, arrivals, announced, unfenced = f.parameters
    with f.when(unfenced):
        abandon(state, Fault.FENCE)
    change = f.sub(f.binary("shl", announced, _BYTES_SHIFT), f.binary("shl", arrivals, _PENDING_SHIFT))
    f.store(word := f.add(_word(f, state, barrier), change), barrier)
    with f.when(is_clear(f, f.binary("lshr", word, _PENDING_SHIFT))):
        renewed = f.binary("shl", f.binary("lshr", word, _ARRIVALS_SHIFT), _PENDING_SHIFT)
        f.store(f.add(f.binary("xor", word, 1), renewed), barrier)
        first = f.binary("shl", slot_of(state, state["current"]), state["thread_bits"])
        with f.loop(first, f.add(first, state["thread_count"])) as number:
            thread = thread_at(state, number)
            with f.when(f.compare("eq", thread["awaited"], barrier)):
                thread["awaited"] = thread["site"] = 0
                f.store_word(state["ready"], f.sub(state.increase("ready_count", 1), 1), number)


def _define_await(module: Module) -> None:
    f, state = define(module, abi.AWAIT_PHASE, "void", "i64", "ptr", "i32")
    _, site, barrier, parity = f.parameters

    def is_under_way() -> Value:
        return f.compare("eq", f.binary("and", _word(f, state, barrier), 1), f.cast("zext", parity, "i64"))

    with f.while_(is_under_way):
        thread = thread_at(state, state["current"])
        thread["site"], thread["awaited"] = site, barrier
        suspend(state)
