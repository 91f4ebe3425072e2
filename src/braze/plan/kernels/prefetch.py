"""A loop's kernel reads the inputs of several iterations at once. It would otherwise wait for memory in each of them.

A thread that works alone unrolls a light loop, and keeps the inputs in registers. A team keeps them in shared memory:

    for i < 1000:                      for chunk < 50:
      h = f(h, xs[i])        =>          rows = xs[20 * chunk : 20 * chunk + 20]
                                         for j < 20: h = f(h, rows[j])

Long work on a few elements that needs no carry, such as drawing a random number, is also done for a chunk at once.
Each thread then takes other iterations, where all would have repeated the same one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from braze.cost.tuning import Tuning
from braze.ir import build, movement, ops
from braze.ir.expr import linearise
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Value, inline, make, rebuild, rewrite
from braze.ir.indexing import IndexMap, axes, start_variables
from braze.ir.types import is_integer
from braze.passes.counted_loops.all_iterations import Batch
from braze.passes.counted_loops.loop import CountedLoop, bytes_of, chain_cost, read_row
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import computable_from, parameters_read, reachable
from braze.plan.fusion.partition import is_call
from braze.plan.fusion.recompute import cost_of
from braze.plan.kernels.team import Team

_MOST_COST = 96
"""A thread unrolls only iterations that cost no more than this."""
_MOST_ELEMENTS = 48
_SHORTEST_CHUNK = 4
_LONG_CHAIN = 24
_CHUNK_BYTES = 128
"""A chunk may have this many bytes for each thread of its team."""
_ARITHMETIC = (ops.Constant, ops.Iota, ops.View, ops.Elementwise)


def _counters(body: Graph) -> list[int]:
    """The scalar integer carries that depend on no other."""
    count = len(body.results)
    return [
        index
        for index, result in enumerate(body.results)
        if not result.shape
        and is_integer(result.dtype)
        and all(read == index or read >= count for read in parameters_read([result.node], set()))
    ]


def _early_reads(body: Graph, counters: Sequence[int]) -> list[Value]:
    """The gathers from invariants at places that the counters decide."""
    given = [*(body.parameters[index] for index in counters), *body.parameters[len(body.results) :]]
    known = computable_from(given, body, lambda node: isinstance(node.op, (*_ARITHMETIC, ops.Gather)))
    return [node.results[0] for node in body.nodes if isinstance(node.op, ops.Gather) and node.results[0] in known]


def _in_blocks(op: ops.While, operands: Sequence[Value], most: int) -> Sequence[Value] | None:
    body, count, iterations = op.body, len(op.body.results), op.trip_count or 0
    if any(map(is_call, body.nodes)):
        return None
    work = (cost_of(node) * node.operands[-1].type.size for node in body.nodes if node.operands)
    reads = _early_reads(body, counters := _counters(body))
    block = min(most, iterations // 2, _MOST_ELEMENTS // max(sum(read.type.size for read in reads), 1))
    if not reads or block < 2 or sum(work) > _MOST_COST:
        return None
    early = Graph(body.parameters, [*(body.results[index] for index in counters), *reads])

    def several_iterations(_: Value, *given: Value) -> Sequence[Value]:
        ahead, loaded = list(given), []
        for _iteration in range(block):
            values = inline(early, ahead)
            loaded += values[len(counters) :]
            for index, value in zip(counters, values):
                ahead[index] = value
        held = iter(make(ops.Barrier(), *loaded))

        def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            return [next(held)] if node.results[0] in reads else make(op, *operands)

        state = list(given)
        for _iteration in range(block):
            state[:count] = inline(body, state, rule)
        return state[:count]

    carries = build.counted_loop(iterations // block, several_iterations, *operands)
    return _rest(body, iterations % block, [*carries, *operands[count:]])


def _scanned_reads(loop: CountedLoop) -> list[Value]:
    """The gathers from invariants whose starts are either fixed or functions of the iteration."""

    def is_known(start: Value, extent: int) -> bool:
        index = loop.indices.get(start)
        return start not in loop.varying or (index is not None and index.low >= 0 and index.high < extent)

    gathers = (node.results[0] for node in loop.op.body.nodes if isinstance(node.op, ops.Gather))
    return [
        read
        for read in gathers
        if read in loop.varying and read.operands[0] in loop.invariants
        if all(map(is_known, read.operands[1:], cast(ops.Gather, read.op).map.starts))
    ]


def _chunk_of(read: Value, loop: CountedLoop, length: int, chunk: Value, given: Sequence[Value]) -> Value:
    """What `read` gives in `length` iterations, as rows. `given` stands for the parameters of the loop's body."""
    assert isinstance(read.op, ops.Gather)
    index_map, shape = read.op.map, (length, *read.shape)
    fixed = [(start, extent) for start, extent in zip(read.operands[1:], index_map.starts) if start not in loop.varying]
    extents = (loop.iterations // length, *(extent for _, extent in fixed))
    number, *others = (variable.expr for variable in start_variables(extents))
    iteration, remaining = {loop.iteration: number * length + axes(shape)[0]}, iter(others)
    starts = [
        loop.indices[start].substitute(iteration) if start in loop.varying else next(remaining)
        for start in read.operands[1:]
    ]
    position = index_map.at(linearise(axes(shape)[1:], read.shape), starts)
    table, *values = inline(Graph(loop.op.body.parameters, [read.operands[0], *(start for start, _ in fixed)]), given)
    repeated = (movement.broadcast(value, shape, range(1, len(shape))) for value in values)
    return make(ops.Gather(IndexMap(shape, position, extents)), table, build.full(shape, chunk), *repeated)[0]


def _computed_ahead(loop: CountedLoop, reads: Sequence[Value], threads: int) -> list[Value]:
    """The last values of long chains that start from the `reads` and the counters, and leave most threads idle."""
    body, depths = loop.op.body, dict.fromkeys([*loop.given, *reads], 0)
    for node in body.nodes:
        if isinstance(node.op, _ARITHMETIC) and all(operand in depths for operand in node.operands):
            (value,) = node.results
            if value not in loop.varying or 2 * value.type.size <= threads:
                depths[value] = chain_cost(node) + max((depths[operand] for operand in node.operands), default=0)
    return [value for value, depth in depths.items() if depth >= _LONG_CHAIN and value in loop.varying]


def _needed(body: Graph, offered: Sequence[Value]) -> list[Value]:
    """The `offered` values that the body would still use, if it were given them all."""
    cut = {value.node for value in offered}
    rest = reachable([*(result.node for result in body.results), *body.effects], cut)
    used = {*body.results, *(operand for node in rest for operand in node.operands)}
    return [value for value in offered if value in used]


def _in_chunks(loop: CountedLoop, threads: int, most_iterations: int, most_bytes: int) -> Sequence[Value] | None:
    body, count, reads = loop.op.body, len(loop.carries), _scanned_reads(loop)
    held = _needed(body, [*reads, *_computed_ahead(loop, reads, threads)])
    most = min(most_iterations, loop.iterations // 2, most_bytes // max(bytes_of(held), 1)) // 2 * 2
    if not held or most < _SHORTEST_CHUNK or any(isinstance(node.op, ops.While) for node in body.nodes):
        return None
    # An even length that divides the count spares a copy of the body.
    length = next((each for each in range(most, most // 3, -2) if loop.iterations % each == 0), most)

    def iteration(row: Value, *given: Value) -> Sequence[Value]:
        parameters, chunks = given[: -len(held)], given[-len(held) :]
        return build.inline_given(body, parameters, {value: read_row(rows, row) for value, rows in zip(held, chunks)})

    def one_chunk(chunk: Value, *given: Value) -> Sequence[Value]:
        batch = Batch(replace(loop, operands=given, iterations=length), {})
        for index, counter in loop.counters.items():
            steps = build.iota((length,), axes((length,))[0] * counter.step, given[index].dtype)
            batch.give(loop.carries[index], build.apply(Fn.ADD, steps, given[index]))
        for read in reads:
            batch.give(read, _chunk_of(read, loop, length, chunk, given))
        return build.counted_loop(length, iteration, *given, *map(batch.rows, held))

    carries = build.counted_loop(loop.iterations // length, one_chunk, *loop.operands)
    return _rest(body, loop.iterations % length, [*carries, *loop.operands[count:]])


def _rest(body: Graph, iterations: int, operands: Sequence[Value]) -> Sequence[Value]:
    if not iterations:
        return operands[: len(body.results)]
    return build.counted_loop(iterations, lambda _, *given: inline(body, given), *operands)


def prefetch_inputs(graph: Graph, team: Team, tuning: Tuning, room: int) -> Graph:
    """The team may use `room` bytes of shared memory."""

    def rule(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        found = None
        if isinstance(op, ops.While) and team.threads == 1:
            found = _in_blocks(op, operands, tuning.prefetched_iterations)
        elif loop := CountedLoop.of(op, operands, MemoryBudget()):
            found = _in_chunks(loop, team.threads, tuning.chunk_iterations, min(room, _CHUNK_BYTES * team.threads))
        return found or make(op, *operands)

    return rebuild(graph, rule) if team.threads == 1 else rewrite(graph, lambda _: rule)
