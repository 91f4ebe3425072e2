"""A kernel that keeps a matrix in registers through the steps of a factorisation.

A team of threads shares a few lines. Vectors pass between teams through shared memory, of which each block of a cluster
has a copy. Steps take turns with two sets of it, so that each needs one barrier.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Memory, Tile
from braze.ir import build
from braze.ir.expr import ZERO, Expr, const, linearise, minimum
from braze.ir.functions import Fn
from braze.ir.sizes import ceil_div
from braze.ir.types import I32, DType
from braze.passes.linear_algebra.in_registers import VECTOR_WIDTH, InRegisters
from braze.plan.kernels.rows import RowStep
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import WARP


class RegisterMatrix(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: InRegisters) -> None:
        super().__init__(step, site)
        builder, self.op, self.matrix = self.builder, op, step.node.operands[0]
        length, steps = self.matrix.shape[2], self.steps
        self.member, self.number = self.block // op.blocks, self.block % op.blocks * self.threads + self.thread
        self.lane, self.first_line = self.thread % op.team, self.number // op.team * op.lines
        self.line_register = builder.variable(ir.UNROLLED, op.lines).expr
        vector = builder.variable(ir.UNROLLED, ceil_div(length, op.team * VECTOR_WIDTH)).expr
        self.element = builder.variable(ir.VECTOR, VECTOR_WIDTH).expr
        self.line = self.first_line + self.line_register
        self.place = (vector * op.team + self.lane) * VECTOR_WIDTH + self.element
        """The position along a line of each element that this thread holds."""
        self.peer = builder.variable(ir.UNROLLED, op.blocks).expr if op.blocks > 1 else None
        shared = [self.shared_memory(), self.shared_memory()]
        if self.peer and shared[0]:  # others may write to a block's memory only once it has cleared that
            site.settings["cluster"] = op.blocks
            builder.issue(ir.Barrier(Scope.CLUSTER))

        state = [builder.declare(tile, tile.dims) for tile in self.first_state()]
        numbers = self.declare([result.dtype for result in step.writes[1:]], ())

        def take(k: Expr, memories: Sequence[Memory]) -> None:
            tiles, found = self.take_step(k, memories, *self.read(state))
            self.assign(
                [*state, *numbers], tiles + builder.select(self.equal(self.number, k), found, self.read(numbers))
            )

        with builder.loop(const(steps // 2)) as iteration:
            for turn, memories in enumerate(shared):
                take(iteration * 2 + turn, memories)
        if steps % 2:
            take(const(steps - 1), shared[0])
        self._store(self.read(state), self.read(numbers), steps)

    @property
    def steps(self) -> int:
        return min(self.matrix.shape[1:])

    def shared_memory(self) -> list[Memory]:
        """What one step uses."""
        raise NotImplementedError

    def first_state(self) -> list[Tile]:
        """The matrix comes first."""
        return [self.given(self.line, self.place)]

    def take_step(self, k: Expr, memories: Sequence[Memory], *state: Tile) -> tuple[list[Tile], list[Tile]]:
        """The next state, and the step's numbers."""
        raise NotImplementedError

    def last_place(self, *state: Tile) -> Expr:
        """Where along its line each element is stored."""
        return minimum(self.place, const(self.matrix.shape[2] - 1))

    def _store(self, state: Sequence[Tile], numbers: Sequence[Tile], steps: int) -> None:
        builder, (matrix, *others), (_, lines, length) = self.builder, self.step.writes, self.matrix.shape
        position = linearise([self.member, minimum(self.line, const(lines - 1)), self.last_place(*state)], matrix.shape)
        inside = builder.mask([self.line - (lines - 1), self.place - (length - 1)])
        builder.store(ir.Store((self.memory(matrix),), position), state[:1], inside)
        for result, tile in zip(others, numbers):
            position = self.member * steps + minimum(self.number, const(steps - 1))
            builder.store(ir.Store((self.memory(result),), position), [tile], builder.mask([self.number - (steps - 1)]))

    def shared(self, dtype: DType, count: int = 1) -> Memory:
        return self.site.allocate(dtype, count)._replace(scope=Scope.CLUSTER if self.peer else Scope.BLOCK)

    def shared_vector(self) -> Memory:
        """It starts as zeros, which stay where the matrix ends."""
        builder, count = self.builder, max(self.line.high, self.place.high) + 1
        memory = self.shared(self.matrix.dtype, count)
        at = builder.variable(ir.UNROLLED, ceil_div(count, self.threads)).expr * self.threads + self.thread
        zero = builder.zero(memory.dtype)
        builder.store(ir.Store((memory,), minimum(at, const(count - 1))), [zero], builder.mask([at - (count - 1)]))
        return memory

    def given(self, line: Expr, place: Expr, operand: int = 0) -> Tile:
        """Zeros continue the matrix."""
        _, lines, length = (matrix := self.step.node.operands[operand]).shape
        point = self.member, minimum(line, const(lines - 1)), minimum(place, const(length - 1))
        (tile,) = self.elements([matrix], Layout.at(matrix.shape, *point))
        return self.builder.call(Fn.SELECT, self.builder.mask([line - (lines - 1), place - (length - 1)]), tile, 0)

    def integer(self, index: Expr) -> Tile:
        return self.builder.index(index, I32)

    def equal(self, index: Expr, k: Expr) -> Tile:
        return self.builder.call(Fn.EQ, self.integer(index), self.integer(k))

    def beyond(self, index: Expr, k: Expr, tile: Tile, otherwise: Tile | float = 0) -> Tile:
        """`tile` where the index is above k."""
        call = self.builder.call
        return call(Fn.SELECT, call(Fn.LT, self.integer(k), self.integer(index)), tile, otherwise)

    def less_product(self, total: Tile, left: Tile, right: Tile) -> Tile:
        return self.builder.call(Fn.FMA, self.builder.call(Fn.NEG, left), right, total)

    def along_line(self, fn: Fn, tile: Tile) -> Tile:
        """Reduces, for the whole team."""
        dims = filter(set(tile.dims).__contains__, self.place.variables)
        masks = [1 << bit for bit in range(self.op.team.bit_length() - 1)]
        return self.builder.fold(Combiner.of(build.combiner(fn, tile.dtype)), [tile], dims, masks)[0]

    def dot(self, left: Tile, right: Tile) -> Tile:
        zero = self.builder.zero(left.dtype)
        return self.along_line(Fn.ADD, self.builder.contract(left, right, zero, self.place.variables))

    def the_one(self, is_it: Tile, tile: Tile) -> Tile:
        """The element of each line where the condition holds."""
        return self.along_line(Fn.ADD, self.builder.call(Fn.SELECT, is_it, tile, -0.0))

    def holders(self, k: Expr) -> AbstractContextManager[None]:
        """A branch for the warp that holds line k."""
        lines_a_warp = WARP // self.op.team * self.op.lines
        return self.builder.branch(self.equal(self.number // WARP, k // lines_a_warp), uniform=False)

    def line_of(self, k: Expr, matrix: Tile) -> Tile:
        """Line k, in the team that holds it."""
        (chosen,), *others = self.unstack([matrix], self.line_register)
        for index, (other,) in enumerate(others, 1):
            chosen = self.builder.call(Fn.SELECT, self.equal(const(index), k % self.op.lines), other, chosen)
        return chosen

    def publish(self, k: Expr, memory: Memory, tile: Tile) -> None:
        """The team that holds line k writes a vector or a number for all."""
        holds = self.equal(self.number // self.op.team, k // self.op.lines)
        mask = self.builder.mask([] if tile.dims else [self.lane], holds)
        self.builder.store(ir.Store((memory,), self.place if tile.dims else ZERO, peer=self.peer), [tile], mask)
