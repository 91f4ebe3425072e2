"""A kernel is a tree. Sequences, loops and branches are its inner nodes, and stages are its leaves.

Each leaf says which threads run it, as expressions of the kernel's block and thread, and has a *home* for each value
that it loads or stores. So the parts of one kernel can work at different scopes. This one copies a matrix to shared
memory with all the threads of a block, and then gives each warp one slice of a loop:

    kernel of 64 blocks of 128 threads
      map by (0, thread): f32[32,32] in buffer 1, f32[32,32] in shared +512
      repeat 100 times
        reduce by (0, thread % 32): f32[32,32] in shared +512, f32[32] in shared +0, f32[32] in shared +128
        ...

The tree holds no barrier. Those are derived from the scopes of the homes, once it has become tile IR.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from braze.ir.expr import ZERO, Expr, Var
from braze.ir.graph import Graph, Value
from braze.ir.types import TensorType
from braze.plan.fusion.partials import placeholder
from braze.plan.fusion.partition import copy_stage
from braze.plan.fusion.region import Region
from braze.plan.schedules.schedule import Scope
from braze.plan.steps import KernelStep, TiledStep

POSITION = Var("at", 1 << 62)
"""Stands for a position in a value, in the expression that says where that element lies."""


class Home(NamedTuple):
    """Where a value lies, as one thread sees it."""

    space: Literal["buffer", "shared", "private"]
    number: int = 0
    """Which of the kernel's buffers, or of the thread's private arrays."""
    offset: int = 0
    size: int = 0
    scope: Scope = Scope.THREAD
    """The threads that may touch what one of them writes here."""
    position: Expr | None = None
    """The place of the element at `POSITION`, unless it is that."""
    shift: Expr = ZERO
    """The bytes by which this thread's team has its own copy further on."""
    excesses: tuple[Expr, ...] = ()
    """A thread for which one of these is positive must not write here."""
    is_contended: bool = False
    """Whether other blocks update the same elements, so that a scatter needs atomics."""

    def __str__(self) -> str:
        return f"shared +{self.offset}" if self.space == "shared" else f"{self.space} {self.number}"


class Leaf(NamedTuple):
    """A region, or a stage that brings its own tiling, such as a sort."""

    step: KernelStep | TiledStep
    homes: dict[Value, Home]
    block: Expr
    """The number of this block among those that run the leaf."""
    thread: Expr
    """The number of this thread in that block. The leaf may need fewer blocks or threads than it is given."""
    loads_early: bool = False
    """Whether its first loads start before the leaves that precede it, which therefore must not write those."""
    takes_any_length: bool = False
    """Whether its outermost extent may be an argument, so that other lengths share the code."""


class Collective(NamedTuple):
    """Combines some small values over all the teams of the kernel."""

    combiner: Graph
    types: Sequence[TensorType]
    operands: Sequence[Home]
    """The values, and then their identities."""
    results: Sequence[Home]
    parts: Sequence[Home]
    """Where each block leaves its part of each result, if there are several blocks."""
    excesses: tuple[Expr, ...]
    """A thread for which one of these is positive adds nothing."""


class Let(NamedTuple):
    """Stores an index as an int32."""

    home: Home
    value: Expr


class Repeat(NamedTuple):
    iterations: int
    body: Body


class While(NamedTuple):
    """Runs `test`, and then `body` and all of it again, as long as `flag` is true and no excess is positive."""

    test: Body
    flag: Home
    excesses: tuple[Expr, ...]
    body: Body


class Switch(NamedTuple):
    """Runs the branch with the number at `choice`, or the last if there is none with that number."""

    choice: Home
    branches: Sequence[Body]


class Part(NamedTuple):
    """Runs `body` in the blocks for which no excess is positive."""

    excesses: tuple[Expr, ...]
    body: Body


Node = Leaf | Collective | Let | Repeat | While | Switch | Part
Body = Sequence[Node]


@dataclass(frozen=True)
class Kernel:
    body: Body
    blocks: int
    threads: int
    shared_bytes: int = 0
    """What the homes take. Leaves may use more."""
    cluster: int = 1
    arrivals: int | None = None
    """The buffer that counts arrivals at grid barriers, if there are any."""
    min_blocks: int | None = None
    """How many blocks a multiprocessor must hold at a time, if `ptxas` is not to choose."""
    title: tuple[str, ...] = ()
    """The words that start its name, unless those of its stages do."""

    def __str__(self) -> str:
        return "\n".join([f"kernel of {self.blocks} blocks of {self.threads} threads", *_lines(self.body, "  ")])


def copy_region(type: TensorType) -> tuple[Region, Value, Value]:
    """A region that copies an array, with its source and its destination."""
    source, destination = placeholder(type), placeholder(type)
    return Region([copy_stage(source, destination)]), source, destination


def _bodies(node: Node) -> list[tuple[str, Body]]:
    match node:
        case Repeat(iterations, body):
            return [(f"repeat {iterations} times", body)]
        case While(test, flag, _, body):
            return [("test", test), (f"while {flag}", body)]
        case Switch(choice, branches):
            return [(f"if {choice} is {number}", branch) for number, branch in enumerate(branches)]
        case Part(excesses, body):
            return [(f"in blocks where {', '.join(f'{excess} <= 0' for excess in excesses)}", body)]
    return []


def leaves_of(body: Body) -> Iterator[Leaf]:
    for node in body:
        if isinstance(node, Leaf):
            yield node
        for _, inner in _bodies(node):
            yield from leaves_of(inner)


def _lines(body: Body, indent: str) -> Iterator[str]:
    for node in body:
        if isinstance(node, Leaf):
            kinds = dict.fromkeys(stage.kind for stage in node.step.stages)
            homes = ", ".join(f"{value.type} in {home}" for value, home in node.homes.items())
            yield f"{indent}{', '.join(kinds)} by ({node.block}, {node.thread}): {homes}"
        elif isinstance(node, Let):
            yield f"{indent}{node.home} = {node.value}"
        elif isinstance(node, Collective):
            yield f"{indent}{', '.join(map(str, node.results))} = all-reduce {', '.join(map(str, node.operands))}"
        for title, inner in _bodies(node):
            yield indent + title
            yield from _lines(inner, indent + "  ")
