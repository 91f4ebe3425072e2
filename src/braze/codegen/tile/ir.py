"""The tile IR: the program of one thread, over small tiles that it holds in registers.

A tile varies over some register variables: unrolled ones, and at most one that numbers the elements of a
vector. Its layout is the index expression that says which element each register holds, in terms of
those, the loop counters, the thread and the block.
"""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from braze.codegen.tile.asynchronous import AsyncOp
from braze.errors import UnsupportedError
from braze.ir import build, ops
from braze.ir.expr import Expr, Var
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Parameter
from braze.ir.interning import memoised
from braze.ir.types import DType, dtype_name, elements_per_byte
from braze.plan.schedules import schedule
from braze.plan.schedules.schedule import Scope
from braze.runtime.executable.kernel import TensorMap

BLOCK, THREAD, UNROLLED, VECTOR, COUNTER, SYMBOL = schedule.BLOCK, schedule.THREAD, "u", "v", "c", "top"
"""A variable's name starts with its level. The terms of an index are added in the order of these names."""
STAGE_MEMORY = 1
"""The `number` of shared memory that one stage uses for itself, between steps of its own."""


def is_register(variable: Var) -> bool:
    return variable.name[0] in (UNROLLED, VECTOR)


def is_vector(variable: Var) -> bool:
    return variable.name[0] == VECTOR


@dataclass(eq=False, slots=True)
class Tile:
    number: int
    dtype: DType
    dims: tuple[Var, ...]
    depth: int
    """How many loops and branches enclose its definition."""

    def __repr__(self) -> str:
        return f"%{self.number}"


class Memory(NamedTuple):
    """A range of bytes as an array of `dtype`."""

    dtype: DType
    space: typing.Literal["buffer", "shared", "exchange", "private"]
    """One of the kernel's buffers; the block's shared memory, for long or for one exchange; or the thread's own."""
    number: int = 0
    """Which buffer or private array it is."""
    offset: int = 0
    size: int = 0
    """Where it matters: for private arrays, and for deriving barriers."""
    scope: Scope = Scope.THREAD
    """Which threads may touch what one of them writes there."""
    swizzled: bool = False
    """Whether it is shared memory in panels, as warpgroup products read it."""
    in_registers: bool = False
    """Whether it is a private array that stays in registers however it is indexed, even if it is long."""

    @property
    def per_byte(self) -> int:
        """How many elements share a byte. Only buffers are packed."""
        return elements_per_byte(self.dtype) if self.space == "buffer" else 1

    def __repr__(self) -> str:
        extent = f"+{self.offset}:{self.size}" if self.offset or self.size else ""
        return f"{dtype_name(self.dtype)}@{self.space}{self.number}{extent}" + " swizzled" * self.swizzled


