"""The steps of the factorisations that keep their matrix in registers."""

import math
from collections.abc import Sequence

from braze.codegen.stages.register_matrix import RegisterMatrix
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.types import I32
from braze.passes.linear_algebra.in_registers import VECTOR_WIDTH, InRegisters
from braze.plan.kernels.rows import RowStep

_NEGLIGIBLE = 1e-28
"""Beside one, a sum of squares below this may have lost its precision, and is too small to reflect away."""

Step = tuple[list[Tile], list[Tile]]


class _Cholesky(RegisterMatrix):
    def shared_memory(self) -> list[Memory]:
        return [self.shared_vector()]

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> Step:
        call, (a,), (memory,) = self.builder.call, state, memories
        with self.holders(k):
            self.publish(k, memory, self.line_of(k, a))
        column, row, pivot = (self.builder.current(memory, at) for at in (self.place, self.line, k))
        factors = call(Fn.DIV, row, call(Fn.SELECT, call(Fn.LT, 0, pivot), pivot, math.nan))
        return [self.less_product(a, self.beyond(self.line, k, factors), self.beyond(self.place, k, column))], []


class _Lu(RegisterMatrix):
    """No row moves until it is stored. The state has the place that the exchanges so far have given each."""

    def shared_memory(self) -> list[Memory]:
        return [self.shared_vector(), self.shared(I32)]

    def first_state(self) -> list[Tile]:
        return [*super().first_state(), self.integer(self.place)]

    def last_place(self, *state: Tile) -> Expr:
        return self.builder.lookup(state[1], self.matrix.shape[2])

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> Step:
        call, (a, places), step = self.builder.call, state, self.integer(k)
        with self.holders(k):
            column = self.line_of(k, a)
            sizes = call(Fn.SELECT, call(Fn.EQ, column, column), call(Fn.ABS, column), math.inf)
            is_open = self.builder.mask([self.place - (self.matrix.shape[2] - 1)], call(Fn.LE, step, places))
            sizes = call(Fn.SELECT, is_open, sizes, -1)
            is_largest = call(Fn.EQ, sizes, self.along_line(Fn.MAX, sizes))
            chosen = self.along_line(Fn.MIN, call(Fn.SELECT, is_largest, places, self.place.high))
            pivot = self.the_one(call(Fn.EQ, places, chosen), column)
            self.publish(k, memories[0], call(Fn.SELECT, call(Fn.EQ, pivot, 0), column, call(Fn.DIV, column, pivot)))
            self.publish(k, memories[1], chosen)
        multipliers, chosen = self.builder.current(memories[0], self.place), self.builder.current(memories[1], ZERO)
        is_pivot = call(Fn.EQ, places, chosen)
        places = call(Fn.SELECT, is_pivot, step, call(Fn.SELECT, call(Fn.EQ, places, step), chosen, places))
        changes = call(Fn.AND, call(Fn.LT, step, places), call(Fn.LT, step, self.integer(self.line)))
        changed = self.less_product(a, self.the_one(is_pivot, a), multipliers)
        return [call(Fn.SELECT, changes, changed, a), places], [chosen]


class _Product(RegisterMatrix):
    """Multiplies each line by given Householder reflections."""

    @property
    def steps(self) -> int:
        return self.step.node.operands[1].shape[1]

    def shared_memory(self) -> list[Memory]:
        return []

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> Step:
        (a,), v, tau = state, self.given(k, self.place, 1), self.given(k, ZERO, 2)
        return [self.less_product(a, self.builder.call(Fn.MUL, tau, self.dot(a, v)), v)], []


class _Reflections(RegisterMatrix):
    def reflection(self, alpha: Tile, norm: Tile, is_done: Tile) -> tuple[Tile, Tile, Tile]:
        """LAPACK's beta and tau, and what divides the tail to give v."""
        call = self.builder.call
        beta = call(Fn.SELECT, call(Fn.LT, alpha, 0), norm, call(Fn.NEG, norm))
        tau = call(Fn.DIV, call(Fn.SUB, beta, alpha), beta)
        beta, divisor = call(Fn.SELECT, is_done, alpha, beta), call(Fn.SELECT, is_done, 1, call(Fn.SUB, alpha, beta))
        return beta, call(Fn.SELECT, is_done, 0, tau), divisor

    def from_one_on(self, index: Expr, k: Expr, tail: Tile) -> Tile:
        """Zeros, then one at k, then the tail."""
        return self.beyond(index, k, tail, self.builder.convert(self.equal(index, k), tail.dtype))


