"""The consumers of a sweep. In each step they make a tile of each transient, apply the function, and add to the totals.

A warpgroup waits for each of its products. Meanwhile another computes, which keeps both kinds of unit busy.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from braze.codegen.contractions.block import Block, ResultTile, clamped, vector_in
from braze.codegen.contractions.finishing import Finishing, finish_rows
from braze.codegen.contractions.rings import Cursor
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import AwaitProducts, Fragment, Multiply, ReadAccumulators, WriteAccumulators
from braze.codegen.tile.ir import Combiner, Tile
from braze.cost.tensor_cores import GRANULE, spare_registers
from braze.ir import build
from braze.ir.expr import Expr, Var
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.types import F32, I32
from braze.passes.contractions.functions import Varies
from braze.passes.contractions.ops import Pivot, Sweep, Total
from braze.passes.patterns import as_view
from braze.plan.contractions.loads import side_variations
from braze.plan.schedules.schedule import Scope

_QUAD_MASKS = (1, 2)
_SPARE_FOR_TWO_VERSIONS = 16
_LARGEST = float(np.finfo(F32).max)


def consume_sweep(block: Block, op: Sweep) -> None:
    cursors = [Cursor(block.builder, placed, fills=False) for placed in block.rings]
    with block.each_tile() as tile:
        _SweptTile(block, op, tile).run(*cursors)


class _SweptTile:
    def __init__(self, block: Block, op: Sweep, tile: ResultTile) -> None:
        self.block, self.builder, self.op, self.tile = block, block.builder, op, tile
        self.function, self.fragment = op.body.function, block.fragment(None, block.tiling.depth)
        self.transients, _, sides = op.partition(block.step.node.operands)
        self.sides = dict(zip(self.function.parameters[op.transients :], sides))
        causes = zip(self.sides, side_variations(block.step.node))
        self.staged = {parameter for parameter, varies in causes if varies == Varies.COLUMNS | Varies.LOADED}
        self.row = clamped(block.warp_row(tile) + block.fragment_point(self.fragment)[0], block.work.rows)

        results, inputs = iter(block.step.results), iter(self.function.results)
        self.totals = [
            (
                total,
                [next(inputs) for _ in range(total.arity)],
                [next(results) for _ in range(max(total.arity // 2, 1))],
            )
            for total in op.body.totals
        ]
        self.firsts: dict[Value, int] = {}
        """The first accumulator of each product. Those of the transients come before them."""
        self.carried: dict[Value, Tile] = {}
        """A thread's own share of each result of a reduction."""
        first = op.transients * block.tiling.depth // 2
        for total, taken, made in self.totals:
            if total.combiner:
                for result, identity in zip(made, self._identities(taken)):
                    self.carried[result] = self.builder.declare(identity, [self.fragment.half, *self._apart(total)])
            else:
                self.firsts[made[0]], first = first, first + self._width(made[0]) // 2
                self.builder.issue(
                    WriteAccumulators(self.firsts[made[0]], self._fragment(made[0])), self.builder.zero(F32)
                )
        self.pivot = self.builder.declare(self.builder.literal(np.asarray(-_LARGEST, F32)), [self.fragment.half])

    def _apart(self, total: Total) -> list[Var]:
        """The two columns of a pair keep their own shares if the order matters, so that each meets only later ones."""
        return [self.fragment.element] if total.in_order else []

    def _width(self, product: Value) -> int:
        return self.block.tiling.width(product.shape[2])

    def _fragment(self, product: Value) -> Fragment:
        return self.block.fragment(self.fragment, self._width(product))

    def _identities(self, taken: Sequence[Value]) -> list[Tile]:
        numbers = (build.uniform_value(each) for each in taken[len(taken) // 2 :])
        return [self.builder.literal(np.asarray(number)) for number in numbers]

    def run(self, steps: Cursor, staying: Cursor) -> None:
        block, builder = self.block, self.builder
        granule = self.tile.row * block.tiling.rows // GRANULE
        solid = [
            block.element(each, self.tile.batch, granule) for each in block.step.node.operands[-4:-2] if self.op.bounded
        ]
        held = staying.acquire()
        with builder.loop(self.tile.steps) as step:
            slot = steps.acquire()
            for index, (left, _) in enumerate(self.transients):
                operands = (
                    *block.matrix(steps.placed, slot, block.changing[index]),
                    *block.matrix(staying.placed, held, block.staying[index], is_left=True),
                )
                columns, depth = block.tiling.depth, block.multiplied_depth(left.shape[2])
                builder.issue(Multiply(index * columns // 2, columns, depth, block.dtypes, False, *operands))
            start = block.depth_start(self.tile, step)
            for branch, known in self._cases(start, solid):
                with branch:
                    self._step(steps, slot, start, known)
                    builder.issue(AwaitProducts() if self.firsts else ir.Barrier(Scope.WARP))
            steps.release(slot, builder.mask([block.lane]))
        if self.op.bounded:  # Without any step, nothing else shows that every lane has seen the slot full.
            builder.issue(ir.Barrier(Scope.WARP))
        staying.release(held, builder.mask([block.lane]))
        self._finish()

    def _cases(
        self, start: Expr, solid: Sequence[Tile]
    ) -> list[tuple[AbstractContextManager[None], dict[Value, Tile]]]:
        """A step whose columns are all open has code of its own, in which the mask is a constant. Where registers are
        short, the two versions together would spill.
        """
        if not self.op.body.mask or spare_registers(self.block.work, self.block.tiling) < _SPARE_FOR_TWO_VERSIONS:
            return [(nullcontext(), {})]
        builder, (place, open_if) = self.builder, self.op.body.mask
        first, stop = (builder.index(start + offset, I32) for offset in (0, self.block.tiling.depth))
        is_open = builder.mask([], builder.call(Fn.LE, solid[0], first), builder.call(Fn.LE, stop, solid[1]))
        constant = {self.function.nodes[place].results[0]: builder.literal(np.asarray(open_if))}
        is_masked = builder.call(Fn.NOT, is_open)
        return [(builder.branch(is_open, uniform=True), constant), (builder.branch(is_masked, uniform=True), {})]

    def _step(self, steps: Cursor, slot: Expr, start: Expr, known: dict[Value, Tile]) -> None:
        block, builder, fragment, placed = self.block, self.builder, self.fragment, steps.placed
        within = block.fragment_point(fragment)[1]
        column, self.excess = vector_in(start + within, fragment.element.expr, block.depth)
        self.known = known
        self.rescaling: Tile | None = None
        for parameter, side in self.sides.items():  # These loads are under way while the transients are made.
            if as_view(side)[0] in block.loaded and parameter not in {*self.staged, *known}:
                self.known[parameter] = block.element(side, self.tile.batch, self.row, column)
        builder.issue(AwaitProducts())
        for index, parameter in enumerate(self.function.parameters[: self.op.transients]):
            sums = builder.obtain(ReadAccumulators(index * block.tiling.depth // 2, fragment), F32, dims=fragment)
            self.known[parameter] = builder.convert(sums, parameter.dtype)
        for value, offset in placed.ring.offsets.items():
            if isinstance(value, Value) and value not in known:
                position = (placed.offset(slot) + offset) // value.dtype.itemsize + within + fragment.element.expr
                self.known[value] = builder.current(block.shared(value.dtype), position)

        def other(value: Value) -> Tile:
            if isinstance(value.op, Pivot):
                return self._advance_pivot(self.known[value.operands[0]])
            return block.element(self.sides[value], self.tile.batch, self.row, column)

        products = []
        for total, taken, made in self.totals:
            values = [block.evaluate(each, self.known, other) for each in taken[: len(made) + total.is_split]]
            factor = self.rescaling if total.online else None
            if total.combiner:
                self._reduce(total, self._valid(values, self._identities(taken)), made, factor)
            else:
                products.append((made[0], [block.as_terms(each, self.excess) for each in values]))
                self._rescale(made[0], factor)
        for (result, lefts), right in zip(products, block.changing[self.op.transients :], strict=True):
            operands = block.matrix(placed, slot, right)
            shape = self.firsts[result], self._width(result), block.tiling.depth
            for left in lefts:
                builder.issue(Multiply(*shape, block.dtypes, True, *operands, fragment=fragment), left)

    def _valid(self, values: Sequence[Tile], identities: Sequence[Tile]) -> Sequence[Tile]:
        """Puts the identities in the columns past the end."""
        return (
            self.builder.select(self.builder.mask([self.excess]), values, identities)
            if self.excess.high > 0
            else values
        )

    def _advance_pivot(self, logits: Tile) -> Tile:
        builder, old = self.builder, self.builder.read(self.pivot)
        valid = self._valid([logits], [builder.literal(np.asarray(-np.inf, F32))])
        (peak,) = builder.fold(Combiner.of(build.combiner(Fn.MAX, F32)), valid, self.fragment[1:], _QUAD_MASKS)
        new = builder.call(Fn.MIN, builder.call(Fn.MAX, old, peak), _LARGEST)
        builder.assign(self.pivot, new)
        self.rescaling = builder.call(Fn.EXP2, builder.call(Fn.MUL, builder.call(Fn.SUB, old, new), math.log2(math.e)))
        return new

    def _reduce(self, total: Total, values: Sequence[Tile], results: Sequence[Value], factor: Tile | None) -> None:
        assert total.combiner
        builder, combiner = self.builder, Combiner.of(total.in_order or total.combiner)
        so_far = [builder.read(self.carried[result]) for result in results]
        so_far = [builder.call(Fn.MUL, each, factor) for each in so_far] if factor else so_far
        folded = builder.fold(combiner, values, set(self.fragment[1:]).difference(self._apart(total)))
        for result, combined in zip(results, builder.combine(combiner, so_far, folded)):
            builder.assign(self.carried[result], combined)

    def _rescale(self, product: Value, factor: Tile | None) -> None:
        if factor:
            first, fragment = self.firsts[product], self._fragment(product)
            sums = self.builder.obtain(ReadAccumulators(first, fragment), F32, dims=fragment)
            self.builder.issue(WriteAccumulators(first, fragment), self.builder.call(Fn.MUL, sums, factor))

    def _finish(self) -> None:
        builder, rows = self.builder, dict[Value, Tile]()
        for total, _, made in self.totals:
            if total.combiner:
                shares = [builder.read(self.carried[result]) for result in made]
                rows.update(
                    zip(made, builder.fold(Combiner.of(total.combiner), shares, self._apart(total), _QUAD_MASKS))
                )
        finish_rows(self.block, self.tile, self.fragment, rows)
        for shape in dict.fromkeys(product.shape for product in self.firsts):
            alike = [product for product in self.firsts if product.shape == shape]
            Finishing(self.block, self.tile, alike).run(self.firsts, rows, self.fragment)
