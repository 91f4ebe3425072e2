"""Builds the sweep for a group of ends, with its bounds, and then derives the results of each end from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from braze.cost.tensor_cores import GRANULE
from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Value, inline, make, trace
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div
from braze.ir.types import BF16, I32
from braze.passes.contractions.extremes import first_extreme
from braze.passes.contractions.families import End
from braze.passes.contractions.functions import part_of, variation
from braze.passes.contractions.operands import for_register_operand, for_tma, narrowed
from braze.passes.contractions.ops import Sweep, SweepBody, Total
from braze.passes.contractions.profit import Group, sides_in
from braze.passes.contractions.skipping import Mask, Proof, find_mask, open_columns
from braze.passes.patterns import number, parameters_read
from braze.passes.precision import precision, wide_combiner, widen

Swept = Mapping[End | tuple[End, str], Sequence[Value]]
"""The results for each end, and under (end, "kept") whether its mask kept any element of each row."""


def _in_two_parts(value: Value) -> list[Value]:
    high = build.convert(value, BF16)
    return [high, build.convert(build.apply(Fn.SUB, value, widen(high)), BF16)]


def _total(group: Group, end: End) -> Total:
    if not isinstance(op := end.node.op, ops.Reduce):
        return Total(None, group.is_online(end), group.is_split(end))
    combiner, index = precision(wide_combiner(op.combiner)), end.node.operands[len(end.node.results) - 1]
    position = index.op.map.at(linearise(end.coordinates, end.member.shape)) if isinstance(index.op, ops.Iota) else ZERO
    columns = group.frame.columns
    initial = number(end.node.operands[-1]) or 0
    rises = len(columns) == 1 and (position.stride(columns[0]) or 0) > 0 and initial <= position.low
    return Total(combiner, group.is_online(end), in_order=first_extreme(combiner) if rises else None)


def build_sweep(group: Group, new: Mapping[Value, Value]) -> Swept:
    """`new` has the values that those of the family have become."""
    family, frame, softmax = group.family, group.frame, group.softmax
    count, choices = len(family.transients), []
    if softmax:
        conditions = iter(softmax.function.results[len(family.function.results) :])
        every = {
            end: [(next(conditions), truth) for _, truth in softmax.weights[end].choices] for end in softmax.masked
        }
        choices = [every[end] for end in group.masked]
    whole, kept = part_of(group.function, [*group.taken(), *(condition for each in choices for condition, _ in each)])

    def finished(*given: Value) -> list[Value]:
        values, results = iter(inline(whole, given)), []
        for end in group.ends:
            taken = [next(values) if end.is_product else widen(next(values)) for _ in end.results]
            results += _in_two_parts(taken[0]) if group.is_split(end) else taken
        for each in choices:
            holds = [next(values) if truth else build.apply(Fn.NOT, next(values)) for _, truth in each]
            results += [build.apply_in_turn(Fn.AND, holds), build.constant(False)]
        return results

    function = trace(whole.parameters, finished)
    flags = [Total(build.combiner(Fn.OR, build.constant(False).dtype))] * len(choices)
    transients = [family.transients[index] for index in kept if index < count]
    pairs = [frame.transient_operands(each, [new[operand] for operand in each.node.operands]) for each in transients]
    factors = {end: new[end.factor] for end in group.ends if end.is_product}
    rights = {
        end: frame.right_operand(end, narrowed(each) if group.is_split(end) else each) for end, each in factors.items()
    }
    accesses = [family.sides[index - count] for index in kept if index >= count]
    sides = [frame.side(new[value], position) for value, position in accesses]
    causes = sides_in(family, frame)
    mask = find_mask(function, variation(function, [causes[index - count] for index in kept if index >= count]))
    if not (group.is_bounded and all(end.function in (Fn.ADD, Fn.MAX) for end in group.ends)):
        mask = None
    bounds = _bounds(group, function, mask, kept, [*pairs, *sides], rights, new) if mask else []
    operands = [for_tma(each, axis) for pair in pairs for each, axis in zip(pair, (2, 1))]
    totals = [_total(group, end) for end in group.ends]
    place = (function.nodes.index(mask.condition.node), mask.open_if) if mask else None
    op = Sweep(bool(bounds), len(pairs), SweepBody(function, (*totals, *flags), place))
    results = iter(make(op, *operands, *map(for_register_operand, rights.values()), *sides, *bounds))
    found = {end: [next(results) for _ in end.node.results] for end in group.ends}
    return found | {(end, "kept"): [next(results)] for end in group.masked}


def _tensor_of(value: Value, function: Graph, side: Callable[[int], Value], shape: tuple[int, ...]) -> Value:
    """A value of a scalar function at every point of `shape`. `side` gives the tensor for a parameter's number."""
    part, kept = part_of(function, [value])
    return build.map_scalars(part, list(map(side, kept)))[0] if kept else build.full(shape, inline(part, [])[0])


