"""Cuts a graph into stages and calls, deciding which values are stored and which are recomputed.

The graph is walked from its results back, carrying for each value the stages and positions that want
it. A value that is wanted once is inlined for free, however many uses it has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from braze.cost.tuning import Tuning
from braze.ir import build, ops
from braze.ir.accesses import Access, indexed_position, operand_accesses
from braze.ir.expr import Expr, linearise, var
from braze.ir.factors import factorise, fresh_axis
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Value
from braze.ir.interning import memoised, once_a_program
from braze.ir.types import BF16, F16, F32, F64, Shape, is_float
from braze.passes.patterns import as_view
from braze.passes.rows.ops import RowOp
from braze.plan.fusion.recompute import INLINABLE, Recipes, cost_of, is_literal, is_transparent
from braze.plan.fusion.stage import ROOTS, Stage, size_of

_IN_KERNELS = (*INLINABLE, *ROOTS, Parameter, ops.Constant, ops.Undefined)
_MOST_POSITIONS = 16
_MOST_VERSIONS = 8
_LEAST_REUSE = 16
_SPARSE = 8
_MOVES_OF_STORING = 3  # One write and two reads.
MOST_BUFFERS = 448
"""A CUDA kernel takes 4 KB of parameters, so 512 addresses. The rest is for outputs, workspace and symbols."""

Coordinates = Callable[[Shape], list[Expr]]


def storage(value: Value) -> Value:
    """The value whose memory holds this one: a reshape has none of its own."""
    while (
        isinstance(value.op, ops.View) and value.op.map.is_identity and value.type.size == value.operands[0].type.size
    ):
        value = value.operands[0]
    return value


def updates_of(stages: Iterable[Stage]) -> list[tuple[Value, Value]]:
    """Pairs of an array that a scatter among `stages` changes in place, and the result that this becomes."""
    return [(storage(base), new) for stage in stages for base, new in zip(stage.bases, stage.outputs)]


def is_call(node: Node) -> bool:
    """Whether it runs outside generated kernels, with all its operands in memory."""
    return not isinstance(node.op, _IN_KERNELS)


@dataclass(frozen=True)
class Staging:
    stages: list[Stage]
    calls: list[Node]


def find_stages(graph: Graph, tuning: Tuning) -> Staging:
    return _Stager(graph, tuning, fresh_coordinates).run()


@once_a_program
def outline_stages(graph: Graph, tuning: Tuning) -> Staging:
    """Stages that are only to be measured. They share their axes, which saves most of the index algebra, and may be
    those of an equal graph.
    """
    return _Stager(graph, tuning, _shared_coordinates).run()


@memoised
def _shared_coordinates(shape: Shape) -> list[Expr]:
    return [var(f"b{axis:08}", extent) for axis, extent in enumerate(shape)]  # as long as the names of fresh axes


def fresh_coordinates(shape: Shape) -> list[Expr]:
    return [fresh_axis(extent).expr for extent in shape]


def reduction_stage(node: Node, coordinates_of: Coordinates = fresh_coordinates) -> Stage:
    assert isinstance(node.op, ops.Reduce)
    inputs = node.operands[: len(node.results)]
    coordinates = coordinates_of(inputs[0].shape)
    kept = [coordinate for axis, coordinate in enumerate(coordinates) if axis not in node.op.axes]
    point, destination = linearise(coordinates, inputs[0].shape), linearise(kept, node.results[0].shape)
    return Stage(node, inputs, point, node.results, destination)


def copy_stage(source: Value, destination: Value) -> Stage:
    point = fresh_axis(source.type.size).expr
    return Stage(destination.node, (source,), point, (destination,), point, [Access(source, point)])


def _domain(stage: Stage) -> int:
    return stage.sources[0].type.size


def _adds_to_zeros(scatter: Node) -> bool:
    assert isinstance(scatter.op, ops.Scatter)
    fill = build.uniform_value(base := scatter.operands[0])
    adds = build.combiner_function(scatter.op.combiner) is Fn.ADD and base.dtype in (BF16, F16, F32, F64)
    return adds and fill is not None and not any(fill.tobytes())


def _versions(base: Value) -> list[Value]:
    """The array that a scatter updates, as it is now and as it was before each of the last few updates."""
    versions = [storage(base)]
    while isinstance((last := versions[-1]).op, ops.Scatter) and len(versions) < _MOST_VERSIONS:
        versions.append(storage(last.operands[last.index]))
    return versions


class _Stager:
    def __init__(self, graph: Graph, tuning: Tuning, coordinates: Coordinates) -> None:
        self.graph, self.tuning, self.coordinates = graph, tuning, coordinates
        self.in_memory = {storage(result) for result in graph.results}
        self.calls: list[Node] = []
        for node in graph.nodes:
            if isinstance(node.op, INLINABLE):
                continue
            if is_call(node):
                self.calls.append(node)
                self.in_memory.update(map(storage, node.operands))
            elif isinstance(node.op, ops.Scatter):
                self.in_memory.update(map(storage, node.op.partition(node.operands)[0]))
            elif isinstance(node.op, RowOp):
                self.in_memory.update(storage(node.operands[index]) for index in node.op.updated)
        self.recipes = Recipes(graph, self.in_memory, tuning)
        self.wanted: dict[Value, dict[tuple[Stage, Expr], None]] = defaultdict(dict)
        self.leaves: dict[Stage, set[Value]] = defaultdict(set)
        """What each stage would read if nothing more were inlined into it."""
        self.copied: set[Value] = set()
        """Views that their users read from a copy."""
        self.stages: list[Stage] = []

    def run(self) -> Staging:
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, INLINABLE):
                self._visit_inlinable(node.results[0])
                continue
            for result in node.results:
                if not is_literal(result):
                    self._read(result)
            if isinstance(node.op, ROOTS):
                self._start_stages(node)
        stages = [
            stage.substitute(factorise([stage.destination, *[read.position for read in stage.reads]]))
            for stage in reversed(self.stages)
        ]
        return Staging(stages, self.calls)

    def _read(self, value: Value) -> None:
        for stage, position in self.wanted.pop(value, ()):
            stage.reads.append(Access(value, position))

    def _start(self, stage: Stage) -> None:
        self.stages.append(stage)
        for source in stage.sources:
            self.wanted[source][stage, stage.point] = None

    def _visit_inlinable(self, value: Value) -> None:
        reason = "" if value in self.in_memory else self._reason_to_store(value)
        if reason is not None:
            if reason or not is_transparent(value) or value in self.copied:
                self._read(value)
            point = linearise(self.coordinates(value.shape), value.shape)
            self._start(Stage(value.node, (value,), point, (value,), point, why_stored=reason))
        cost, wanted = cost_of(value.node), self.wanted
        loaded = [operand for operand in value.operands if operand.operands or not is_literal(operand)]
        for stage, position in wanted.pop(value, ()):
            stage.cost += cost
            leaves = self.leaves[stage]
            leaves.discard(value)
            leaves.update(loaded)
            for operand, operand_position in operand_accesses(value, position):
                wanted[operand][stage, operand_position] = None

    def _reason_to_store(self, value: Value) -> str | None:
        wanted, tuning = self.wanted[value], self.tuning
        for _, position in wanted:
            if len(position.key) > build.LONGEST_POSITION and not isinstance(value.op, ops.View | ops.Iota):
                return "its users' index arithmetic has grown too long"
        if not wanted or is_transparent(value):
            return None
        if not tuning.fuse:
            return "fusion is turned off"
        if len(wanted) == 1:  # as most values are, which makes the rest of the questions needless
            ((stage, _),) = wanted
            if _domain(stage) <= value.type.size:
                return self._limit_reached(stage)
        users = Counter(stage for stage, _ in wanted)
        is_streamed = value.type.size >= tuning.smallest_streamed_value
        takes_parts = {
            stage for stage, count in users.items() if is_streamed and count * _domain(stage) <= value.type.size
        }
        # Such as a diagonal or two of it.
        is_sampled = len(wanted) <= _MOST_POSITIONS and _SPARSE * sum(_domain(s) for s, _ in wanted) <= value.type.size
        takes_parts |= set(users) if is_sampled else set()
        if len(wanted) > 1 and value in self.recipes.costly and not (is_sampled or (len(users) == 1 and takes_parts)):
            return "it has several uses, and costs more to recompute than to read"
        recipe = self.recipes.computing(value)
        repeats = len(users) > 1 and any(isinstance(stage.node.op, RowOp | ops.Scatter) for stage in users)
        if (
            is_streamed
            and repeats
            and recipe
            and recipe.cost > _MOVES_OF_STORING * value.dtype.itemsize * tuning.machine.byte_cost
        ):
            return "it has several uses, and costs more to recompute than to read"
        for stage, positions in users.items():
            domain = _domain(stage)
            small = domain <= tuning.small_domain
            if reason := self._limit_reached(stage):
                return reason
            if positions <= _MOST_POSITIONS and (stage in takes_parts or self._pays_to_repeat(value, stage, positions)):
                continue
            is_slight = recipe is not None and recipe.data_cost <= 2
            if positions > _MOST_POSITIONS or (positions > (4 if small else 1) and not is_slight):
                return "one user reads it at several positions"
            trivial = recipe is not None and recipe.is_trivial(tuning)
            if trivial and recipe and recipe.data_cost and self._is_bound_by_arithmetic(stage, recipe.data_cost):
                trivial = False
            if not small and not trivial and domain > 1.5 * value.type.size:
                return "it is broadcast, so each element would be computed many times"
        return None

    def _limit_reached(self, stage: Stage) -> str | None:
        if stage.cost > self.tuning.max_cost or len(stage.reads) > self.tuning.max_buffers:
            return "its user is at the limit of code or of inputs"
        return "its user is at the limit of a kernel's arguments" if len(self.leaves[stage]) >= MOST_BUFFERS else None

    def _is_bound_by_arithmetic(self, stage: Stage, added_cost: int) -> bool:
        """Whether it is a product that reuses both operands often, and would take longer than a launch to add this."""
        if not stage.sums_products or _domain(stage) * added_cost <= self.tuning.machine.launch_cost:
            return False
        reached = (as_view(operand)[1].variables for operand in stage.sources[0].operands)
        return all(_LEAST_REUSE * size_of(axes) <= _domain(stage) for axes in reached)

    def _pays_to_repeat(self, value: Value, stage: Stage, positions: int) -> bool:
        """Whether computing each element of a large value a few times is quicker than writing and reading it."""
        recipe, size = self.recipes.computing(value), value.type.size
        if recipe is None or size < self.tuning.smallest_streamed_value or not recipe.reads_no_more_than(value):
            return False
        repeated_cost = (positions * _domain(stage) / size - 1) * (recipe.cost + len(recipe.inputs))
        return repeated_cost <= 2 * value.dtype.itemsize * self.tuning.machine.byte_cost

    def _start_stages(self, node: Node) -> None:
        op, results = node.op, node.results
        if isinstance(op, ops.Reduce):
            stage = reduction_stage(node, self.coordinates)
            stage.sums_products = self._sums_products(op, stage.sources[0])
            self._start(stage)
            for identity in node.operands[len(results) :]:
                self.wanted[identity][stage, Expr()] = None
        elif isinstance(op, ops.Scatter):
            bases, updates, (mask, *starts) = op.partition(node.operands)
            point = linearise(self.coordinates(op.map.shape), op.map.shape)
            stage = Stage(node, (*updates, mask, *starts), point, results, indexed_position(op.map, starts, point))
            stage.ignores_zeros = _adds_to_zeros(node)
            self._start(stage)
            for source in (*updates, mask, *starts):
                self._detach(source, {version for base in bases for version in _versions(base)})
            for update, base in zip(updates, bases):
                self._copy_part(update, base)
        elif isinstance(op, RowOp):
            points = {each.shape: linearise(self.coordinates(each.shape), each.shape) for each in node.operands}
            point = points[node.operands[0].shape]
            self._start(stage := Stage(node, node.operands[:1], point, results, point))
            for operand in stage.evaluated:
                self.wanted[operand][stage, points[operand.shape]] = None
        elif isinstance(op, ops.Concatenate):
            end = results[0].shape[op.axis]
            for operand in reversed(node.operands):
                end -= operand.shape[op.axis]
                coordinates = list(self.coordinates(operand.shape))
                point = linearise(coordinates, operand.shape)
                coordinates[op.axis] += end
                self._start(Stage(node, (operand,), point, results, linearise(coordinates, results[0].shape)))

    def _sums_products(self, op: ops.Reduce, source: Value) -> bool:
        is_product = isinstance(source.op, ops.Elementwise) and source.op.fn is Fn.MUL and is_float(source.dtype)
        return is_product and len(self.graph.users[source]) == 1 and build.combiner_function(op.combiner) is Fn.ADD

    def _detach(self, source: Value, bases: set[Value]) -> None:
        """Store a small update that reads a version of the scatter's base; otherwise all of that would be copied."""
        while is_transparent(source) and source.operands:
            source = source.operands[0]
        if isinstance(source.op, INLINABLE) and all(2 * source.type.size <= base.type.size for base in bases):
            recipe = self.recipes.obtaining(source)
            if recipe is None or not bases.isdisjoint(recipe.inputs):
                self.in_memory.add(source)

    def _copy_part(self, update: Value, base: Value) -> None:
        """Store an update that is a small part of the base, now or a few updates ago, as a boundary often is."""
        is_small_view = isinstance(update.op, ops.View) and 2 * update.type.size <= base.type.size
        if is_small_view and storage(update.operands[0]) in _versions(base):
            self.in_memory.add(update)
            self.copied.add(update)
