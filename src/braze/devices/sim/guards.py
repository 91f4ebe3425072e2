"""The native code that checks a kernel's accesses and divisions."""

from braze.devices.sim import abi
from braze.devices.sim.routines import abandon, define, random_below, record_at, slot_of, suspend
from braze.devices.sim.state import Fault, Region
from braze.native.builder import Function, Module, Value
from braze.native.records import View, is_clear, is_set

WRITES_PER_INTERRUPTION = 16
"""The mean count of writes between interruptions, which show an update that should have been atomic."""


def define_guards(module: Module) -> None:
    _define_divide(module)
    _define_private(module)
    _define_access(module, abi.READ, Fault.READ)
    _define_access(module, abi.WRITE, Fault.WRITE)


def _define_divide(module: Module) -> None:
    f, state = define(module, abi.DIVIDE, "void", "i1")
    with f.when(f.parameters[1]):
        abandon(state, Fault.DIVISION)


def _is_legal(f: Function, offset: Value, size: Value, limit: Value, address: Value, alignment: Value) -> Value:
    within = f.binary("and", f.compare("sge", offset, 0), f.compare("sle", offset, f.sub(limit, size)))
    return f.binary("and", within, is_clear(f, f.binary("and", address, f.sub(alignment, 1))))


def _define_private(module: Module) -> None:
    f, state = define(module, abi.PRIVATE, "void", "ptr", "i64", "ptr", "i64", "i64")
    _, array, limit, address, size, alignment = f.parameters
    offset = f.sub(f.cast("ptrtoint", address, "i64"), f.cast("ptrtoint", array, "i64"))
    with f.when(_is_legal(f, offset, size, limit, offset, alignment)):
        f.ret()
    state["address"], state["size"], state["alignment"], state["limit"] = offset, size, alignment, limit
    abandon(state, Fault.PRIVATE)


def _define_access(module: Module, name: str, fault: Fault) -> None:
    f, state = define(module, name, "ptr", "i64", "i64", "i64")
    _, address, size, alignment = f.parameters
    index = f.sub(f.binary("and", f.binary("lshr", address, abi.REGION_SHIFT), abi.REGION_MASK), 1)
    rank, ranks = f.sub(f.binary("lshr", address, abi.PEER_SHIFT), 1), state["cluster_blocks"]
    # For a write, READ_ONLY stays in the offset and so puts it out of bounds.
    offset_mask = (abi.READ_ONLY << (fault == Fault.WRITE)) - 1
    offset = f.sub(f.binary("and", address, offset_mask), abi.ORIGIN)
    regions = f.select(f.compare("slt", rank, 0), state["region_count"], abi.SHARED_REGION + 1)
    with f.when(f.binary("and", f.compare("ult", index, regions), f.compare("slt", rank, ranks))):
        region = record_at(f, Region, state["regions"], index)
        slot = f.variable(slot_of(state, state["current"]))
        with f.when(f.compare("sge", rank, 0)):
            slot.set(f.add(f.sub(slot.get(), f.binary("urem", slot.get(), ranks)), rank))
        skipped = f.select(f.compare("eq", index, abi.SHARED_REGION), f.mul(slot.get(), state["shared_stride"]), 0)
        real = f.offset(region["start"], f.add(skipped, offset))
        limit = region["writable_size" if fault == Fault.WRITE else "size"]
        with f.when(_is_legal(f, offset, size, limit, f.cast("ptrtoint", real, "i64"), alignment)):
            if fault == Fault.WRITE:
                _perhaps_interrupt(state)
            f.ret(real)
    state["address"], state["size"], state["alignment"] = address, size, alignment
    abandon(state, fault)


def _perhaps_interrupt(state: View) -> None:
    """Now and then, change places with a random ready thread that is in the same span of `mixed_span` threads."""
    f, ready, count = state.function, state["ready"], state["ready_count"]
    possible = f.binary("and", is_set(f, state["shuffled"]), is_set(f, count))
    with f.when(f.binary("and", possible, is_clear(f, random_below(state, WRITES_PER_INTERRUPTION)))):
        span, current = state["mixed_span"], state["current"]
        place = f.sub(count, f.add(random_below(state, f.intrinsic("smin", count, span)), 1))
        other = f.load_word(ready, place)
        with f.when(f.compare("eq", f.binary("udiv", other, span), f.binary("udiv", current, span))):
            f.store_word(ready, count, other)
            f.store_word(ready, place, current)
            state.increase("ready_count", 1)
            suspend(state)