def _bounds(
    group: Group,
    function: Graph,
    mask: Mask,
    kept: Sequence[int],
    inputs: Sequence[tuple[Value, Value] | Value],
    rights: Mapping[End, Value],
    new: Mapping[Value, Value],
) -> list[Value]:
    """`kept` has the family's number for each parameter of the sweep's function."""
    family, frame, count = group.family, group.frame, len(group.family.transients)
    read = {index: family.sides[kept[index] - count] for index in parameters_read([mask.condition.node], set())}
    small = frame.only(frozenset().union(*(position.variables for _, position in read.values())))
    small = replace(small, parts=1)
    condition = _tensor_of(mask.condition, function, lambda at: small.side(new[read[at][0]], read[at][1]), small.shape)
    has_peak = any(end.function is Fn.MAX for end in group.ends)
    is_open = condition if mask.open_if else build.apply(Fn.NOT, condition)
    bounds = open_columns(is_open, empty_rows_are_open=has_peak)

    proof, tests, first = Proof(function, mask, inputs, {new[each] for each in family.caches if each in new}), [], 0
    for end in group.ends:
        term, first = function.results[first], first + len(end.results) + group.is_split(end)
        tests += proof.is_never_greatest(term) if end.function is Fn.MAX else proof.adds_nothing(term, rights.get(end))
    holds = build.apply_in_turn(Fn.AND, dict.fromkeys(tests))
    member, granule = axes(shape := (frame.shape[0], ceil_div(frame.shape[1], GRANULE)))
    spread = [movement.view(bound, shape, [small.member_of(frame, member), granule]) for bound in bounds]
    if frame.parts > 1:
        start = build.iota(shape, member // (frame.shape[0] // frame.parts) * frame.shape[2], I32)
        spread = [build.apply(Fn.SUB, bound, start) for bound in spread]
    return [*spread[:2], *(build.select(holds, bound, whole) for bound, whole in zip(spread[2:], (0, frame.shape[2])))]


def results_of(group: Group, end: End, swept: Swept, new: Mapping[Value, Value]) -> list[Value]:
    """The end's own results."""
    family, frame, softmax, totals = group.family, group.frame, group.softmax, swept[end]
    if softmax and group.is_online(end):
        rows, (total,) = frame.shape[:2], totals

        def side(index: int) -> Value:
            value, position = family.sides[index - len(family.transients)]
            return frame.side(new[value], position, rows)

        factor = softmax.correction(
            end, swept[softmax.peak][0], lambda each: _tensor_of(each, family.function, side, rows)
        )
        if end in group.masked:
            factor = build.select(swept[end, "kept"][0], factor, 1)
        totals = [build.apply(Fn.MUL, total, movement.spread(factor, total.shape))]

    def reduced(partials: Sequence[Value], along: Sequence[int]) -> Sequence[Value]:
        if not isinstance(op := end.node.op, ops.Reduce):
            return [build.reduce(Fn.ADD, partials[0], along)]
        identities = (widen(new[each]) for each in end.node.operands[len(partials) :])
        return make(ops.Reduce(tuple(along), wide_combiner(op.combiner)), *partials, *identities)

    def rounded(partials: Sequence[Value], along: Sequence[int] = ()) -> Sequence[Value]:
        return [
            build.convert(new, old.dtype)
            for new, old in zip(reduced(partials, along) if along else partials, end.node.results)
        ]

    is_whole = frame.parts == 1 and not frame.leftover(end)
    return frame.as_results(end, rounded(totals) if is_whole else totals, rounded)