@dataclass(frozen=True)
class Literal:
    dtype: DType
    data: bytes

    @staticmethod
    def of(number: np.ndarray) -> Literal:
        return Literal(number.dtype, number.tobytes())

    @property
    def number(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(())


@dataclass(frozen=True)
class Index:
    value: Expr


@dataclass(frozen=True)
class Test:
    """True where the expression is at most zero."""

    excess: Expr


@dataclass(frozen=True)
class Load:
    """The position is always in bounds: a layout repeats an element where it would pass the end."""

    memory: Memory
    position: Expr


@dataclass(frozen=True)
class Prefetch:
    """Asks for an element of a buffer to be brought into the second-level cache."""

    memory: Memory
    position: Expr


@dataclass(frozen=True)
class Combiner:
    """A scalar function. Its values are numbered: the parameters, then each step."""

    steps: tuple[tuple[Literal | ops.Elementwise, tuple[int, ...]], ...]
    results: tuple[int, ...]
    function: Fn | None = None
    """The one commutative function that it applies, if that is all it does."""

    @staticmethod
    def of(graph: Graph) -> Combiner:
        numbers = {parameter: number for number, parameter in enumerate(graph.parameters)}
        steps: list[tuple[Literal | ops.Elementwise, tuple[int, ...]]] = []
        for node in graph.nodes:
            if isinstance(node.op, ops.View) and node.operands[0].type.size == 1:
                numbers[node.results[0]] = numbers[node.operands[0]]
            elif isinstance(node.op, ops.Elementwise | ops.Constant) and node.results[0].type.size == 1:
                op = Literal.of(node.op.array) if isinstance(node.op, ops.Constant) else node.op
                numbers[node.results[0]] = len(graph.parameters) + len(steps)
                steps.append((op, tuple(numbers[operand] for operand in node.operands)))
            elif not isinstance(node.op, Parameter):
                raise UnsupportedError(f"{node.op.name} inside the body of a reduction or a scatter", node.source.line)
        return Combiner(
            tuple(steps), tuple(numbers[result] for result in graph.results), build.combiner_function(graph)
        )


Atomicity = bool | typing.Literal["unless zero"]


@dataclass(frozen=True)
class Store:
    """Takes a value for each memory, then a mask. With a combiner it updates what is there."""

    memories: tuple[Memory, ...]
    position: Expr
    combiner: Combiner | None = None
    atomic: Atomicity = False
    peer: Expr | None = None
    """The block of the cluster whose shared memory it writes, if not its own."""
    by_warp: bool = False
    """Whether whole warps run it, so that their threads may combine atomic updates of one element first."""
    may_collide: bool = False
    """Whether threads may write different values to one element, of which any one must then be left."""


@dataclass(frozen=True)
class Combine:
    """Takes the left values, then the right."""

    combiner: Combiner


@dataclass(frozen=True)
class Fold:
    """Reduces along register variables, then across the vector elements of a warp: those reached by each xor mask."""

    combiner: Combiner
    dims: tuple[Var, ...]
    masks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Shuffle:
    """The operand as the thread numbered `thread ^ mask` has it, in the same warp."""

    mask: int


@dataclass(frozen=True)
class Ballot:
    """An int32 with a bit for each thread of the warp: its boolean operand."""


@dataclass(frozen=True)
class Pick:
    """The operand at one value of a register variable."""

    dim: Var
    index: int


@dataclass(frozen=True)
class Stack:
    """Takes an operand for each value of a register variable."""

    dim: Var


@dataclass(frozen=True)
class Exchange:
    """Converts a layout. Takes tiles and a mask; where that holds, threads put the elements at `source` in an
    array that the block shares, and then all take those at `target`.
    """

    source: Expr
    target: Expr
    peer: Expr | None = None
    """If a cluster shares the array, a register variable that numbers its blocks, each of which gets a copy."""


@dataclass(frozen=True)
class Barrier:
    scope: Scope


@dataclass(frozen=True)
class Contract:
    """Takes two tiles and a total, and adds their products along register variables to it."""

    dims: tuple[Var, ...]


@dataclass(frozen=True)
class Declare:
    """A tile that can be assigned, starting as the operand."""


@dataclass(frozen=True)
class Read:
    pass


@dataclass(frozen=True)
class Assign:
    """Takes the declared tile, then its new value."""


@dataclass(frozen=True)
class For:
    counter: Var
    count: Expr


@dataclass(frozen=True)
class If:
    """Takes a boolean that varies over no register."""

    uniform: bool = False
    """Whether all the threads that a barrier inside it waits for go the same way."""


@dataclass(frozen=True)
class While:
    """Repeats its body, which holds one `Proceed`."""


@dataclass(frozen=True)
class Proceed:
    """Leaves the `While` unless its operand holds."""


@dataclass(frozen=True)
class Step:
    """One region of several in a kernel. Inside it, no thread touches what another writes, but for exchanges."""


TileOp = (
    (Literal | Index | Test | Load | Prefetch | ops.Elementwise | Store | Combine | Fold | Exchange | Barrier)
    | (Contract | Declare | Read | Assign | For | If | While | Proceed | Step | Shuffle | Ballot | Pick | Stack)
    | AsyncOp
)


def expressions(op: TileOp) -> list[Expr]:
    return [value for value in vars(op).values() if isinstance(value, Expr)]


@dataclass(slots=True)
class Instruction:
    op: TileOp
    operands: tuple[Tile, ...] = ()
    results: tuple[Tile, ...] = ()
    body: Sequence[Instruction] = ()


def walk(body: Sequence[Instruction]) -> list[Instruction]:
    """The instructions at any depth, each before those of its body."""
    found = []
    for instruction in body:
        found.append(instruction)
        if instruction.body:
            found += walk(instruction.body)
    return found


class Copies(NamedTuple):
    """A launch that runs a kernel several times over. It takes the buffers of each copy, then the scalars."""

    copies: int
    blocks: int
    """The blocks of each copy."""


@dataclass(frozen=True, eq=False)
class TileKernel:
    """It names no value and no address, so kernels that do the same thing have the same `text`."""

    body: list[Instruction]
    written: tuple[bool, ...]
    """Whether the kernel writes each of its buffers."""
    symbols: tuple[Var, ...]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    barrier_buffer: int | None = None
    """The buffer that counts arrivals at grid barriers, if there are any."""
    min_blocks: int | None = None
    """How many blocks must fit on a multiprocessor at a time: PTX's `minnctapersm`."""
    copies: Copies | None = None
    whole_lines: bool = False
    """Whether a load of a vector should bring its whole cache line into L2."""
    tensor_maps: tuple[TensorMap, ...] = ()
    accumulators: int = 0
    """The registers that each thread keeps for warpgroup products."""

    @cached_property
    def operations(self) -> list[TileOp]:
        """Those of its instructions at any depth, in order."""
        return [instruction.op for instruction in walk(self.body)]

    @cached_property
    def text(self) -> str:
        buffers = [f"{'out' if written else 'in'} buffer{index}" for index, written in enumerate(self.written)]
        header = f"kernel({', '.join([*buffers, *map(str, self.symbols)])}) threads={self.threads}"
        spread = f" cluster={self.cluster}" * (self.cluster > 1)
        spread += f" resident={self.min_blocks}" * bool(self.min_blocks)
        spread += f" {self.copies}" * bool(self.copies)
        spread += " whole lines" * self.whole_lines
        spread += f" accumulators={self.accumulators} {self.tensor_maps}" * bool(self.accumulators)
        spread += f" barriers=buffer{self.barrier_buffer}" * (self.barrier_buffer is not None)
        return "\n".join([f"{header} shared memory={self.shared_bytes}{spread}", *_lines(self.body, "  ")])


def _describe(attribute: object) -> str:
    match attribute:
        case Expr():
            return attribute.key
        case Combiner():
            steps = [f"{_describe(op)}{operands}" for op, operands in attribute.steps]
            return f"{{{'; '.join(steps)} -> {attribute.results}}}"
        case ops.Elementwise():
            return attribute.name + ".narrow" * attribute.narrow + f".{dtype_name(attribute.dtype)}"
        case Literal():
            return f"literal {attribute.number!s} 0x{attribute.data[::-1].hex()}"
    text = repr(attribute)
    return f"{text[:-2]})" if text.endswith(",)") else text


@memoised
def _spelled(op: TileOp) -> str:
    if isinstance(op, ops.Elementwise | Literal):
        return _describe(op)
    text = f"{type(op).__name__.lower()}[{', '.join([_describe(attribute) for attribute in vars(op).values()])}]"
    return text.removesuffix("[]")


@memoised
def _tile_type(dtype: DType, dims: tuple[Var, ...]) -> str:
    return f"{dtype_name(dtype)}{list(dims)}"


def _lines(body: Sequence[Instruction], indent: str) -> list[str]:
    lines = []
    for instruction in body:
        line, separator = indent, ""
        for tile in instruction.results:
            line, separator = f"{line}{separator}%{tile.number}: {_tile_type(tile.dtype, tile.dims)}", ", "
        line = f"{line}{separator and ' = '}{_spelled(instruction.op)}"
        for tile in instruction.operands:
            line += f" %{tile.number}"
        lines.append(line)
        if instruction.body:
            lines += _lines(instruction.body, indent + "  ")
    return lines
