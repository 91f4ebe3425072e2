"""The native half of launching: generated code that binds kernels to addresses and calls the driver.

A table holds the address of each of a program's allocations. All but the last two functions return a CUresult.

    launch_kernels(run, call)  binds each of a list of calls to the run's table, and launches it
    patch(run, instance)       updates the kernel nodes of `instance` whose addresses differ from the table's
    launch_nearest(run)        patches and launches the nearest instance, or returns `DECLINED` and does neither
    enter(door, addresses)     a program's `Shortcut`
    bar(door)                  makes `enter` decline, and waits for a call that is under way
    distance(run, table)       the summed weights of the allocations that `table` places elsewhere
"""

import ctypes
import itertools
from array import array
from collections.abc import Sequence

from braze.devices.cuda.driver.api import call_driver
from braze.devices.cuda.driver.tensor_maps import words_after_address
from braze.native.builder import NULL, Function, Module, Value, constant, pointer
from braze.native.jit import jit
from braze.native.once import once
from braze.native.records import View, is_clear, is_set, record
from braze.runtime.device import DECLINED
from braze.runtime.executable.kernel import KernelSpec
from braze.runtime.memory.free_lists import Block, free_lists

Run = record(
    "Run",
    """context stream count table:pointer calls:pointer allowance
    weights:pointer reach first:pointer nearest:pointer clock""",
)
"""Steps: either a list of `calls`, which `enter` launches `allowance` more times, or one of instances from `first` on,
patched natively up to the distance `reach`.
"""
Door = record("Door", "busy barred run:pointer given_bytes arena_class:pointer last_arena:pointer")
"""A program that is one `Run`. The arena is the second allocation after those that the caller gives."""
Instance = record("Instance", "next:pointer executable table:pointer first:pointer last_used")
"""An instantiated graph, the table that it is bound to, and the list of its calls."""
Call = record("Call", "next:pointer handle launch:pointer words:pointer arguments:pointer slices:pointer count")
"""A kernel: its function and CUlaunchConfig, or its node and CUDA_KERNEL_NODE_PARAMS."""

UNBOUND = -1
"""No address. It marks what a patch has begun to change, so that one that fails halfway misleads nobody."""
_WORD_MASK = (1 << 64) - 1


class PackedCall:
    """A `Call` and the memory that it points to."""

    __slots__ = ("_memory", "arguments", "launch", "record")

    def __init__(self, spec: KernelSpec, scalars: Sequence[int], table: Sequence[int]) -> None:
        places = [(part.allocation, part.offset) for part in spec.buffers]
        places += [(places[view.buffer][0], places[view.buffer][1] + view.offset) for view in spec.tensor_maps]
        parameters = [[table[allocation] + offset & _WORD_MASK] for allocation, offset in places]
        for view, words in zip(spec.tensor_maps, parameters[len(spec.buffers) :]):
            words += words_after_address(view)
        parameters += [[scalar & _WORD_MASK] for scalar in scalars]
        *starts, size = itertools.accumulate(map(len, parameters), initial=0)
        # It holds the parameters' words, a pointer to each parameter, and the place of each that has an address.
        self._memory = array("Q", itertools.chain(*parameters, starts, *places))
        base, end = self._memory.buffer_info()[0], size + len(starts)
        self._memory[size:end] = array("Q", [base + 8 * start for start in starts])
        self.arguments = base + 8 * size if size else 0
        self.record = Call(None, 0, None, base, self.arguments, base + 8 * end, len(places))

    def attach(self, handle: int, launch: object, launch_address: int) -> None:
        self.launch = launch
        self.record.handle, self.record.launch = handle, launch_address


def _return_if_failed(f: Function, status: Value) -> None:
    with f.when(is_set(f, status)):
        f.ret(status)


def _bind(f: Function, call: View, table: Value) -> Value:
    """Write the call's addresses, and say whether any has changed."""
    arguments, slices, changed = call["arguments"], call["slices"], f.variable(constant("i1", 0))
    with f.loop(0, call["count"]) as index:
        allocation, offset = (f.load_word(slices, f.add(f.mul(index, 2), field)) for field in (0, 1))
        address = f.add(f.load_word(table, allocation), offset)
        parameter = f.load_word(arguments, index, "ptr")
        changed.set(f.binary("or", changed.get(), f.compare("ne", f.load_word(parameter, 0), address)))
        f.store_word(parameter, 0, address)
    return changed.get()


def _emit_launch_kernels(f: Function) -> None:
    run, cursor = View(f, Run, f.parameters[0]), f.variable(f.parameters[1])
    _return_if_failed(f, call_driver(f, "cuCtxSetCurrent", run["context"]))
    with f.while_(lambda: is_set(f, cursor.get())):
        call = View(f, Call, cursor.get())
        _bind(f, call, run["table"])
        _return_if_failed(
            f, call_driver(f, "cuLaunchKernelEx", call["launch"], call["handle"], call["arguments"], NULL)
        )
        cursor.set(call["next"])
    f.ret(constant("i32", 0))


def _emit_distance(f: Function) -> None:
    run, other = View(f, Run, f.parameters[0]), f.parameters[1]
    table, weights, total = run["table"], run["weights"], f.variable(constant("i64", 0))
    with f.loop(0, run["count"]) as index:
        moved = f.compare("ne", f.load_word(table, index), f.load_word(other, index))
        total.set(f.add(total.get(), f.select(moved, f.load_word(weights, index), 0)))
    f.ret(total.get())


