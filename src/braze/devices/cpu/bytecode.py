"""Turns a tree of thunks into the interpreter's flat code."""

from array import array
from collections.abc import Callable, Iterable

from braze.devices.cpu.interpreter import Opcode
from braze.devices.cpu.steps import HostStep, NativeStep, Step
from braze.errors import DeviceError
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import (
    CaseThunk,
    CopyThunk,
    KernelThunk,
    LibraryThunk,
    RepeatThunk,
    Thunk,
    WhileThunk,
)

Leaf = KernelThunk | CopyThunk | LibraryThunk
_UNKNOWN_TARGET = -1


class Code:
    """Its table holds the address of each allocation, and then a zero, which makes any number a place."""

    def __init__(self, executable: Executable, prologue: Iterable[Step], resolve: Callable[[Leaf], list[Step]]) -> None:
        self._executable, self._resolve = executable, resolve
        self.arena_sizes = executable.arena_bytes, executable.host_arena_bytes
        self.table_length = len(executable.allocation_sizes) + 1
        self.words = array("q")
        self.most_arguments = 0
        self.python_steps: dict[int, HostStep] = {}
        """The steps that Python runs, by the position of the RETURN that asks for each."""
        self._owners: list[object] = []
        self._steps(prologue)
        self._sequence(executable.thunks)
        self.end = self._emit(Opcode.RETURN)

    def _emit(self, *words: int) -> int:
        self.words.extend(words)
        return len(self.words) - len(words)

    def _land(self, jump: int) -> None:
        """Make the jump at that position go to whatever is emitted next."""
        self.words[jump + 1] = len(self.words)

    def _place(self, word: Slice | int) -> tuple[int, int]:
        if not isinstance(word, Slice):
            return self.table_length - 1, word
        if not self._executable.holds(word):
            raise DeviceError(f"{self._executable.name} uses {word}, which does not lie within its allocation")
        return word.allocation, word.offset

    def _sequence(self, thunks: Iterable[Thunk]) -> None:
        for thunk in thunks:
            match thunk:
                case RepeatThunk():
                    self._repeat(thunk)
                case WhileThunk():
                    self._while(thunk)
                case CaseThunk():
                    self._case(thunk)
                case _:
                    self._steps(self._resolve(thunk))

    def _repeat(self, thunk: RepeatThunk) -> None:
        if thunk.count > 0:
            reset = self._emit(Opcode.RESET, _UNKNOWN_TARGET)
            body = len(self.words)
            self._sequence(thunk.body)
            self._land(reset)
            self._emit(Opcode.COUNT_DOWN, body, thunk.count, 0)

    def _while(self, thunk: WhileThunk) -> None:
        condition = len(self.words)
        self._sequence(thunk.condition)
        leave = self._emit(Opcode.JUMP_IF_ZERO, _UNKNOWN_TARGET, *self._place(thunk.predicate))
        self._sequence(thunk.body)
        self._emit(Opcode.JUMP, condition)
        self._land(leave)

    def _case(self, thunk: CaseThunk) -> None:
        self._emit(Opcode.SWITCH, len(thunk.branches), *self._place(thunk.index))
        targets = self._emit(*[_UNKNOWN_TARGET] * len(thunk.branches))
        exits = []
        for number, branch in enumerate(thunk.branches):
            self.words[targets + number] = len(self.words)
            self._sequence(branch)
            exits.append(self._emit(Opcode.JUMP, _UNKNOWN_TARGET))
        for leave in exits:
            self._land(leave)

    def _steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, NativeStep):
                self._native(step)
            else:
                self._python(step)

    def _native(self, step: NativeStep) -> None:
        self._owners.append(step.owner)
        self.most_arguments = max(self.most_arguments, len(step.words))
        self._emit(Opcode.CALL, step.entry, step.groups, len(step.words))
        for word in step.words:
            self.words.extend(self._place(word))

    def _python(self, step: HostStep) -> None:
        for slice in step.slices:
            self._place(slice)
        skip = (
            None if step.guard is None else self._emit(Opcode.JUMP_IF_ZERO, _UNKNOWN_TARGET, *self._place(step.guard))
        )
        self.python_steps[self._emit(Opcode.RETURN)] = step
        if skip is not None:
            self._land(skip)
