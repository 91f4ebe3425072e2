"""One pass over a product, for some ends of its chain: its size, its operands, and how their results follow."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, Expr, delinearise, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value, make
from braze.ir.indexing import axes, axis_variables
from braze.ir.types import F32, Shape
from braze.passes.contractions.extremes import first_extreme
from braze.passes.patterns import as_expression, is_broadcast
from braze.passes.precision import precision, wide_combiner
from braze.plan.chains.chain import Chain, End, Side
from braze.plan.chains.epilogue import find_landing, is_own_total
from braze.plan.chains.model import Work
from braze.plan.chains.ops import ChainPass, Consumer, Consumers, Pivot, Reduction, SecondProduct, Stored, Tiling
from braze.plan.chains.scalars import ChainMap
from braze.plan.chains.softmax import Weight
from braze.plan.fusion.recompute import INLINABLE, cost_of

_MOST_SIDE_NODES = 256
_ROUNDING_COST = 2

New = Mapping[Value, Value]
"""The values that those of the program have become."""
Totals = dict[End | None, Sequence[Value]]
"""What a pass gives for each end, and under None its pivots."""


class Pass:
    _tiling: Tiling

    def __init__(self, chain: Chain, function: ChainMap, ends: Sequence[End]) -> None:
        self.chain, self.ends, self.shape = chain, ends, ends[0].shape
        self._softmax, self._online = function.softmax, function.online(ends)
        self._map, self._sides = function.part(ends)
        self._positions = function.positions(ends)

    @property
    def needs(self) -> list[Value]:
        return [*(side.value for side in self._sides), *(end.factor for end in self.ends if end.factor)]

    @cached_property
    def _consumers(self) -> dict[End | None, Consumer]:
        pivot: dict[End | None, Consumer] = {None: Pivot()} if self._online else {}
        return pivot | {end: _consumer(end, end in self._online) for end in self.ends}

    @cached_property
    def work(self) -> Work:
        reductions = [each for each in self._consumers.values() if isinstance(each, Reduction)]
        seconds = tuple((end.width, end.member.dtype) for end in self.ends if end.factor)
        stored = tuple(end.member.dtype for end in self.ends if end.is_stored)
        cost, side_bytes = _side_work([side.value for side in self._sides])
        cost += _cost(self._map) + sum(_cost(each.in_order or each.combiner) for each in reductions)
        cost += _ROUNDING_COST * len(seconds) + len(stored) + bool(self._online)
        totals = sum(max(1, total.dtype.itemsize // 4) for each in reductions for total in each.combiner.results)
        depth, dtype = self.chain.product.operands[0].shape[2], self.chain.product.operands[0].dtype
        return Work(self.shape, depth, dtype, seconds, stored, totals + bool(self._online), cost, side_bytes)

    def settle(self, tiling: Tiling, graph: Graph) -> dict[Node, End]:
        """Fixes the tiling. Returns the node whose results each end gives."""
        self._tiling = tiling
        nodes = {end: end.node for end in self.ends}
        for end in self.ends if tiling.parts(self.shape[2]) == 1 else ():
            divisor = self._divisor(end) if end in self._online else None
            if end.factor and (divisor or end not in self._online):
                value, landing = find_landing(end, graph)
                nodes[end], self._consumers[end] = value.node, SecondProduct(bool(divisor), divisor, landing)
        return {node: end for end, node in nodes.items()}

    def _divisor(self, end: End) -> int | None:
        """The number of the consumer that sums the exponentials, if the end needs only to be divided by that."""
        assert self._softmax
        match self._softmax.weights[end.member]:
            case Weight(factors=[(Fn.DIV, side)], masked=False):
                position = self._positions[side.arrangement]
                for total in filter(self._softmax.is_denominator, self.ends):
                    if is_own_total(side.value, position, total):
                        return list(self._consumers).index(total)
        return None

    def build(self, new: New) -> Totals:
        row_operand = self.ends[0].row_operand
        operands = [self._operand(row_operand, 1, new), self._operand(1 - row_operand, 2, new)]
        operands += [self._side(side, new) for side in self._sides]
        operands += [_factor(end, new[end.factor]) for end in self.ends if end.factor]
        consumers = Consumers(self._map, tuple(self._consumers.values()))
        results = iter(make(ChainPass(consumers, self._tiling), *operands))
        return {end: [next(results) for _ in range(each.inputs)] for end, each in self._consumers.items()}

    def finish(self, end: End, built: Totals, new: New) -> list[Value]:
        """The results of an end."""
        totals, consumer = built[end], self._consumers[end]
        if isinstance(consumer, SecondProduct) and consumer.landing:
            return list(totals)
        if end in self._online:
            totals = [self._corrected(end, totals[0], built[None][0], new)]
        if isinstance(consumer, Reduction):
            totals = _reduced(end, consumer, totals)
        elif isinstance(consumer, SecondProduct):
            totals = [_summed(end, totals[0])]
        return [build.convert(total, old.dtype) for old, total in zip(end.node.results, totals)]

    def _operand(self, index: int, along: int, new: New) -> Value:
        """An operand of the product as [batch, the axis `along` of the pass, depth]."""
        product = self.chain.product
        shape = self.shape[0], self.shape[along], product.operands[0].shape[2]
        _, free, depth = axes(shape)
        own = axis_variables(self.shape)
        source = self.chain.frame(self.ends[0]).source.substitute({own[along]: free, own[3 - along]: ZERO})
        batch, row, column = delinearise(source, product.results[0].shape)
        coordinates = [batch, depth, column] if index else [batch, row, depth]
        return movement.view(new[product.operands[index]], shape, coordinates)

    def _side(self, side: Side, new: New) -> Value:
        return build.view_at(new[side.value], self.shape, self._positions[side.arrangement])

    def _corrected(self, end: End, total: Value, pivot: Value, new: New) -> Value:
        assert self._softmax
        weight = self._softmax.weights[end.member]
        batch, _, row = axes(pivot.shape)

        def of_rows(side: Side) -> Value:
            return build.convert(movement.view(self._side(side, new), pivot.shape, [batch, row, ZERO]), F32)

        scale = build.apply(Fn.EXP, build.apply(Fn.SUB, pivot, of_rows(self._softmax.shift)))
        for fn, side in weight.factors:
            scale = build.apply(fn, scale, of_rows(side))
        corrected = build.apply(Fn.MUL, total, movement.broadcast(scale, total.shape, range(3)))
        if self._softmax.headroom > 1:
            corrected = build.apply(Fn.MUL, corrected, self._softmax.headroom)
        return build.select(build.apply(Fn.EQ, total, 0), total, corrected) if weight.masked else corrected


def _cost(function: Graph) -> int:
    """A GPU joins the outcomes of comparisons as it makes them."""
    steps = (node for node in function.nodes if isinstance(node.op, ops.Elementwise))
    return sum(cost_of(node) for node in steps if node.op.name not in ("and", "or"))


def _side_work(sides: Sequence[Value]) -> tuple[int, int]:
    """The instructions for each element, and the bytes that are read, for what is as large as the product."""
    cost = nbytes = 0
    seen, pending = set(sides), list(sides)
    while pending:
        value = pending.pop()
        if is_broadcast(value) or isinstance(value.op, ops.Iota):
            continue
        if isinstance(value.op, INLINABLE) and len(seen) < _MOST_SIDE_NODES:
            cost += cost_of(value.node)
            pending += set(value.operands) - seen
            seen.update(value.operands)
        else:
            nbytes += value.type.nbytes
    return cost, nbytes


def _consumer(end: End, online: bool) -> Consumer:
    if end.is_stored:
        return Stored(end.member.type, end.position)
    if not isinstance(end.node.op, ops.Reduce):
        return SecondProduct(online)
    combiner = precision(wide_combiner(end.node.op.combiner))
    given = [build.uniform_value(value) for value in end.node.operands[len(end.inputs) :]]
    identities = [array.astype(total.dtype) for array, total in zip(given, combiner.results) if array is not None]
    in_order = None
    if len(end.inputs) == 2 and (index := as_expression(end.inputs[1])) and identities[1] <= index.low:
        index = index.substitute(dict(zip(axis_variables(end.member.shape), end.coordinates(*axes(end.shape)))))
        in_order = first_extreme(combiner) if (index.stride(axis_variables(end.shape)[2]) or 0) > 0 else None
    return Reduction(combiner, tuple(map(ops.Constant, identities)), in_order, online)


def _factor(end: End, factor: Value) -> Value:
    shape = end.shape[0], end.width, end.shape[2]
    batch, width, column = axes(shape)
    outer, *inner = end.coordinates(batch, ZERO, column)
    on_left = end.node.operands[0] is end.member
    return movement.view(factor, shape, [outer, inner[1], width] if on_left else [outer, width, inner[0]])


def _in_parts(end: End, point: Sequence[Expr], part: Expr, shape: Shape) -> Expr:
    """The position among the results of a pass, for a point of the member."""
    batch, row = (linearise([point[a] for a in axes], [end.member.shape[a] for a in axes]) for axes in end.groups[:2])
    return linearise([batch, part, row], shape[:3])


def _reduced(end: End, reduction: Reduction, parts: Sequence[Value]) -> Sequence[Value]:
    """What is left to reduce: the parts, and any axes but the columns."""
    assert isinstance(end.node.op, ops.Reduce)
    shape = (*(1 if axis in end.groups[2] else n for axis, n in enumerate(end.member.shape)), parts[0].shape[1])
    *point, part = axes(shape)
    views = [build.view_at(value, shape, _in_parts(end, point, part, value.shape)) for value in parts]
    reduced = (*end.node.op.axes, len(point))
    if math.prod(shape[axis] for axis in reduced) == 1:
        return [movement.reshape(view, end.node.results[0].shape) for view in views]
    identities = [make(identity)[0] for identity in reduction.identities]
    return make(ops.Reduce(reduced, reduction.combiner), *views, *identities)


def _summed(end: End, parts: Value) -> Value:
    shape = (*end.node.results[0].shape, parts.shape[1])
    *point, part = axes(shape)
    width = point[2 - end.node.operands.index(end.member)]
    view = build.view_at(parts, shape, _in_parts(end, point, part, parts.shape) * end.width + width)
    return build.reduce(Fn.ADD, view, [3]) if shape[3] > 1 else movement.reshape(view, shape[:3])
