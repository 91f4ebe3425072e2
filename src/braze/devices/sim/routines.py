"""What the simulator's native functions have in common."""

import ctypes

from braze.devices.sim.state import Fault, State, Thread
from braze.native.builder import Function, Module, Value
from braze.native.records import View


def define(module: Module, name: str, result: str, *parameters: str) -> tuple[Function, View]:
    """Start a function whose first parameter is the state."""
    f = module.function(name, result, ["ptr", *parameters], "dso_local", "noinline nounwind")
    return f, View(f, State, f.parameters[0])


def record_at(f: Function, layout: type[ctypes.Structure], array: Value, index: Value | int) -> View:
    return View(f, layout, f.offset(array, index, f"[{ctypes.sizeof(layout)} x i8]"))


def thread_at(state: View, number: Value) -> View:
    return record_at(state.function, Thread, state["threads"], number)


def slot_of(state: View, number: Value) -> Value:
    """The place in the wave of a thread's block."""
    return state.function.binary("lshr", number, state["thread_bits"])


def random_below(state: View, bound: Value | int) -> Value:
    """Draws from the high half of a linear congruential generator, with Knuth's constants."""
    f = state.function
    state["random"] = random = f.add(f.mul(state["random"], 6364136223846793005), 1442695040888963407)
    return f.binary("lshr", f.mul(f.binary("lshr", random, 32), bound), 32)


def suspend(state: View) -> None:
    """Let others run until the current thread is on top of the ready ones again."""
    state.function.call("run_next", "void", state.address, thread_at(state, state["current"]).field_address("stack"))


def abandon(state: View, fault: Fault) -> None:
    """Go back to the launch, and never return."""
    state["fault"] = int(fault)
    slots = map(state.field_address, ("discarded", "scheduler"))
    state.function.call("switch", "void", state.address, *slots)
