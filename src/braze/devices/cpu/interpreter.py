"""The native loop that runs encoded thunks.

It never calls Python. It returns its position instead, when it needs a Python step, has used up its
time or is cancelled, and can resume from there on any thread.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from braze.devices.cpu.workers import define_workers
from braze.native.builder import NULL, Function, Module, Value, constant
from braze.native.clock import clock
from braze.native.jit import Library, jit
from braze.native.once import once
from braze.native.records import View, is_set, record

COPY_GROUP_BYTES = 256 << 10
UNLIMITED = 2**62
_INSTRUCTIONS_PER_CLOCK_READING = 32


class Opcode(IntEnum):
    """The first word of an instruction. A place is two words: a position in the frame's `table`, and an offset."""

    CALL = 0  # entry, groups, n, then n places
    JUMP = 1  # target
    JUMP_IF_ZERO = 2  # target, place of a byte
    SWITCH = 3  # n, place of an int32, then n targets
    COUNT_DOWN = 4  # target, turns, turns left: jumps until none is left
    RESET = 5  # position of a COUNT_DOWN
    RETURN = 6


Frame = record(
    "Frame",
    "code:pointer table:pointer words:pointer team:pointer cancelled:pointer given_bytes given:pointer nanoseconds",
)
"""A loaded program. `words` has room for the arguments of any call; `nanoseconds` sums the time of a run.

Setting `given` to a run's addresses begins that run: the interpreter first copies them to the start of `table`.
"""


@dataclass(frozen=True)
class Interpreter:
    library: Library
    run: Callable[[int, int, int], int]
    """Takes a frame, a position and a budget of nanoseconds. Gives the position of the first instruction not run."""
    copy: int
    """The entry of a native step whose words are a destination, a source and a size."""


@once
def interpreter() -> Interpreter:
    module = Module()
    define_workers(module)
    _define_run(module)
    _define_copy(module)
    library = jit(module)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return Interpreter(library, signature(library.address("run")), library.address("copy"))


class _Instruction:
    """Each method emits one opcode, and gives the position that follows it."""

    def __init__(self, frame: View, position: Value) -> None:
        self.f, self.frame, self.position = frame.function, frame, position
        self.address = self.f.offset(frame["code"], position, "i64")

    def word(self, index: Value | int, type: str = "i64") -> Value:
        return self.f.load_word(self.address, index, type)

    def place(self, index: Value | int) -> Value:
        f, pair = self.f, self.f.offset(self.address, index, "i64")
        return f.offset(f.load_word(self.frame["table"], f.load_word(pair, 0), "ptr"), f.load_word(pair, 1))

    def call(self) -> Value:
        f, words = self.f, self.frame["words"]
        entry, groups, count = self.word(1, "ptr"), self.word(2), self.word(3)
        with f.loop(0, count) as index:
            f.store_word(words, index, self.place(f.add(f.mul(index, 2), 4)))
        with f.when(f.compare("eq", groups, 1)):
            f.call(entry, "void", words, constant("i64", 0), groups)
        with f.when(f.compare("sgt", groups, 1)):
            f.call("share", "void", self.frame["team"], entry, words, groups)
        return f.add(self.position, f.add(f.mul(count, 2), 4))

    def jump(self) -> Value:
        return self.word(1)

    def jump_if_zero(self) -> Value:
        f = self.f
        return f.select(is_set(f, f.load("i8", self.place(2))), f.add(self.position, 4), self.word(1))

    def switch(self) -> Value:
        f = self.f
        index = f.cast("zext", f.load("i32", self.place(2)), "i64")  # a negative index becomes a large one
        return self.word(f.add(f.intrinsic("umin", index, f.sub(self.word(1), 1)), 4))

    def count_down(self) -> Value:
        f, left = self.f, self.f.sub(self.word(3), 1)
        f.store_word(self.address, 3, left)
        return f.select(f.compare("sgt", left, 0), self.word(1), f.add(self.position, 4))

    def reset(self) -> Value:
        f, count_down = self.f, self.f.offset(self.frame["code"], self.word(1), "i64")
        f.store_word(count_down, 3, f.load_word(count_down, 2))
        return f.add(self.position, 2)


_RULES: dict[Opcode, Callable[[_Instruction], Value]] = {
    Opcode.CALL: _Instruction.call,
    Opcode.JUMP: _Instruction.jump,
    Opcode.JUMP_IF_ZERO: _Instruction.jump_if_zero,
    Opcode.SWITCH: _Instruction.switch,
    Opcode.COUNT_DOWN: _Instruction.count_down,
    Opcode.RESET: _Instruction.reset,
}


def _define_run(module: Module) -> None:
    f = module.function("run", "i64", ["ptr", "i64", "i64"])
    frame, position, budget = View(f, Frame, f.parameters[0]), f.variable(f.parameters[1]), f.parameters[2]
    started, on_time = clock(f), f.variable(constant("i1", 1))
    executed = f.variable(constant("i64", 0))
    with f.when(is_set(f, frame["given"])):
        f.call("memcpy", "ptr", frame["table"], frame["given"], frame["given_bytes"])
        frame["given"], frame["nanoseconds"] = NULL, 0

    def continues() -> Value:
        cancelled = f.emit("i8", f"load atomic i8, {frame['cancelled']} monotonic, align 1")
        has_work = f.compare("ne", _Instruction(frame, position.get()).word(0), Opcode.RETURN)
        return f.binary("and", f.binary("and", has_work, on_time.get()), f.compare("eq", cancelled, 0))

    with f.while_(continues):
        instruction = _Instruction(frame, position.get())
        opcode = instruction.word(0)
        for candidate, rule in _RULES.items():
            with f.when(f.compare("eq", opcode, candidate)):
                position.set(rule(instruction))
        executed.set(f.add(executed.get(), 1))
        with f.when(f.compare("eq", f.binary("urem", executed.get(), _INSTRUCTIONS_PER_CLOCK_READING), 0)):
            on_time.set(f.compare("slt", f.sub(clock(f), started), budget))
    frame.increase("nanoseconds", f.sub(clock(f), started))
    f.ret(position.get())


def define_entry(module: Module, name: str) -> Function:
    """Start the entry of a native step."""
    return module.function(name, "void", ["ptr", "i64", "i64"], suffix="nounwind")


def _define_copy(module: Module) -> None:
    f = define_entry(module, "copy")
    words, first, end = f.parameters
    start = f.mul(first, COPY_GROUP_BYTES)
    stop = f.intrinsic("smin", f.mul(end, COPY_GROUP_BYTES), f.load_word(words, 2))
    destination, source = (f.offset(f.load_word(words, index, "ptr"), start) for index in (0, 1))
    f.call("memcpy", "ptr", destination, source, f.sub(stop, start))
