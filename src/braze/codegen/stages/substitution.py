"""Solves for a few rows at a time. Those rows of the triangle pass through shared memory, and each thread reads its
earlier unknowns back from the result.
"""

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Tile
from braze.ir.expr import Expr, const, linearise, minimum
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div, round_up
from braze.passes.linear_algebra.substitution import Substitute
from braze.plan.kernels.rows import RowStep

_ROWS, _TERMS, _VECTOR_BYTES = 16, 8, 16
_IN_FLIGHT = 8


class SubstitutionKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: Substitute) -> None:
        super().__init__(step, site)
        builder, (self.a, b), (self.result,) = self.builder, step.node.operands, step.writes
        count, order, sides = b.shape
        tiles, self.width = self.blocks // count, round_up(order, _ROWS)
        self.member, self.row = self.block // tiles, builder.variable(ir.UNROLLED, _ROWS).expr
        self.side = (self.block % tiles * op.held + builder.variable(ir.UNROLLED, op.held).expr) * self.threads
        self.side += self.thread
        self.panel = site.allocate(b.dtype, _ROWS * self.width)
        with builder.loop(const(self.width // _ROWS)) as turn:
            first = turn * _ROWS
            (given,) = self.elements([b], self._layout(b, first + self.row, self.side))
            self._stage(first)
            x = self._solved(self._less_known(given, turn), first, op.unit)
            mask = builder.mask([first + self.row - (order - 1), self.side - (sides - 1)])
            builder.store(ir.Store((self.memory(self.result),), self._place(first + self.row)), [x], mask)

    def _layout(self, value: Value, row: Expr, column: Expr) -> Layout:
        point = zip(axis_variables(value.shape), (self.member, row, column))
        return Layout({axis: minimum(at, const(axis.high)) for axis, at in point})

    def _place(self, row: Expr) -> Expr:
        return linearise(list(self._layout(self.result, row, self.side).coordinates.values()), self.result.shape)

    def _stage(self, first: Expr) -> None:
        """Puts the negated rows in shared memory."""
        builder, size = self.builder, _ROWS * self.width
        with builder.step(), builder.loop(const(ceil_div(size, self.threads * _IN_FLIGHT))) as turn:
            place = (turn * _IN_FLIGHT + builder.variable(ir.UNROLLED, _IN_FLIGHT).expr) * self.threads + self.thread
            at = minimum(place, const(size - 1))
            (tile,) = self.elements([self.a], self._layout(self.a, first + at // self.width, at % self.width))
            builder.store(ir.Store((self.panel,), at), [builder.call(Fn.NEG, tile)], builder.mask([place - (size - 1)]))

    def _less_known(self, given: Tile, turn: Expr) -> Tile:
        builder, length = self.builder, _VECTOR_BYTES // given.dtype.itemsize
        if not turn.high:
            return given
        rest = builder.declare(given, filter(ir.is_register, (self.row + self.side).variables))
        with builder.loop(turn * (_ROWS // _TERMS)) as iteration:
            within = builder.variable(ir.UNROLLED, _TERMS // length).expr * length
            within += builder.variable(ir.VECTOR, length).expr
            term = iteration * _TERMS + within
            known = builder.current(self.memory(self.result), self._place(term))
            factors = builder.current(self.panel, self.row * self.width + term)
            builder.assign(rest, builder.contract(factors, known, builder.read(rest), within.variables))
        return builder.read(rest)

    def _solved(self, rest: Tile, first: Expr, unit: bool) -> Tile:
        builder, x = self.builder, list[Tile]()
        for row, (total,) in enumerate(self.unstack([rest], self.row)):
            factors = self._factors(first + row * self.width, row + 1)
            for factor, known in zip(factors, x):
                total = builder.call(Fn.FMA, factor, known, total)
            x.append(total if unit else builder.call(Fn.DIV, total, builder.call(Fn.NEG, factors[row])))
        return self.stack([[each] for each in x], self.row)[0]

    def _factors(self, start: Expr, count: int) -> list[Tile]:
        """Loads at least `count` neighbouring elements from shared memory."""
        length = _VECTOR_BYTES // self.panel.dtype.itemsize
        element = self.builder.variable(ir.VECTOR, length).expr
        vectors = (self.builder.current(self.panel, start + at + element) for at in range(0, count, length))
        return [each for vector in vectors for (each,) in self.unstack([vector], element)]
