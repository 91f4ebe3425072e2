"""A pass over a product. Each warp multiplies its rows by a few columns at a time, maps those, and consumes them."""

from contextlib import nullcontext

from braze.codegen.chains.consumers import CONSUMERS
from braze.codegen.chains.fragments import Run, Staged, as_terms, layout_of, load_operand
from braze.codegen.chains.frame import ChainFrame, Turn
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Tile
from braze.ir import ops
from braze.ir.expr import ZERO, Expr, const, minimum
from braze.ir.graph import Value
from braze.ir.sizes import ceil_div
from braze.passes.patterns import reachable
from braze.plan.chains.ops import QUAD, ChainPass, depth_vectors, load_width
from braze.plan.kernels.rows import RowStep


class ChainKernel(ChainFrame):
    def __init__(self, step: RowStep, site: Site, op: ChainPass) -> None:
        super().__init__(step, site, op)
        builder, (left, right, *_), self.map = self.builder, step.node.operands, op.consumers.map
        self.sides = step.node.operands[2 : len(self.map.parameters)]
        self.vector = builder.variable(ir.UNROLLED, depth_vectors(left.shape[2], left.dtype))
        self.term = builder.variable(ir.VECTOR, load_width(left.dtype))
        terms = Run((self.vector.expr * QUAD + self.thread % QUAD) * self.term.extent, self.term)
        loaded = load_operand(self, left, self.batch, Run(self.row, builder.variable(ir.VECTOR, 1)), terms)
        self.right = Staged(self, right, op.tiling.staged, self.vector.extent * QUAD, self.term)
        self.consumers = [CONSUMERS[type(end)](self, end, number) for number, end in enumerate(op.consumers.ends)]
        self._fetch(self.part * op.tiling.tiles)
        self.left = as_terms(builder, loaded, terms.excess(left.shape[2]))
        self._traverse()
        for consumer in self.consumers:
            consumer.finish()

    def _fetch(self, tile: Expr) -> None:
        self.right.fetch(self.batch, tile * self.tiling.staged, ZERO)
        for factor in self.factors:
            factor.fetch(self.batch, ZERO, tile * self.tiling.staged)

    def _traverse(self) -> None:
        """A ragged last turn stands apart with its masks. It finds its tile still in shared memory."""
        builder, tiling = self.builder, self.tiling
        turns, whole = tiling.staged // tiling.turn, self.columns // tiling.turn
        last = ceil_div(self.columns, tiling.staged) - 1
        with builder.loop(minimum(const(tiling.tiles), last + 1 - self.part * tiling.tiles)) as counter:
            tile = self.part * tiling.tiles + counter
            with builder.step():
                self.right.publish(ZERO)
                for factor in self.factors:
                    factor.publish(tile * tiling.staged)
            if tiling.tiles > 1:
                self._fetch(minimum(tile + 1, const(last)))
            count = minimum(const(turns), whole - tile * turns)
            any_turn = builder.when(1 - count, uniform=True) if count.high == 1 else nullcontext()
            with any_turn, builder.loop(count) as turn:
                run = self.run_from(tile * tiling.staged + turn * tiling.turn)
                self._consume(Turn(turn, run.start + self.element.expr, ZERO))
        if self.columns % tiling.turn:
            with builder.when(self.part.high - self.part, uniform=True):
                run = self.run_from(const(whole * tiling.turn))
                self._consume(Turn(const(whole % turns), run.clamped(self.columns), run.excess(self.columns)))

    def _consume(self, turn: Turn) -> None:
        builder, block = self.builder, self.builder.variable(ir.UNROLLED, self.element.extent // 2)
        first = turn.number * self.tiling.turn + self.strip.expr * QUAD * self.element.extent
        right = self.right.fragments(first, block, self.vector.expr * QUAD)
        op = ir.Mma((self.vector, self.term), self.half, block, self.element)
        product, pivot, *parameters = self.map.parameters
        tiles = {product: builder.mma(op, self.left, right, self.zero)}
        if self.sides:
            layout = layout_of(self.sides[0], self.batch, minimum(self.row, const(self.rows - 1)), turn.column)
            tiles.update(zip(parameters, self.elements(self.sides, layout)))
        inputs = iter(self.map.results)
        for consumer in self.consumers:
            consumer.add([self._mapped(next(inputs), tiles) for _ in consumer.results], turn)
            if self.pivot and pivot not in tiles:
                tiles[pivot] = builder.read(self.pivot)

    def _mapped(self, value: Value, tiles: dict[Value, Tile]) -> Tile:
        for node in sorted(reachable([value.node], {each.node for each in tiles}), key=lambda node: node.serial):
            if isinstance(node.op, ops.Constant):
                tiles[node.results[0]] = self.builder.literal(node.op.array.reshape(()))
            else:
                assert isinstance(node.op, ops.Elementwise)
                tiles[node.results[0]] = self.builder.apply(node.op, *(tiles[operand] for operand in node.operands))
        return tiles[value]
