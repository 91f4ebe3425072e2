"""Replaces the ends of each family by sweeps, where that is quicker than storing its products.

    %3 = dot %q, %k                       %m, %l, %o = sweep %q, %k, %v
    %m = reduce max %3
    %5 = exp (%3 - %m)             =>
    %l = reduce add %5
    %7 = dot (%5 / %l), %v                %7 = %o * (exp (pivot - %m) / %l)

Ends share a sweep if they have one frame and neither needs the other. The rest get sweeps of their own, which compute
the transients again. So the gradient of attention takes three: for each row's mean, for the queries, and for both the
keys and the values.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from braze.cost.tensor_cores import GRANULE, Work, best_tiling, pass_clocks
from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.dependencies import Dependencies
from braze.ir.expr import ZERO, linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, trace
from braze.ir.indexing import axes
from braze.ir.sizes import ceil_div
from braze.ir.types import BF16
from braze.passes.contractions.direct import direct_clocks
from braze.passes.contractions.exposure import expose
from braze.passes.contractions.extremes import first_extreme
from braze.passes.contractions.families import End, Family, find_family, is_shallow
from braze.passes.contractions.frames import Frame, frame_for
from braze.passes.contractions.functions import Varies, part_of, side_variation, variation, with_function
from braze.passes.contractions.operands import for_register_operand, for_tma, narrowed
from braze.passes.contractions.ops import Sweep, SweepBody, Total
from braze.passes.contractions.skipping import Proof, find_mask, open_columns
from braze.passes.contractions.softmax import Softmax, find_softmax, quickened
from braze.passes.library_products import dimensions
from braze.passes.patterns import parameters_read
from braze.passes.precision import precision, wide_combiner, widen
from braze.passes.replacement import contains, rebuild_with_inner
from braze.runtime.target import Target

_SMALLEST, _SMALLEST_IN_LOOP = 1 << 19, 1 << 21
"""In elements. Below these, ordinary kernels are as quick, and leave a loop free to become one kernel."""
_SHORTEST_PART = 2 * GRANULE
_SKIPPED_SHARE = 0.35
"""What a mask is expected to save."""
_TOO_MUCH_TO_STORE = 1 << 30
_LANES = 256
"""Of a multiprocessor, doubled because half of a kernel's arithmetic hides behind its loads."""


def _side_variations(family: Family, frame: Frame) -> list[Varies]:
    return [side_variation(value, position.variables, frame.rows, frame.columns) for value, position in family.sides]


@dataclass(eq=False)
class _Group:
    """The ends that one sweep takes."""

    family: Family
    frame: Frame
    is_bounded: bool
    softmax: Softmax | None
    ends: list[End] = field(default_factory=list)

    @property
    def function(self) -> Graph:
        return self.softmax.function if self.softmax else self.family.function

    @property
    def masked(self) -> list[End]:
        return [end for end in self.softmax.masked if end in self.ends] if self.softmax else []

    def is_online(self, end: End) -> bool:
        return bool(self.softmax and end in self.softmax.weights)

    def is_split(self, end: End) -> bool:
        return end.is_product and end.member.dtype != self.family.transients[0].node.operands[0].dtype

    def taken(self) -> list[Value]:
        """The values of `function` that the ends take."""
        return [self.function.results[index] for end in self.ends for index in end.results]

    def work(self) -> Work:
        function, kept = part_of(self.function, self.taken())
        count, sides = len(self.family.transients), _side_variations(self.family, self.frame)
        operands = [self.family.transients[index].node.operands[0] for index in kept if index < count]
        widths = tuple(end.width for end in self.ends if end.is_product)
        (batch, rows, columns), depths = self.frame.shape, tuple(operand.shape[2] for operand in operands)
        work = Work(batch, rows, columns, operands[0].dtype.itemsize, widths, depths, bounded=self.is_bounded)
        work = work._replace(split_widths=sum(end.width for end in self.ends if self.is_split(end)))
        return with_function(work, function, [sides[index - count] for index in kept if index >= count])

    def clocks(self, target: Target) -> float:
        best = best_tiling(work := self.work(), target)
        partials = 4 * work.batch * work.rows * (sum(work.widths) + 1)
        is_partial = self.frame.parts > 1 or any(map(self.frame.leftover, self.ends))
        return best[0] + is_partial * pass_clocks(1.5 * partials) if best else float("inf")

    def inputs(self, values: Sequence[Value]) -> list[Value]:
        """The tensors that some values of the family's function, or of this one, are computed from."""
        tensors = [
            *(each.node.operands for each in self.family.transients),
            *([side.value] for side in self.family.sides),
        ]
        return [each for index in parameters_read([value.node for value in values], set()) for each in tensors[index]]

    def needs(self) -> list[Value]:
        return self.inputs(self.taken()) + [end.factor for end in self.ends if end.is_product]


