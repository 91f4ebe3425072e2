"""One pass of a radix sort: a kernel counts each tile's digits, and another moves the tile's elements by them.

A block has one thread for each value of a digit.
"""

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.numbers import Number
from braze.codegen.stages.shared_tile import StagedKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Memory, Tile
from braze.ir import build
from braze.ir.expr import Expr, const
from braze.ir.functions import Fn
from braze.ir.types import I32, U8, bit_width
from braze.passes.rows.ops import DIGIT_BITS, DIGITS, CountDigits, Distribute, RadixOp
from braze.plan.kernels.rows import RowStep
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import WARP

_WARPS = DIGITS // WARP
_ADD = Combiner.of(build.combiner(Fn.ADD, I32))


class _RadixKernel(StagedKernel):
    def __init__(self, step: RowStep, site: Site, op: RadixOp) -> None:
        super().__init__(step, site, op)
        self.warp, self.member = self.thread // WARP, self.thread % WARP
        self.own = self.staged_layout((self.warp * op.held + self.register) * WARP + self.member)
        (word,) = self.elements(step.node.operands[:1], self.own)
        shift = self.builder.convert(
            self.number(self.site.symbol(op.shift, bit_width(word.dtype) - 1)).tile, word.dtype
        )
        shifted = self.builder.call(Fn.SHIFT_RIGHT_LOGICAL, word, shift)
        self.digit = Number(self.builder, self.builder.convert(shifted, I32)) & DIGITS - 1
        table = self.row_count, DIGITS, op.tiles(self.length)
        self.entry = Layout.at(table, self.first_row, self.thread, self.tile_start // op.tile)
        """This thread's entry, in a table that has one for each row, digit and tile."""

    def counter(self, digit: Tile, copy: Expr) -> Expr:
        return copy * DIGITS + self.builder.lookup(digit, DIGITS)

    def count(self, digit: Number, copy: Expr, mask: Tile) -> Memory:
        """Each thread counts its digits in the given copy of the counters."""
        builder, copies = self.builder, copy.high + 1
        counters, each = self.site.allocate(I32, copies * DIGITS), builder.variable(ir.UNROLLED, copies).expr
        with builder.step():
            self.put([counters], each * DIGITS + self.thread, [self.number(const(0)).tile])
        with builder.step():
            update = ir.Store((counters,), self.counter(digit.tile, copy), _ADD, atomic=True)
            builder.store(update, [self.number(const(1)).tile], mask)
        return counters


class CountKernel(_RadixKernel):
    def __init__(self, step: RowStep, site: Site, op: CountDigits) -> None:
        super().__init__(step, site, op)
        counters = self.count(self.digit, const(0), self.builder.mask(self.own.excesses))
        with self.builder.step():
            self.store_results(self.take([counters], self.thread), self.entry)


class DistributeKernel(_RadixKernel):
    """Orders the tile by digit in shared memory, from where the elements of each digit leave together."""

    def __init__(self, step: RowStep, site: Site, op: Distribute) -> None:
        super().__init__(step, site, op)
        builder, (_, starts, totals, *moved) = self.builder, step.node.operands
        (start, total), elements = self.elements([starts, totals], self.entry), self.elements(moved, self.own)
        digit = Number(builder, builder.mask(self.own.excesses)).choose(self.digit, DIGITS - 1)  # the rest stay last
        counters, offsets = self.count(digit, self.warp, builder.mask([])), self.site.allocate(I32, DIGITS)
        self._start_counters(counters, offsets, Number(builder, start), Number(builder, total))
        places = self._places(counters._replace(scope=Scope.WARP), digit)

        staged = [self.site.allocate(dtype, op.tile) for dtype in (U8, *(operand.dtype for operand in moved))]
        with builder.step():
            self.put(staged, builder.lookup(places, op.tile), [self.builder.convert(digit.tile, U8), *elements])
        with self.stripes() as flat:
            narrow, *elements = self.take(staged, flat)
            offset = Number(builder, builder.load(offsets, self.counter(self.builder.convert(narrow, I32), const(0))))
            target = self.layout(self.first_row, builder.lookup((offset + self.number(flat)).tile, self.length))
            self.store_results(elements, Layout(target.coordinates, self.staged_layout(flat).excesses))

    def _start_counters(self, counters: Memory, offsets: Memory, start: Number, total: Number) -> None:
        """Each count becomes the place in the tile of the first that it counted. `offsets` lead on to the row."""
        builder = self.builder
        with builder.step():
            positions = [self.thread + warp * DIGITS for warp in range(_WARPS)]
            counts = [Number(builder, builder.load(counters, position)) for position in positions]
            place = self._sum_before(sum(counts[1:], counts[0]))
            self.put([offsets], self.thread, [(self._sum_before(total) + start - place).tile])
            for position, count in zip(positions, counts):
                self.put([counters], position, [place.tile])
                place += count

    def _sum_before(self, total: Number) -> Number:
        """The sum of `total` over the earlier threads of the block."""
        builder, before = self.builder, self.number(const(0))
        for bit in (1 << level for level in range(WARP.bit_length() - 1)):
            other = Number(builder, builder.shuffle(total.tile, bit))
            before, total = before + other * self.number(self.thread // bit % 2), total + other
        each = builder.variable(ir.UNROLLED, _WARPS).expr
        (totals,) = builder.exchange([total.tile], builder.mask([self.member]), self.warp, each)
        earlier = (self.number(each) < self.number(self.warp)).choose(Number(builder, totals), 0)
        return before + Number(builder, builder.fold(_ADD, [earlier.tile], each.variables)[0])

    def _places(self, counters: Memory, digits: Number) -> Tile:
        """A warp takes its elements in order: equal digits get successive places, and the last moves the counter."""
        builder, own_bit = self.builder, self.number(const(1)) << self.number(self.member)
        places = []
        for (digit,) in self.unstack([digits.tile], self.register):
            peers, counter = self._peers(Number(builder, digit)), self.counter(digit, self.warp)
            (place,) = self.declare([I32], ())
            with builder.step():
                earlier = (peers & own_bit - 1).bit_count()
                builder.assign(place, (Number(builder, builder.load(counters, counter)) + earlier).tile)
            places.append(self.read([place]))
            with builder.step():
                is_last = (peers & own_bit * -2).is_zero()
                self.put([counters], counter, [(Number(builder, places[-1][0]) + 1).tile], is_last.tile)
        return self.stack(places, self.register)[0]

    def _peers(self, digit: Number) -> Number:
        """A bit for each member of the warp that has the same digit."""
        peers = self.number(const(-1))
        for bit in range(DIGIT_BITS):
            is_clear = (digit & 1 << bit).is_zero()
            clear = Number(self.builder, self.builder.ballot(is_clear.tile))
            peers &= is_clear.choose(clear, ~clear)
        return peers
