"""Transforms lines by Stockham's method. In each pass a thread does small transforms in its registers, and between
passes the elements change threads through shared memory.
"""

from __future__ import annotations

import cmath
import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Tile
from braze.ir.expr import Expr, const, linearise, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div
from braze.passes.linear_algebra.fourier import TransformLines
from braze.plan.kernels.rows import RowStep
from braze.runtime.target import WARP

_MOST_PADDING = 16


@dataclass(frozen=True)
class _Complex:
    builder: TileBuilder
    real: Tile
    imag: Tile

    def _of(self, fn: Fn, real: Sequence[Tile | float], imag: Sequence[Tile | float]) -> _Complex:
        return _Complex(self.builder, self.builder.call(fn, *real), self.builder.call(fn, *imag))

    def __add__(self, other: _Complex) -> _Complex:
        return self._of(Fn.ADD, (self.real, other.real), (self.imag, other.imag))

    def __sub__(self, other: _Complex) -> _Complex:
        return self._of(Fn.SUB, (self.real, other.real), (self.imag, other.imag))

    @property
    def clockwise(self) -> _Complex:
        """Times -i."""
        return _Complex(self.builder, self.imag, self.builder.call(Fn.NEG, self.real))

    def scaled(self, factor: Tile | float, addend: _Complex | None = None) -> _Complex:
        if addend is None:
            return self._of(Fn.MUL, (self.real, factor), (self.imag, factor))
        return self._of(Fn.FMA, (self.real, factor, addend.real), (self.imag, factor, addend.imag))

    def times(self, real: Tile | float, imag: Tile | float) -> _Complex:
        return self.scaled(real, _Complex(self.builder, self.builder.call(Fn.NEG, self.imag), self.real).scaled(imag))

    def turned(self, steps: int, period: int) -> _Complex:
        """Times exp(-2πi steps / period)."""
        if 4 * steps % period == 0:
            return self.clockwise.turned(4 * steps - period, 4 * period) if steps % period else self
        root = cmath.rect(1, -2 * math.pi * steps / period)
        return self.times(root.real, root.imag)