def _in_two_parts(value: Value) -> list[Value]:
    high = build.convert(value, BF16)
    return [high, build.convert(build.apply(Fn.SUB, value, widen(high)), BF16)]


def _total(group: _Group, end: End) -> Total:
    if not isinstance(op := end.node.op, ops.Reduce):
        return Total(None, group.is_online(end), group.is_split(end))
    combiner, index = precision(wide_combiner(op.combiner)), end.node.operands[len(end.node.results) - 1]
    position = index.op.map.at(linearise(end.coordinates, end.member.shape)) if isinstance(index.op, ops.Iota) else ZERO
    columns = group.frame.columns
    rises = len(columns) == 1 and (position.stride(columns[0]) or 0) > 0
    return Total(combiner, group.is_online(end), in_order=first_extreme(combiner) if rises else None)


def _as_sweep(group: _Group, new: Mapping[Value, Value]) -> dict[End | tuple[End, str], Sequence[Value]]:
    """Builds the sweep. Returns the results of each end, and under (end, "kept") whether it kept any element."""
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
            results += [reduce(lambda a, b: build.apply(Fn.AND, a, b), holds), build.constant(False)]
        return results

    function = trace([parameter.type for parameter in whole.parameters], finished)
    flags = [Total(build.combiner(Fn.OR, build.constant(False).dtype))] * len(choices)
    transients = [family.transients[index] for index in kept if index < count]
    pairs = [frame.transient_operands(each, [new[operand] for operand in each.node.operands]) for each in transients]
    factors = {end: new[end.factor] for end in group.ends if end.is_product}
    rights = {
        end: frame.right_operand(end, narrowed(each) if group.is_split(end) else each) for end, each in factors.items()
    }
    accesses = [family.sides[index - count] for index in kept if index >= count]
    sides = [frame.side(new[value], position) for value, position in accesses]
    bounds = _bounds(group, function, kept, [*pairs, *sides], rights, new) if group.is_bounded else []
    operands = [for_tma(each, axis) for pair in pairs for each, axis in zip(pair, (2, 1))]
    totals = [_total(group, end) for end in group.ends]
    op = Sweep(bool(bounds), len(pairs), SweepBody(function, (*totals, *flags)))
    results = iter(make(op, *operands, *map(for_register_operand, rights.values()), *sides, *bounds))
    found = {end: [next(results) for _ in end.node.results] for end in group.ends}
    return found | {(end, "kept"): [next(results)] for end in group.masked}


def _tensor_of(value: Value, function: Graph, side: Callable[[int], Value], shape: tuple[int, ...]) -> Value:
    """A value of a scalar function at every point of `shape`. `side` gives the tensor for a parameter's number."""
    part, kept = part_of(function, [value])
    return build.map_scalars(part, list(map(side, kept)))[0] if kept else build.full(shape, inline(part, [])[0])


def _bounds(
    group: _Group,
    function: Graph,
    kept: Sequence[int],
    inputs: Sequence[tuple[Value, Value] | Value],
    rights: Mapping[End, Value],
    new: Mapping[Value, Value],
) -> list[Value]:
    """`kept` has the family's number for each parameter of the sweep's function."""
    family, frame, count = group.family, group.frame, len(group.family.transients)
    causes = _side_variations(family, frame)
    mask = find_mask(function, variation(function, [causes[index - count] for index in kept if index >= count]))
    if not mask or any(end.function not in (Fn.ADD, Fn.MAX) for end in group.ends):
        return []
    read = {index: family.sides[kept[index] - count] for index in parameters_read([mask.condition.node], set())}
    small = frame.only(frozenset().union(*(position.variables for _, position in read.values())))
    condition = _tensor_of(mask.condition, function, lambda at: small.side(new[read[at][0]], read[at][1]), small.shape)
    has_peak = any(end.function is Fn.MAX for end in group.ends)
    is_open = condition if mask.open_if else build.apply(Fn.NOT, condition)
    bounds = open_columns(is_open, empty_rows_are_open=has_peak)

    proof, tests, first = Proof(function, mask, inputs), [], 0
    for end in group.ends:
        term, first = function.results[first], first + len(end.results) + group.is_split(end)
        tests += proof.is_never_greatest(term) if end.function is Fn.MAX else proof.adds_nothing(term, rights.get(end))
    holds = reduce(lambda a, b: build.apply(Fn.AND, a, b), dict.fromkeys(tests))
    member, granule = axes(shape := (frame.shape[0], ceil_div(frame.shape[1], GRANULE)))
    spread = (movement.view(bound, shape, [small.member_of(frame, member), granule]) for bound in bounds)
    return [build.select(holds, bound, whole) for bound, whole in zip(spread, (0, frame.shape[2]))]


