"""Moves work that no later iteration depends on below the loop, which then stores what that work reads.

    while (h, ys; w):                   while (h, hs):
      ys[i] = dot h, w          =>        hs[i] = h
      next h = ...                        next h = ...
                                        ys = dot hs, w

Such work is either an output that the loop stacks, or a term of a carry that only accumulates (see `sums`).
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from braze.cost.machine import Machine
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Parameter, Value, inline
from braze.ir.types import I32
from braze.passes.counted_loops.all_iterations import Batch, is_movable, temporary_bytes, work
from braze.passes.counted_loops.loop import CountedLoop, bytes_of, empty_rows, extended_loop, repeated_cost, write_row
from braze.passes.counted_loops.sums import Accumulation, Term, WiderTypes, find_accumulations
from braze.passes.patterns import reachable, without_reshape

_CHEAP = 8
_SMALL_ROW = 16 << 10
_MUCH_LARGER = 8
_WORK_PER_BYTE = Machine().byte_cost
_BYTES_OF_A_LAUNCH = Machine().launch_bytes / 2
"""Writing and reading this many bytes takes about as long as launching a kernel."""
_FEW_TOTALS = 4
"""A loop that runs as one kernel can sum this many values across its whole batch."""


@dataclass
class _Cut:
    """Divides the body between the loop and what follows it."""

    loop: CountedLoop
    inside: set[Node]
    stored: dict[Value, None] = field(default_factory=dict)
    below: set[Node] = field(default_factory=set)
    stored_bytes: int = 0
    temporary: int = 0

    def needs(self, values: Iterable[Value]) -> tuple[list[Node], list[Value]]:
        """Returns the further nodes to move and values to store, if `values` are to be known below the loop."""
        nodes: dict[Node, None] = {}
        new: dict[Value, None] = {}
        pending = list(values)
        for value in pending:
            node = value.node
            if value in self.loop.given or value in self.stored or node in self.below or node in nodes:
                continue
            if node not in self.inside or value in self.loop.repeatable or self._reads_through(value):
                nodes[node] = None
                pending += node.operands
            else:
                new[value] = None
        return list(nodes), list(new)

    def _reads_through(self, value: Value) -> bool:
        """A view is never stored where its source will do."""
        if not isinstance(value.op, ops.View):
            return False
        return value.operands[0] in self.stored or value.operands[0].type.size <= value.type.size

    def move(self, nodes: Sequence[Node], values: Sequence[Value], temporary: int = 0) -> None:
        self.below.update(nodes)
        self.temporary = max(self.temporary, temporary_bytes(nodes, self.loop), temporary)
        self.stored.update(dict.fromkeys(values))
        self.stored_bytes += bytes_of(values) * self.loop.iterations

    def keep(self, values: Iterable[Value]) -> None:
        reachable([value.node for value in values], self.inside)

    def keep_stack(self, value: Value) -> None:
        self.keep([value])
        self.stored[value] = None

    def fits(self, nodes: Sequence[Node] = (), values: Sequence[Value] = (), temporary: int = 0) -> bool:
        temporary = max(self.temporary, temporary_bytes(nodes, self.loop), temporary)
        return self.stored_bytes + bytes_of(values) * self.loop.iterations + temporary <= self.loop.most_bytes


def _terms(sums: Sequence[Accumulation]) -> list[Term]:
    return [term for accumulation in sums for term in accumulation.terms]


def _cut(loop: CountedLoop, sums: Sequence[Accumulation], stacks: Set[int]) -> _Cut:
    """Returns the cut that keeps all but the `sums` and `stacks` in the loop, with nothing moved yet."""
    body, terms = loop.op.body, _terms(sums)
    cut = _Cut(loop, {term.after.node for term in terms} | {body.results[index].node for index in loop.stacks})
    cut.keep([term.before for term in terms])
    cut.keep([value for term in terms for value in term.inputs])
    cut.keep(body.results)
    moving = {term.source.node for term in terms}
    reachable([node for node in body.nodes if node not in moving and not is_movable(node)], cut.inside)
    for index, value in loop.stacks.items():
        if index not in stacks or (value.node in cut.inside and value not in loop.repeatable):
            cut.keep_stack(value)
    return cut


def _pays(value: Value, nodes: Sequence[Node], new: Sequence[Value], returned: bool) -> bool:
    """Whether to compute a stacked value below the loop, from `new` stacks."""
    if total := sum(map(work, nodes)):
        return bytes_of(new) <= max(value.type.nbytes, _SMALL_ROW, total // _WORK_PER_BYTE)
    if new and value.type.nbytes >= max(_SMALL_ROW, _MUCH_LARGER * bytes_of(new)):  # so the whole device writes it
        return True
    # Where such a value is read, it can be computed again.
    return not new and not returned and sum(map(repeated_cost, nodes)) <= _CHEAP


def _pays_to_sum_below(accumulation: Accumulation, new: Sequence[Value]) -> bool:
    """Whether moving an accumulation is worth `new` stacks. It may be all that couples the members of a batch."""
    total = accumulation.terms[0].source.type
    if total.size <= _FEW_TOTALS:
        return bytes_of(new) < total.nbytes
    if accumulation.wide:
        return bytes_of(new) < max(total.nbytes, _BYTES_OF_A_LAUNCH)
    return bytes_of(new) + accumulation.bytes_per_iteration < _BYTES_OF_A_LAUNCH


def _choose(loop: CountedLoop, returned: Set[int], wider: WiderTypes) -> tuple[list[Accumulation], set[int]]:
    """Returns the accumulations and the stacks to compute below the loop."""
    candidates = find_accumulations(loop, wider)
    cut = _cut(loop, candidates, loop.stacks.keys())
    sums, stacks = [], set()
    for accumulation in candidates:
        (nodes, new), temporary = cut.needs(accumulation.inputs), loop.iterations * accumulation.bytes_per_iteration
        if _pays_to_sum_below(accumulation, new) and cut.fits(nodes, new, temporary):
            cut.move(nodes, new, temporary)
            sums.append(accumulation)
    for index, value in sorted(loop.stacks.items(), key=lambda item: item[1].node.serial):
        if value not in cut.stored:
            nodes, new = cut.needs([value])
            # Keeping a value that is made from work below would bring that work back into the loop.
            sources = {operand.node for node in nodes for operand in node.operands} & cut.below
            follows = not new and any(map(work, sources - cut.inside))
            is_mapped = not new and not any(operand in cut.stored for node in nodes for operand in node.operands)
            if (follows or is_mapped or _pays(value, nodes, new, index in returned)) and cut.fits(nodes, new):
                cut.move(nodes, new)
                stacks.add(index)
            else:
                cut.keep_stack(value)
    return sums, stacks


def _lagging(loop: CountedLoop, stored: Sequence[Value], returned: Set[Value]) -> dict[Value, Value]:
    """Maps each stored value that is carried into the next iteration, and stored again there, to that carry."""
    shareable = set(stored) - returned
    pairs = zip(map(without_reshape, loop.op.body.results), loop.carries)
    return {new: old for new, old in pairs if {new, old} <= shareable and not isinstance(new.op, Parameter)}


def sink(loop: CountedLoop, returned: Set[int], wider: WiderTypes) -> Sequence[Value] | None:
    """Builds the loop's results anew, if anything moves. Those in `returned` have to be whole arrays of their own."""
    sums, stacks = _choose(loop, returned, wider)
    terms = _terms(sums)
    cut = _cut(loop, sums, stacks)  # afresh, since a later choice may have kept what an earlier one moved
    cut.move(*cut.needs([*(loop.stacks[index] for index in stacks), *(v for term in terms for v in term.inputs)]))
    lagging = _lagging(loop, list(cut.stored), {value for index, value in loop.stacks.items() if index in returned})
    if not (terms or stacks or lagging or len(cut.stored) < len(loop.stacks)) or not cut.fits():
        return None
    results, rows = _storing(loop, list(cut.stored), lagging, terms)
    batch = Batch(loop, rows)
    for index, value in loop.stacks.items():
        results[index] = movement.reshape(batch.rows(value), results[index].shape)
    for accumulation in sums:
        results[accumulation.carry] = accumulation.total(batch)
    return results