class _Qr(_Reflections):
    def shared_memory(self) -> list[Memory]:
        return [self.shared_vector(), self.shared(self.matrix.dtype), self.shared(self.matrix.dtype)]

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> Step:
        call, (a,) = self.builder.call, state
        with self.holders(k):
            column = self.line_of(k, a)
            tail, alpha = self.beyond(self.place, k, column), self.the_one(self.equal(self.place, k), column)
            largest = self.along_line(Fn.MAX, call(Fn.ABS, tail))
            scale = call(Fn.MAX, largest, call(Fn.ABS, alpha))  # keeps the squares in range
            first, rest = call(Fn.DIV, alpha, scale), call(Fn.DIV, tail, scale)
            norm = call(Fn.MUL, scale, call(Fn.SQRT, call(Fn.FMA, first, first, self.dot(rest, rest))))
            beta, tau, divisor = self.reflection(alpha, norm, call(Fn.EQ, largest, 0))
            v = self.from_one_on(self.place, k, call(Fn.DIV, tail, divisor))
            for pair in zip(memories, (v, tau, beta)):
                self.publish(k, *pair)
        v, tau, beta = map(self.builder.current, memories, (self.place, ZERO, ZERO))
        return [self.beyond(self.line, k, self.less_product(a, call(Fn.MUL, tau, self.dot(a, v)), v), a)], [beta]


class _Tridiagonal(_Reflections):
    """A step replaces A by A - v wᵀ - w vᵀ, where w comes from A v. Each team publishes its rows of A v, and one the
    next row as it was before the step. From those, every team works out w, that row and the next v.

    A thread has each vector twice: at its places, and at its lines. So the state has row k after the matrix.
    """

    def shared_memory(self) -> list[Memory]:
        return [self.shared_vector(), self.shared_vector()]

    def first_state(self) -> list[Tile]:
        return [*super().first_state(), self.given(ZERO, self.place), self.given(ZERO, self.line)]

    def _publish_products(self, memory: Memory, products: Tile) -> None:
        parts = self.unstack([products], self.line_register)
        vectors = [self.stack(parts[at : at + VECTOR_WIDTH], self.element) for at in range(0, len(parts), VECTOR_WIDTH)]
        vector = self.builder.variable(ir.UNROLLED, len(vectors)).expr
        store = ir.Store((memory,), self.first_line + vector * VECTOR_WIDTH + self.element, peer=self.peer)
        self.builder.store(store, self.stack(vectors, vector), self.builder.mask([self.lane]))

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> Step:
        builder, call, (a, *x), (products, next_row) = self.builder, self.builder.call, state, memories
        with self.holders(k + 1):
            self.publish(k + 1, next_row, self.line_of(k + 1, a))
        tail, alpha = self.beyond(self.place, k + 1, x[0]), self.the_one(self.equal(self.place, k + 1), x[0])
        squares, both = self.dot(tail, tail), (self.place, self.line)
        norm = call(Fn.SQRT, call(Fn.FMA, alpha, alpha, squares))
        beta, tau, divisor = self.reflection(alpha, norm, call(Fn.LT, squares, _NEGLIGIBLE))
        v = [self.from_one_on(at, k + 1, call(Fn.MUL, each, call(Fn.DIV, 1, divisor))) for at, each in zip(both, x)]
        own = self.beyond(self.line, k, call(Fn.MUL, self.dot(a, v[0]), tau))
        self._publish_products(products, own)

        p, first = (builder.current(products, at) for at in (self.place, minimum(k + 1, const(self.line.high))))
        old = [builder.current(next_row, at) for at in both]
        shift = call(Fn.MUL, self.dot(p, v[0]), call(Fn.MUL, tau, -0.5))
        w, first = [call(Fn.FMA, shift, *pair) for pair in zip(v, (p, own))], call(Fn.ADD, shift, first)
        # The row gets the same bits here as in the matrix, since v is one there.
        x = [call(Fn.SUB, self.less_product(row, first, own_v), own_w) for row, own_v, own_w in zip(old, v, w)]
        return [self.less_product(self.less_product(a, w[1], v[0]), v[1], w[0]), *x], [beta]


_KERNELS = {"potrf": _Cholesky, "getrf": _Lu, "geqrf": _Qr, "ormqr": _Product, "sytrd": _Tridiagonal}


def emit_factorisation(step: RowStep, site: Site, op: InRegisters) -> None:
    _KERNELS[op.routine](step, site, op)