def _finished(
    group: _Group, end: End, swept: Mapping[End | tuple[End, str], Sequence[Value]], new: Mapping[Value, Value]
) -> list[Value]:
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


def _settled(frame: Frame, family: Family, ends: Sequence[End], target: Target, forced: bool) -> tuple[Frame, bool]:
    """The frame in which some ends run best, and whether it is bounded by a mask."""

    def clocks(candidate: Frame) -> float:
        return sum(
            _Group(family, candidate, False, None, [end]).clocks(target)
            for end in ends
            if end.is_product or not has_product
        )

    has_product, (batch, rows, columns) = any(end.is_product for end in ends), frame.shape
    most = min(columns // _SHORTEST_PART, 4 * target.cores // (batch * ceil_div(rows, GRANULE)))
    counts = [parts for parts in range(2, most + 1) if columns % (8 * parts) == 0]
    best = min((replace(frame, parts=parts) for parts in (1, *counts[:: -max(len(counts) // 4, 1)])), key=clocks)
    single = frame.with_single_digits()
    mask = find_mask(family.function, variation(family.function, _side_variations(family, single)))
    if not mask or min(single.shape[1:]) < _SHORTEST_PART:
        return best, False
    operands = sum(operand.type.nbytes for each in family.transients for operand in each.node.operands)
    bounded = (1 - _SKIPPED_SHARE) * clocks(single) + pass_clocks(1.5 * operands) + pass_clocks(0)
    return (single, True) if forced or bounded < clocks(best) else (best, False)


def _openers(family: Family, target: Target, tuning: Tuning, rewrites: bool) -> dict[End, _Group] | None:
    """For each end, the group that it would open. None if the family is better stored."""
    by_frame: dict[Frame, list[End]] = {}
    for end in family.ends:
        if not (frame := frame_for(family, end)):
            return None
        by_frame.setdefault(frame, []).append(end)

    def softmaxes() -> Iterator[Softmax]:
        for frame, ends in by_frame.items() if rewrites else ():
            varies = variation(family.function, _side_variations(family, frame))
            yield from filter(None, (find_softmax(family, end, ends, varies) for end in ends))

    family = quickened(family, list(softmaxes())) if rewrites else family
    peaks, groups = {softmax.peak: softmax for softmax in softmaxes()}, dict[End, _Group]()
    for frame, ends in by_frame.items():
        settled = _settled(frame, family, ends, target, bool(tuning.tiled_products))
        groups |= {end: _Group(family, *settled, peaks.get(end), [end]) for end in ends}
    # Reductions that online softmax joins to a product cost little more.
    joined = [(each.peak, *each.weights) for each in peaks.values() if any(end.is_product for end in each.weights)]
    clocks = {end: group.clocks(target) * (1 - _SKIPPED_SHARE * group.is_bounded) for end, group in groups.items()}
    swept = sum(each for end, each in clocks.items() if end.is_product or not any(end in ends for ends in joined))
    is_huge = family.transients[0].node.results[0].type.nbytes >= _TOO_MUCH_TO_STORE
    pays = tuning.tiled_products or swept < _stored_clocks(family, target) * (2 if is_huge else 1)
    return groups if pays and max(clocks.values()) < float("inf") else None


def _stored_clocks(family: Family, target: Target) -> float:
    products = [each.node for each in family.transients] + [end.node for end in family.ends if end.is_product]
    size, total = products[0].operands[0].dtype.itemsize, 0.0
    for batch, m, n, k in map(dimensions, products):
        total += direct_clocks(Work(batch, m, k, size, (n,)), target)[0]
    # Rows that are reduced are read again. If the results of that are used here, new rows are written too.
    reductions = sum(not end.is_product for end in family.ends)
    passes = min(reductions, len(family.transients)) * (2 if reductions < len(family.ends) else 1)
    total += (
        sum(node.op.fn.cost for node in family.function.nodes if isinstance(node.op, ops.Elementwise))
        * products[0].results[0].type.size
        / (_LANES * target.cores)
    )
    return total + (pass_clocks(passes * products[0].results[0].type.nbytes) if passes else 0)


def _grouped(graph: Graph, openers: Mapping[Node, tuple[End, _Group]], target: Target) -> dict[Node, _Group]:
    dependencies, groups, effects = Dependencies[Hashable](), dict[Node, _Group](), list[Node]()
    opened: dict[tuple[Family, Frame], list[_Group]] = {}

    def joins(end: End, own: _Group, group: _Group) -> bool:
        softmax = group.softmax or own.softmax
        together = replace(group, softmax=softmax, ends=[*group.ends, end])
        if softmax and not {*softmax.weights, *softmax.unchanged}.issuperset(together.ends):
            return False
        if together.clocks(target) > group.clocks(target) + own.clocks(target):
            return False
        dependencies.add(together, [value.node for value in replace(together, ends=[end]).needs()])
        if fits := dependencies.can_merge(together, group):
            dependencies.merge(together, group, group)
            group.softmax, group.ends = softmax, together.ends
        return fits

    for node in graph.nodes:
        before: list[Hashable] = [operand.node for operand in node.operands]
        if node in openers:
            end, own = openers[node]
            others = opened.setdefault((own.family, own.frame), [])
            if not (group := next((each for each in others if joins(end, own, each)), None)):
                others.append(group := own)
                dependencies.add(own, [value.node for value in own.needs()])
            groups[node], before = group, [group, *(value.node for value in replace(own, softmax=None).needs())]
        elif node in graph.effects:
            before, effects = before + effects[-1:], [node]
        dependencies.add(node, before)
    return groups


def _in_order(graph: Graph, groups: Mapping[Node, _Group]) -> Graph:
    """The same graph, but that what a sweep needs comes before its first end."""
    effects, placed = dict(zip(graph.effects[1:], graph.effects)), dict[Node, None]()
    needs = {group: [value.node for value in group.needs()] for group in set(groups.values())}
    pending = graph.nodes[::-1]
    while pending:
        node = pending[-1]
        earlier = [*(each.node for each in node.operands), *needs.get(groups.get(node), ()), effects.get(node)]  # type: ignore[arg-type]
        if missing := [each for each in earlier if each and each not in placed]:
            pending += sorted(set(missing), key=lambda each: -each.serial)
        else:
            placed.setdefault(pending.pop())
    return graph.in_order(list(placed))


def sweep_products(graph: Graph, target: Target, tuning: Tuning, *, rewrites: bool, in_loop: bool = False) -> Graph:
    """`rewrites` allows a softmax to be taken online."""
    if not (
        target.has_warpgroup_products
        and tuning.fuse
        and tuning.tiled_products is not False
        and contains(graph, ops.Dot)
    ):
        return graph
    smallest = 0 if tuning.tiled_products else _SMALLEST_IN_LOOP if in_loop else _SMALLEST

    def candidates() -> list[Node]:
        return [node for node in graph.nodes if is_shallow(node, target) and node.results[0].type.size >= smallest]

    graph = expose(graph, {node.results[0] for node in candidates()}, rewrites=rewrites)
    taken, openers = set[Node](), dict[Node, tuple[End, _Group]]()
    for node in candidates():
        family = None if node in taken else find_family(node, graph, target, taken)
        nodes = family.members | {end.node for end in family.ends} if family else set()
        if family and taken.isdisjoint(nodes) and (found := _openers(family, target, tuning, rewrites)):
            openers |= {end.node: (end, group) for end, group in found.items()}
            taken |= nodes
    groups = _grouped(graph, openers, target) if openers else {}
    new: dict[Value, Value] = {}
    swept: dict[_Group, Mapping[End | tuple[End, str], Sequence[Value]]] = {}

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        """The members are copied like the rest, but are left without a use."""
        if not new:
            new.update((value, make(value.op)[0]) for value in graph.parameters)
        if group := groups.get(node):
            if group not in swept:
                swept[group] = _as_sweep(group, new)
            results: Sequence[Value] = _finished(group, openers[node][0], swept[group], new)
        else:
            results = make(op, *operands)
        new.update(zip(node.results, results))
        return results

    def lowered(inner: Graph, looped: bool) -> Graph:
        return sweep_products(inner, target, tuning, rewrites=rewrites, in_loop=in_loop or looped)

    return rebuild_with_inner(_in_order(graph, groups) if groups else graph, rule if groups else None, lowered)
