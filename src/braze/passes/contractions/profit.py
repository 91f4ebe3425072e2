"""Chooses the frame in which each end of a family is swept, and whether the family is worth sweeping at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from braze.cost.tensor_cores import GRANULE, Work, best_tiling, library_clocks, pass_clocks
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.ir.graph import Graph, Value
from braze.ir.sizes import ceil_div
from braze.passes.contractions.direct import direct_clocks
from braze.passes.contractions.families import End, Family
from braze.passes.contractions.frames import Frame, frame_for
from braze.passes.contractions.functions import Varies, part_of, side_variation, variation, with_function
from braze.passes.contractions.magnitudes import elements
from braze.passes.contractions.skipping import find_mask
from braze.passes.contractions.softmax import Softmax, find_softmax, quickened
from braze.passes.patterns import parameters_read, without_reshape
from braze.passes.products.library_calls import dimensions
from braze.runtime.target import Target

_SHORTEST_PART = 2 * GRANULE
_SKIPPED_SHARE = 0.35
"""What a mask is expected to save."""
_TOO_MUCH_TO_STORE = 1 << 30
_LANES = 256
"""The lanes of a multiprocessor, doubled because half of a kernel's arithmetic hides behind its loads."""


def sides_in(family: Family, frame: Frame) -> list[Varies]:
    return [side_variation(value, position.variables, frame.rows, frame.columns) for value, position in family.sides]


@dataclass(eq=False)
class Group:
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
        count, sides = len(self.family.transients), sides_in(self.family, self.frame)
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
        return best[0] + is_partial * pass_clocks(1.5 * partials, target) if best else float("inf")

    def inputs(self, values: Sequence[Value]) -> list[Value]:
        """The tensors that some values of the family's function, or of this one, are computed from."""
        tensors = [
            *(each.node.operands for each in self.family.transients),
            *([side.value] for side in self.family.sides),
        ]
        return [each for index in parameters_read([value.node for value in values], set()) for each in tensors[index]]

    def needs(self) -> list[Value]:
        return self.inputs(self.taken()) + [end.factor for end in self.ends if end.is_product]


def _settled(frame: Frame, family: Family, ends: Sequence[End], target: Target, forced: bool) -> tuple[Frame, bool]:
    """The frame in which some ends run best, and whether it is bounded by a mask."""

    def clocks(candidate: Frame) -> float:
        return sum(
            Group(family, candidate, False, None, [end]).clocks(target)
            for end in ends
            if end.is_product or not has_product
        )

    def in_best_parts(whole: Frame) -> Frame:
        batch, rows, columns = whole.shape
        most = min(columns // _SHORTEST_PART, 4 * target.cores // (batch * ceil_div(rows, GRANULE)))
        counts = [parts for parts in range(2, most + 1) if columns % (8 * parts) == 0]
        return min((replace(whole, parts=parts) for parts in (1, *counts[:: -max(len(counts) // 4, 1)])), key=clocks)

    has_product, single = any(end.is_product for end in ends), frame.with_single_digits()
    best, mask = in_best_parts(frame), find_mask(family.function, variation(family.function, sides_in(family, single)))
    if not mask or single.shape[2] < _SHORTEST_PART:
        return best, False
    single = in_best_parts(single)
    operands = (operand for each in family.transients for operand in each.node.operands)
    unknown = sum(each.type.nbytes for each in operands if without_reshape(elements(each)) not in family.caches)
    bounded = (1 - _SKIPPED_SHARE) * clocks(single) + pass_clocks(1.5 * unknown, target) + pass_clocks(0, target)
    return (single, True) if forced or bounded < clocks(best) else (best, False)


def first_groups(family: Family, target: Target, tuning: Tuning, rewrites: bool) -> dict[End, Group] | None:
    """For each end, the group that it would open. None if the family is better stored."""
    by_frame: dict[Frame, list[End]] = {}
    for end in family.ends:
        if not (frame := frame_for(family, end)):
            return None
        by_frame.setdefault(frame, []).append(end)

    def softmaxes() -> Iterator[Softmax]:
        for frame, ends in by_frame.items() if rewrites else ():
            varies = variation(family.function, sides_in(family, frame))
            yield from filter(None, (find_softmax(family, end, ends, varies) for end in ends))

    family = quickened(family, list(softmaxes())) if rewrites else family
    peaks, groups = {softmax.peak: softmax for softmax in softmaxes()}, dict[End, Group]()
    for frame, ends in by_frame.items():
        settled = _settled(frame, family, ends, target, bool(tuning.tiled_products))
        groups |= {end: Group(family, *settled, peaks.get(end), [end]) for end in ends}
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
        work = Work(batch, m, k, size, (n,))
        total += direct_clocks(work, target)[0] if target.has_warpgroup_products else library_clocks(work, target)
    # Rows that are reduced are read again. If the results of that are used here, new rows are written too.
    reductions = sum(not end.is_product for end in family.ends)
    passes = min(reductions, len(family.transients)) * (2 if reductions < len(family.ends) else 1)
    total += (
        sum(node.op.fn.cost for node in family.function.nodes if isinstance(node.op, ops.Elementwise))
        * products[0].results[0].type.size
        / (_LANES * target.cores)
    )
    return total + (pass_clocks(passes * products[0].results[0].type.nbytes, target) if passes else 0)