def _transform(x: Sequence[_Complex]) -> list[_Complex]:
    """The Fourier transform of a few elements, written out by Cooley and Tukey's method."""
    n = len(x)
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    factor = next((factor for factor in (4, 2, 3) if n % factor == 0 and factor < n), None)
    if not factor:
        return _transform_of_odd_prime(x)
    inner = [_transform(x[first::factor]) for first in range(factor)]
    outer = [_transform([each[k].turned(j * k, n) for j, each in enumerate(inner)]) for k in range(n // factor)]
    return [each[j] for j in range(factor) for each in outer]


def _transform_of_odd_prime(x: Sequence[_Complex]) -> list[_Complex]:
    """Opposite frequencies share their sums of cosines and of sines."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    found = {0: sum((x[j] + x[n - j] for j in half), x[0])}
    for k in half:
        even, odd = x[0], None
        for j in half:
            even = (x[j] + x[n - j]).scaled(math.cos(2 * math.pi * j * k / n), even)
            odd = (x[j] - x[n - j]).scaled(math.sin(2 * math.pi * j * k / n), odd)
        assert odd
        found[k], found[n - k] = even + odd.clockwise, even - odd.clockwise
    return [found[k] for k in range(n)]


@dataclass(frozen=True)
class _Pass:
    radix: int
    count: int
    """The number of small transforms in a line."""
    span: int
    """The length of the transforms that earlier passes have done."""
    number: Expr
    """The index of the small transform that a register belongs to."""
    excess: Expr
    register: Expr
    """Runs along a small transform."""

    @property
    def place(self) -> Expr:
        """In the line, of what the pass takes, and of what the last one gives."""
        return self.number + self.register * self.count


class FourierKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: TransformLines) -> None:
        *operands, self.twiddles = step.node.operands
        before, self.length, after = operands[0].shape
        self.lines, self.team, self.is_across = op.lines, self.length // op.radices[0], after > 1
        super().__init__(step, site)
        self.line, self.member = self._digits(self.thread)
        self.each = self.blocks // len(step.writes)
        line = self.block % self.each * op.lines + self.line
        excess, line = line - (before * after - 1), minimum(line, const(before * after - 1))
        passes = [self._pass(radix, math.prod(op.radices[:index])) for index, radix in enumerate(op.radices)]

        point = line // after, passes[0].place, line % after
        tiles = self._given(operands, Layout.at(operands[0].shape, *point), passes[0])
        order = -1 if op.inverse else 1  # exchanging the parts before and after inverts a transform
        tiles, offset = self._transformed(tiles[::order], passes[0], 0), 0
        for old, new in itertools.pairwise(passes):
            offset += old.radix * old.span
            tiles = self._transformed(self._exchanged(tiles, old, new), new, offset)

        last, part = passes[-1], self.builder.variable(ir.UNROLLED if op.planar else ir.VECTOR, op.parts).expr
        (tile,) = self.stack([[each] for each in tiles[::order]], part)
        place = [last.place, minimum(line % after, const(op.width - 1))]
        position = linearise([line // after, *([part, *place] if op.planar else [*place, part])], step.writes[0].shape)
        mask = self.builder.mask([excess, last.excess, last.place - (op.kept - 1), line % after - (op.width - 1)])
        for number, result in enumerate(step.writes):
            with self._only_for(number):
                self.builder.store(ir.Store((self.memory(result),), position), [tile], mask)

    def _only_for(self, number: int) -> AbstractContextManager[None]:
        """A branch for the blocks of one result."""
        if self.each == self.blocks:
            return nullcontext()
        own = self.block // self.each
        return self.builder.branch(self.builder.mask([own - number, number - own]), uniform=True)

    def _given(self, operands: Sequence[Value], layout: Layout, first: _Pass) -> list[Tile]:
        if len(operands) == 2:
            return self.elements(operands, layout)
        declared = self.declare([operands[0].dtype] * 2, [*filter(ir.is_register, first.place.variables)])
        for number in range(len(operands) // 2):
            with self._only_for(number):
                self.assign(declared, self.elements(operands[2 * number : 2 * number + 2], layout))
        return self.read(declared)

    def _digits(self, thread: Any) -> tuple[Any, Any]:
        """A thread's line, and its place among those that share the line."""
        if self.is_across:
            return thread % self.lines, thread // self.lines
        return thread // self.team, thread % self.team

    def _pass(self, radix: int, span: int) -> _Pass:
        count = self.length // radix
        number = self.member + self.builder.variable(ir.UNROLLED, ceil_div(count, self.team)).expr * self.team
        register = self.builder.variable(ir.UNROLLED, radix).expr
        return _Pass(radix, count, span, minimum(number, const(count - 1)), number - (count - 1), register)

    def _transformed(self, tiles: Sequence[Tile], current: _Pass, offset: int) -> list[Tile]:
        """`offset` is that of the pass's twiddles."""
        elements = [_Complex(self.builder, *parts) for parts in self.unstack(tiles, current.register)]
        for index in range(1, current.radix if current.span > 1 else 1):
            part = self.builder.variable(ir.VECTOR, 2).expr
            point = current.number % current.span + (offset + index * current.span), part
            twiddle = self.elements([self.twiddles], Layout.at(self.twiddles.shape, *point))
            (real,), (imag,) = self.unstack(twiddle, part)
            elements[index] = elements[index].times(real, imag)
        return self.stack([[each.real, each.imag] for each in _transform(elements)], current.register)

    def _exchanged(self, tiles: Sequence[Tile], old: _Pass, new: _Pass) -> Sequence[Tile]:
        """Shared memory has a row for each register of the old pass, padded so that threads meet in few banks."""

        def position(line: Any, register: Any, number: Any, row_gap: Any, line_gap: Any) -> Any:
            within = register * (old.count + row_gap) + number
            if self.is_across:
                return within * self.lines + line
            return within + line * (old.radix * (old.count + row_gap) + line_gap)

        def origin(number: Any) -> tuple[Any, Any]:
            """The old register and number of the first element of a new small transform."""
            return number // old.span % old.radix, number // new.span * old.span + number % old.span

        def conflicts(gaps: tuple[int, int]) -> int:
            banks = WARP * 4 // tiles[0].dtype.itemsize
            line, member = self._digits(np.arange(min(banks, self.threads)))
            accesses = position(line, 0, member, *gaps), position(line, *origin(member), *gaps)
            return sum(int(np.bincount(each % banks).max()) for each in accesses)

        row_gaps = range(min(_MOST_PADDING, old.count // 2) + 1)
        line_gaps = range(min(_MOST_PADDING, self.length // 4) + 1 if self.team < WARP and not self.is_across else 1)
        gaps = min(itertools.product(row_gaps, line_gaps), key=conflicts)
        register, number = origin(new.number)
        source = position(self.line, old.register, old.number, *gaps)
        target = position(self.line, register, number + new.register * (new.count // old.radix), *gaps)
        return self.builder.exchange(tiles, self.builder.mask([old.excess]), source, target)
