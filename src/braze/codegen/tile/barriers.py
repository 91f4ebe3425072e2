"""The one pass that knows how threads share memory: it gives each exchange its shared memory, and derives every
barrier.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from braze.codegen.tile import ir
from braze.codegen.tile.ir import Instruction, Memory, TileKernel
from braze.ir.sizes import round_up
from braze.plan.schedules.schedule import EXCHANGE_BYTES, Scope

_MAY_NEED_BARRIERS = frozenset({ir.Load, ir.Store, ir.Barrier, ir.Proceed})


def insert_barriers(kernel: TileKernel) -> TileKernel:
    if ir.Exchange in map(type, kernel.operations):
        kernel = _expand_exchanges(kernel)
    body, memories = kernel.body, (memory for op in kernel.operations for memory in _memories(op))
    for level in sorted({_level(memory) for memory in memories if memory.scope}):  # outer barriers serve inner ones too
        body = _Barriers(level).place(body, frozenset())[0]
    return kernel if body is kernel.body else replace(kernel, body=body)


class _Level(IntEnum):
    """What a range of memory passes values between, from the outermost in."""

    LEAVES = 0
    STEPS_OF_A_STAGE = 1
    INSTRUCTIONS = 2


def _level(memory: Memory) -> _Level:
    if memory.space == "shared" and memory.number == ir.STAGE_MEMORY:
        return _Level.STEPS_OF_A_STAGE
    return _Level.INSTRUCTIONS if memory.space == "exchange" else _Level.LEAVES


def _memories(op: ir.TileOp) -> tuple[Memory, ...]:
    return op.memories if type(op) is ir.Store else (op.memory,) if type(op) is ir.Load else ()


def _bytes_exchanged(op: ir.TileOp, tile: ir.Tile) -> int:
    assert isinstance(op, ir.Exchange)
    return round_up((max(op.source.high, op.target.high) + 1) * tile.dtype.itemsize, 16)


def _expand_exchanges(kernel: TileKernel) -> TileKernel:
    """Replace each exchange by stores to shared memory and loads from it."""
    end = peak = 0
    # Other blocks write the shared memory of a cluster's exchange at any time, so nothing else may use it.
    wide = [each for each in ir.walk(kernel.body) if isinstance(each.op, ir.Exchange) and each.op.peer]
    wide_end = kernel.shared_bytes
    start = wide_end + sum(_bytes_exchanged(each.op, tile) for each in wide for tile in each.results)

    def expand(instruction: Instruction) -> list[Instruction]:
        nonlocal end, peak, wide_end
        op = instruction.op
        if not isinstance(op, ir.Exchange):
            return [replace(instruction, body=expand_all(instruction.body))] if instruction.body else [instruction]
        *values, mask = instruction.operands
        done: list[Instruction] = []
        loads: list[Instruction] = []
        for value, result in zip(values, instruction.results):
            size = _bytes_exchanged(op, value)
            if op.peer:
                memory = Memory(value.dtype, "exchange", 0, wide_end, size, Scope.CLUSTER)
                wide_end += size
            else:
                if end + size > EXCHANGE_BYTES:
                    done, loads, end = done + loads, [], 0
                memory = Memory(value.dtype, "exchange", 0, start + end, size, Scope.BLOCK)
                end += size
                peak = max(peak, end)
            done.append(Instruction(ir.Store((memory,), op.source, peer=op.peer), (value, mask)))
            loads.append(Instruction(ir.Load(memory, op.target), (), (result,)))
        return done + loads

    def expand_all(body: Sequence[Instruction]) -> list[Instruction]:
        return list(itertools.chain.from_iterable(map(expand, body)))

    body = expand_all(kernel.body)
    return replace(kernel, body=body, shared_bytes=start + peak)


class _Touch(NamedTuple):
    memory: Memory
    writes: bool

    def conflicts(self, other: "_Touch") -> bool:
        ours, theirs = self.memory, other.memory
        overlap = ours.offset < theirs.offset + theirs.size and theirs.offset < ours.offset + ours.size
        return overlap and (self.writes or other.writes) and (ours.space, ours.number) == (theirs.space, theirs.number)


Pending = frozenset[_Touch]
"""What threads may have done since the last barrier that covers it."""


def _scope_between(pending: Pending, touches: Pending) -> Scope:
    return max((old.memory.scope for new in touches for old in pending if new.conflicts(old)), default=Scope.THREAD)


def _beyond(scope: Scope, pending: Pending) -> Pending:
    return frozenset(touch for touch in pending if touch.memory.scope > scope)


class _Barriers:
    """Orders the accesses to the memory of one level."""

    def __init__(self, level: _Level) -> None:
        self.level = level
        self._known: dict[int, Pending] = {}

    def _touches(self, instruction: Instruction) -> Pending:
        """Remembered, since a loop's body is visited until nothing changes, and so again for each loop around it."""
        if (touches := self._known.get(id(instruction))) is None:
            touches = self._known[id(instruction)] = frozenset(
                _Touch(memory, type(inner.op) is ir.Store)
                for inner in ir.walk([instruction])
                for memory in _memories(inner.op)
                if memory.scope and _level(memory) is self.level
            )
        return touches

    def _looks_inside(self, step: Instruction) -> bool:
        if self.level is _Level.STEPS_OF_A_STAGE:
            return any(isinstance(inner.op, ir.Step) for inner in ir.walk(step.body))
        return self.level is _Level.INSTRUCTIONS

    def _scope_to_enter(self, loop: Instruction, pending: Pending) -> Scope:
        """A barrier wider than any that the loop's own writes need goes before it: teams may differ in their
        iterations.
        """
        touches = self._touches(loop) if pending else pending
        own = max((touch.memory.scope for touch in touches if touch.writes), default=Scope.THREAD)
        return _scope_between(_beyond(own, pending), touches)

    def place(self, body: Sequence[Instruction], pending: Pending) -> tuple[list[Instruction], Pending, Pending]:
        """The body with barriers, what is pending at its end, and what is pending where it may leave a loop."""
        placed: list[Instruction] = []
        leaving: Pending = frozenset()
        for instruction in body:
            op = instruction.op
            if not instruction.body and type(op) not in _MAY_NEED_BARRIERS:
                placed.append(instruction)
            elif isinstance(op, ir.For | ir.While):  # an iteration follows the code before the loop, or another
                if scope := self._scope_to_enter(instruction, pending):
                    placed.append(Instruction(ir.Barrier(scope)))
                    pending = _beyond(scope, pending)
                while True:
                    inner, after, left = self.place(instruction.body, pending)
                    if after <= pending:
                        break
                    pending |= after
                placed.append(replace(instruction, body=inner))
                pending = left if isinstance(op, ir.While) else pending
            elif (isinstance(op, ir.If) and op.uniform) or (
                isinstance(op, ir.Step) and self._looks_inside(instruction)
            ):
                inner, after, _ = self.place(instruction.body, pending)
                placed.append(replace(instruction, body=inner))
                pending = after if isinstance(op, ir.Step) else pending | after
            else:
                touches = self._touches(instruction)
                scope = _scope_between(pending, touches)
                if scope:  # before a branch rather than in it, where threads could part ways
                    placed.append(Instruction(ir.Barrier(scope)))
                if scope := op.scope if isinstance(op, ir.Barrier) else scope:
                    pending = _beyond(scope, pending)
                placed.append(instruction)
                pending |= touches
                leaving = pending if isinstance(op, ir.Proceed) else leaving
        return placed, pending, leaving