def _emit_patch(f: Function) -> None:
    run, instance = View(f, Run, f.parameters[0]), View(f, Instance, f.parameters[1])
    size = f.mul(run["count"], 8)
    f.call("memset", "ptr", instance["table"], constant("i32", UNBOUND), size)
    cursor = f.variable(instance["first"])
    with f.while_(lambda: is_set(f, cursor.get())):
        call = View(f, Call, cursor.get())
        with f.when(_bind(f, call, run["table"])):
            status = call_driver(
                f, "cuGraphExecKernelNodeSetParams", instance["executable"], call["handle"], call["launch"]
            )
            with f.when(is_set(f, status)):
                f.store_word(call["words"], 0, UNBOUND)
                f.ret(status)
        cursor.set(call["next"])
    f.call("memcpy", "ptr", instance["table"], run["table"], size)
    f.ret(constant("i32", 0))


def _emit_launch_nearest(f: Function) -> None:
    run = View(f, Run, f.parameters[0])
    _return_if_failed(f, call_driver(f, "cuCtxSetCurrent", run["context"]))
    cursor, least = f.variable(run["first"]), f.variable(constant("i64", (1 << 63) - 1))
    with f.while_(lambda: f.binary("and", is_set(f, cursor.get()), is_set(f, least.get()))):
        candidate = View(f, Instance, cursor.get())
        distance = f.call("distance", "i64", run.address, candidate["table"])
        with f.when(f.compare("slt", distance, least.get())):
            least.set(distance)
            run["nearest"] = candidate.address
        cursor.set(candidate["next"])
    nearest, ready = run.follow("nearest", Instance), f.variable(is_clear(f, least.get()))
    with f.when(is_set(f, least.get())), f.when(f.compare("sle", least.get(), run["reach"])):
        ready.set(is_clear(f, f.call("patch", "i32", run.address, nearest.address)))
    with f.when(ready.get()):
        nearest["last_used"] = run.increase("clock", 1)
        f.ret(call_driver(f, "cuGraphLaunch", nearest["executable"], run["stream"]))
    f.ret(constant("i32", DECLINED))


def _emit_enter(f: Function) -> None:
    door, status = View(f, Door, f.parameters[0]), f.variable(constant("i32", DECLINED))
    run, lists = door.follow("run", Run), {name: pointer(address) for name, address in free_lists().addresses.items()}

    def launch() -> None:
        with f.when(is_set(f, run["calls"])), f.when(is_set(f, run["allowance"])):
            run.increase("allowance", -1)
            status.set(f.call("launch_kernels", "i32", run.address, run["calls"]))
        with f.when(is_clear(f, run["calls"])):
            status.set(f.call("launch_nearest", "i32", run.address))

    with f.when(is_clear(f, door.update_atomic("busy", "xchg", 1, "seq_cst"))):
        with f.when(is_clear(f, door.load_atomic("barred", "seq_cst"))):
            f.call("memcpy", "ptr", run["table"], f.parameters[1], door["given_bytes"])
            with f.when(is_clear(f, door["arena_class"])):
                launch()
            with f.when(is_set(f, door["arena_class"])):
                taken = f.variable(f.call(lists["take"], "ptr", door["arena_class"], door["last_arena"]))
                with f.when(is_clear(f, taken.get())):
                    taken.set(f.call(lists["take"], "ptr", door["arena_class"], NULL))
                with f.when(is_set(f, taken.get())):
                    door["last_arena"] = block = taken.get()
                    f.store_word(f.offset(run["table"], door["given_bytes"]), 1, View(f, Block, block)["address"])
                    launch()
                    f.call(lists["release"], "void", block)
        door.store_atomic("busy", 0)
    f.ret(status.get())


def _emit_bar(f: Function) -> None:
    door = View(f, Door, f.parameters[0])
    door.store_atomic("barred", 1, "seq_cst")
    with f.while_(lambda: is_set(f, door.load_atomic("busy", "seq_cst"))):
        f.call("sched_yield", "i32")


class Launcher:
    """The compiled functions. Those that call the driver, which can block, let go of the GIL."""

    def __init__(self) -> None:
        module = Module()
        _emit_launch_kernels(module.function("launch_kernels", "i32", ["ptr", "ptr"]))
        _emit_distance(module.function("distance", "i64", ["ptr", "ptr"]))
        _emit_patch(module.function("patch", "i32", ["ptr", "ptr"]))
        _emit_launch_nearest(module.function("launch_nearest", "i32", ["ptr"]))
        _emit_enter(module.function("enter", "i32", ["ptr", "ptr"]))
        _emit_bar(module.function("bar", "void", ["ptr"]))
        self._library = library = jit(module)
        address, status = ctypes.c_void_p, ctypes.c_int32
        self.launch_kernels = ctypes.CFUNCTYPE(status, address, address)(library.address("launch_kernels"))
        self.bar = ctypes.CFUNCTYPE(None, address)(library.address("bar"))
        self.enter = library.address("enter")
        self.patch = ctypes.CFUNCTYPE(status, address, address)(library.address("patch"))
        self.launch_nearest = ctypes.CFUNCTYPE(status, address)(library.address("launch_nearest"))
        self.distance = ctypes.PYFUNCTYPE(ctypes.c_int64, address, address)(library.address("distance"))


@once
def launcher() -> Launcher:
    """There is only one, since programs keep the addresses of its functions."""
    return Launcher()
