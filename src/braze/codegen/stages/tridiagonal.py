"""Reflects a symmetric matrix into a tridiagonal one, in the registers of a block or a cluster.

A step replaces A by A - v wᵀ - w vᵀ, where w comes from A v. Each team publishes its rows of A v, and one team the next
row as it was before the step. From those every team works out w, that row and the next v, so a step has one barrier.
"""

from typing import NamedTuple

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.leaf import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Memory, Tile
from braze.ir import build
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div
from braze.ir.types import I32
from braze.passes.linear_algebra.tridiagonal import VECTOR_WIDTH, Tridiagonalise
from braze.plan.kernels.rows import RowStep
from braze.plan.schedules.schedule import Scope

_NEGLIGIBLE = 1e-28
"""A sum of squares below this may have lost its precision, and is too small to reflect away."""


class _Vector(NamedTuple):
    """Its elements at a thread's columns, and at its rows."""

    across: Tile
    down: Tile


class TridiagonalKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: Tridiagonalise) -> None:
        super().__init__(step, site)
        builder, self.op, (self.matrix,) = self.builder, op, step.node.operands
        n, self.member = self.matrix.shape[1], self.block // op.blocks
        number = self.block % op.blocks * self.threads + self.thread
        self.lane, self.first_row = self.thread % op.team, number // op.team * op.rows
        self.row_register = builder.variable(ir.UNROLLED, op.rows).expr
        vector = builder.variable(ir.UNROLLED, ceil_div(n, op.team * VECTOR_WIDTH)).expr
        self.element = builder.variable(ir.VECTOR, VECTOR_WIDTH).expr
        self.row = self.first_row + self.row_register
        self.column = (vector * op.team + self.lane) * VECTOR_WIDTH + self.element
        self.peer = builder.variable(ir.UNROLLED, op.blocks).expr if op.blocks > 1 else None
        self.length = max(self.row.high, self.column.high) + 1
        buffers = [[self._cleared(), self._cleared()] for _ in range(2)]
        if self.peer:  # a block must have started before others write to it
            site.settings["cluster"] = op.blocks
            builder.issue(ir.Barrier(Scope.CLUSTER))

        first = [self._given(self.row, self.column), self._given(ZERO, self.column), self._given(ZERO, self.row)]
        state = [builder.declare(tile, tile.dims) for tile in first] + self.declare([self.matrix.dtype], ())
        with builder.loop(const(n // 2)) as trip:
            tiles = self.read(state)
            for turn, (products, next_row) in enumerate(buffers):  # so that a step need not wait for the last's reads
                k = trip * 2 + turn
                a, x, beside = self._step(k, tiles[0], _Vector(*tiles[1:3]), products, next_row)
                tiles = [a, *x, builder.call(Fn.SELECT, self._is_at(number, k), beside, tiles[3])]
            self.assign(state, tiles)

        (a, _, _, beside), (rows, besides) = self.read(state), step.writes
        row, column, own = (minimum(at, const(n - 1)) for at in (self.row, self.column, number))
        inside = builder.mask([self.row - (n - 1), self.column - (n - 1)])
        builder.store(ir.Store((self.memory(rows),), (self.member * n + row) * n + column), [a], inside)
        builder.store(
            ir.Store((self.memory(besides),), self.member * n + own), [beside], builder.mask([number - (n - 1)])
        )

    def _cleared(self) -> Memory:
        """Shared memory for a vector. Where the matrix ends, it stays zero."""
        memory = self.site.allocate(self.matrix.dtype, self.length)
        at = self.builder.variable(ir.UNROLLED, ceil_div(self.length, self.threads)).expr * self.threads + self.thread
        zero = self.builder.convert(self.builder.index(ZERO, I32), memory.dtype)
        self.builder.store(ir.Store((memory,), minimum(at, const(self.length - 1))), [zero], self.builder.mask([]))
        return memory._replace(scope=Scope.CLUSTER) if self.peer else memory

    def _given(self, row: Expr, column: Expr) -> Tile:
        last = self.matrix.shape[1] - 1
        point = self.member, minimum(row, const(last)), minimum(column, const(last))
        (tile,) = self.elements([self.matrix], Layout(dict(zip(axis_variables(self.matrix.shape), point))))
        return self.builder.call(Fn.SELECT, self.builder.mask([row - last, column - last]), tile, 0)

    def _is_at(self, index: Expr, k: Expr) -> Tile:
        return self.builder.call(Fn.EQ, self.builder.index(index, I32), self.builder.index(k, I32))

    def _beyond(self, index: Expr, k: Expr, tile: Tile, otherwise: Tile | float = 0) -> Tile:
        is_later = self.builder.call(Fn.LT, self.builder.index(k, I32), self.builder.index(index, I32))
        return self.builder.call(Fn.SELECT, is_later, tile, otherwise)

    def _over_team(self, tile: Tile) -> Tile:
        """The sum along a row."""
        add, dims = Combiner.of(build.combiner(Fn.ADD, tile.dtype)), filter(ir.is_register, self.column.variables)
        return self.builder.fold(add, [tile], dims, [1 << bit for bit in range(self.op.team.bit_length() - 1)])[0]

    def _reflection(self, k: Expr, x: _Vector) -> tuple[_Vector, Tile, Tile]:
        """LAPACK's v, tau and beta."""
        call = self.builder.call
        tail = self._beyond(self.column, k + 1, x.across)
        squares = self._over_team(call(Fn.MUL, tail, tail))
        alpha = self._over_team(call(Fn.SELECT, self._is_at(self.column, k + 1), x.across, 0))
        norm, done = call(Fn.SQRT, call(Fn.FMA, alpha, alpha, squares)), call(Fn.LT, squares, _NEGLIGIBLE)
        beta = call(Fn.SELECT, call(Fn.LT, alpha, 0), norm, call(Fn.NEG, norm))
        tau = call(Fn.SELECT, done, 0, call(Fn.DIV, call(Fn.SUB, beta, alpha), beta))
        factor = call(Fn.SELECT, done, 0, call(Fn.DIV, 1, call(Fn.SUB, alpha, beta)))
        v = (
            self._beyond(at, k + 1, call(Fn.MUL, each, factor), self.builder.convert(self._is_at(at, k + 1), tau.dtype))
            for at, each in zip((self.column, self.row), x)
        )
        return _Vector(*v), tau, call(Fn.SELECT, done, alpha, beta)

    def _publish_row(self, memory: Memory, k: Expr, a: Tile) -> None:
        builder, rows = self.builder, self.op.rows
        with builder.branch(self._is_at(self.first_row, k // rows * rows), uniform=False):
            (chosen,), *others = self.unstack([a], self.row_register)
            for index, (other,) in enumerate(others, 1):
                chosen = builder.call(Fn.SELECT, self._is_at(const(index), k % rows), other, chosen)
            builder.store(ir.Store((memory,), self.column, peer=self.peer), [chosen], builder.mask([]))

    def _publish_products(self, memory: Memory, products: Tile) -> None:
        parts = self.unstack([products], self.row_register)
        vectors = [self.stack(parts[at : at + VECTOR_WIDTH], self.element) for at in range(0, len(parts), VECTOR_WIDTH)]
        vector = self.builder.variable(ir.UNROLLED, len(vectors)).expr
        store = ir.Store((memory,), self.first_row + vector * VECTOR_WIDTH + self.element, peer=self.peer)
        self.builder.store(store, self.stack(vectors, vector), self.builder.mask([self.lane]))

    def _step(self, k: Expr, a: Tile, x: _Vector, products: Memory, next_row: Memory) -> tuple[Tile, _Vector, Tile]:
        """From the matrix and its row k: the next matrix, its row k + 1, and the element beside the diagonal."""
        builder, call = self.builder, self.builder.call
        self._publish_row(next_row, k + 1, a)
        v, tau, beta = self._reflection(k, x)
        own = self._beyond(self.row, k, call(Fn.MUL, self._over_team(call(Fn.MUL, a, v.across)), tau))
        self._publish_products(products, own)

        p, first = (builder.current(products, at) for at in (self.column, minimum(k + 1, const(self.length - 1))))
        old = _Vector(builder.current(next_row, self.column), builder.current(next_row, self.row))
        shift = call(Fn.MUL, self._over_team(call(Fn.MUL, p, v.across)), call(Fn.MUL, tau, -0.5))
        w, first = (
            _Vector(call(Fn.FMA, shift, v.across, p), call(Fn.FMA, shift, v.down, own)),
            call(Fn.ADD, shift, first),
        )

        def less(total: Tile, left: Tile, right: Tile) -> Tile:
            return call(Fn.FMA, call(Fn.NEG, left), right, total)

        # The row gets the same bits in both places, since v is one there.
        x = _Vector(*(call(Fn.SUB, less(each, first, own_v), own_w) for each, own_v, own_w in zip(old, v, w)))
        return less(less(a, w.down, v.across), v.down, w.across), x, beta