def _storing(
    loop: CountedLoop, stored: Sequence[Value], lagging: dict[Value, Value], terms: Sequence[Term]
) -> tuple[list[Value], dict[Value, Value]]:
    """Builds the loop without its stacks and the `terms`. Returns its results, and the rows of the `stored` values.

    A value and the carry that lags it share one buffer, which has a row more for the initial value.
    """
    body, count, iterations = loop.op.body, len(loop.carries), loop.iterations
    laggards = set(lagging.values())
    written = [value for value in stored if value not in laggards]
    shift = 0 if loop.backwards else 1
    skipped = {term.after.node: term.after.operands.index(term.before) for term in terms}

    def buffer_for(value: Value) -> Value:
        if value not in lagging:
            return empty_rows(iterations, value)
        initial = movement.reshape(loop.operands[loop.carries.index(lagging[value])], value.shape)
        return write_row(empty_rows(iterations + 1, value), build.constant(iterations * (1 - shift), I32), initial)

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        return [operands[skipped[node]]] if node in skipped else build.remake(op, operands)

    def new_body(parameters: Sequence[Value], buffers: Sequence[Value], _: Sequence[Value]) -> list[Value]:
        carried = [loop.carries[index] if index in loop.stacks else result for index, result in enumerate(body.results)]
        values = inline(Graph(body.parameters, [*carried, *written], body.effects), parameters, rule)
        row = loop.row(parameters)
        for index, (old, buffer) in enumerate(zip(written, buffers), count):
            values[index] = write_row(buffer, build.apply(Fn.ADD, row, shift * (old in lagging)), values[index])
        return values

    results = extended_loop(loop.op, loop.operands, [buffer_for(value) for value in written], [], new_body)
    rows = dict(zip(written, results[count:]))
    for value, carry in lagging.items():
        rows[carry] = movement.slice_axis(rows[value], 0, range(1 - shift, iterations + 1 - shift))
        rows[carry] = movement.reshape(rows[carry], (iterations, *carry.shape))
        rows[value] = movement.slice_axis(rows[value], 0, range(shift, iterations + shift))
    _, built = results[0].op.graphs
    return [loop.operands[i] if built.results[i] is built.parameters[i] else results[i] for i in range(count)], rows
