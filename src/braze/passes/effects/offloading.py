"""Turns moves between memories into transfers, and marks the buffers that are to be on the host.

    while i: ys[i] = move x to the host     =>      while i: transfer x to row i of ys, which lies on the host

A value that is moved to the host and stacked there, as `scan` stacks what `checkpoint` offloads, goes straight to its
row. A row that is moved back comes straight from there. Where the row is not known before the program runs, a kernel
writes or reads it across the bus.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from braze.ir import ops
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, make, once_for_each, rebuild
from braze.ir.indexing import identity_position
from braze.ir.placement import Move, OnHost
from braze.ir.types import elements_per_byte
from braze.passes.counted_loops.loop import CountedLoop
from braze.passes.library import LibraryOp
from braze.passes.memory_budget import MemoryBudget
from braze.passes.patterns import is_overwrite, is_unmasked, without_reshape
from braze.passes.replacement import contains
from braze.runtime.libraries.transfer import Transfer

Flags = tuple[bool, ...]
"""For each of some values, whether it is on the host."""
_MOST_UNROLLED = 200_000
"""A device unrolls a loop with transfers, so its iterations times its operations must not pass this."""


def _is_computed_on_reading(value: Value) -> bool:
    return isinstance(without_reshape(value).op, ops.View | ops.Gather)


class _Offloader:
    def __init__(self) -> None:
        self._sites = itertools.count()
        self._host_values = once_for_each(self._find_host_values)

    def _find_host_values(self, graph: Graph, parameters: Flags) -> set[Value]:
        found = set(itertools.compress(graph.parameters, parameters))
        for node in graph.nodes:
            found.update(itertools.compress(node.results, self._results_on_host(node, _flags(node.operands, found))))
        return found

    def _returned(self, graph: Graph, parameters: Flags) -> Flags:
        return _flags(graph.results, self._host_values(graph, parameters))

    def _results_on_host(self, node: Node, operands: Flags) -> Flags:
        match node.op:
            case Move(to_host):
                return (to_host,)
            case OnHost():
                return (True,)
            case ops.Barrier():  # which stores its operands, so that a part of a host array is fetched for it
                return tuple(flag and not _is_computed_on_reading(each) for flag, each in zip(operands, node.operands))
            case ops.View() | ops.Gather():
                return operands[:1]
            case ops.Concatenate():
                return (all(operands),)
            case ops.Scatter():
                return _either(*node.op.partition(operands)[:2])
            case ops.While():
                return self._in_body(node.op, operands)[: len(node.results)]
            case ops.Case():
                return _either(*(self._returned(branch, operands[1:]) for branch in node.op.branches))
        return ()

    def _in_body(self, op: ops.While, operands: Flags) -> Flags:
        """A carry is on the host if any iteration puts it there."""
        count = len(op.body.results)
        widened = (*_either(operands[:count], self._returned(op.body, operands)), *operands[count:])
        return operands if widened == operands else self._in_body(op, widened)

    def lowered(self, graph: Graph, parameters: Flags, loop: CountedLoop | None = None) -> Graph:
        """`graph` is the body of `loop`, if that is given."""
        host, new = self._host_values(graph, parameters), Rebuilt()

        def fetched(old: Value) -> Value:
            part = without_reshape(old)
            if not _is_computed_on_reading(old):
                return self._copy(new[old], old, Transfer(False))
            if transfer := _transfer(part.node, loop, to_host=False):
                return self._copy(new[part.operands[0]], old, transfer)
            return make(ops.Barrier(), new[old])[0]

        def marked(node: Node, results: Sequence[Value]) -> list[Value]:
            """An update of what is on the host needs no mark, which would hide from the planner that it is in place."""
            updated = () if isinstance(node.op, ops.Case) else node.operands
            marks = host.intersection(node.results) - {old for old, base in zip(node.results, updated) if base in host}
            return [make(OnHost(), new)[0] if old in marks else new for old, new in zip(node.results, results)]

        def lower(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
            flags = _flags(node.operands, host)
            match op:
                case Move(to_host) if to_host == flags[0]:
                    return operands
                case Move(to_host=False):
                    return [fetched(node.operands[0])]
                case Move():
                    return make(OnHost(), self._copy(operands[0], operands[0], Transfer(True)))
                case ops.Barrier() if not isinstance(op, OnHost):
                    leaves_host = [flag and result not in host for flag, result in zip(flags, node.results)]
                    return make(op, *(fetched(old) if f else new[old] for f, old in zip(leaves_host, node.operands)))
                case ops.Scatter() if any(result in host for result in node.results):
                    bases, updates, rest = op.partition(operands)
                    if transfer := _transfer(node, loop, to_host=True):
                        return marked(node, [self._store(bases[0], _before_moving(updates[0]), transfer)])
                    operands = (*bases, *map(_before_moving, updates), *rest)
                case ops.While():
                    inside, counted = self._in_body(op, flags), CountedLoop.of(op, node.operands, MemoryBudget())
                    op = replace(op, condition=self.lowered(op.condition, inside))
                    op = replace(op, body=self.lowered(op.body, inside, counted))
                case ops.Case():
                    op = op.map_graphs(lambda branch: self.lowered(branch, flags[1:]))
                case _:
                    return make(op, *operands)
            return marked(node, make(op, *operands))

        return rebuild(graph, lower, new) if any(parameters) or contains(graph, Move) else graph

    def _copy(self, source: Value, like: Value, transfer: Transfer) -> Value:
        return make(LibraryOp(replace(transfer, site=next(self._sites)), (like.type,)), source)[0]

    def _store(self, base: Value, value: Value, transfer: Transfer) -> Value:
        op = LibraryOp(replace(transfer, site=next(self._sites)), (base.type,), updates_last=True)
        return make(op, value, base)[0]


def _flags(values: Sequence[Value], host: set[Value]) -> Flags:
    return tuple(value in host for value in values)


def _either(*flags: Sequence[bool]) -> Flags:
    return tuple(map(any, zip(*flags)))


def is_store(op: Op) -> bool:
    """Whether it copies to the host."""
    return isinstance(op, LibraryOp) and isinstance(op.call, Transfer) and op.call.to_host


def _before_moving(value: Value) -> Value:
    """A value that has just been moved to the host, and perhaps rearranged there, as it is on the device."""
    if isinstance(value.op, ops.View | ops.Concatenate):
        return make(value.op, *map(_before_moving, value.operands))[0]
    store = value.operands[0] if isinstance(value.op, OnHost) else value
    is_whole = is_store(store.op) and len(store.operands) == 1
    return store.operands[0] if is_whole else value


def _transfer(node: Node, loop: CountedLoop | None, to_host: bool) -> Transfer | None:
    """A View, Gather or Scatter of one run of elements is a transfer, if its start is fixed or strides in the loop."""
    op = node.op
    assert isinstance(op, ops.View | ops.Gather | ops.Scatter)
    if isinstance(op, ops.Scatter) and not (is_overwrite(node) and is_unmasked(node)):
        return None
    index_map = op.map
    is_short = loop and loop.iterations * len(loop.op.body.nodes) <= _MOST_UNROLLED
    position = index_map.position if not index_map.starts else loop.position(node) if loop and is_short else None
    if position is None:
        return None
    first, width = position - identity_position(index_map.shape), node.results[0].dtype.itemsize
    per_byte = elements_per_byte(node.results[0].dtype)
    if math.gcd(first.alignment, math.prod(index_map.shape)) % per_byte:  # A copy moves only whole bytes.
        return None
    first //= per_byte
    if not first.variables:
        return Transfer(to_host, width * first.low)
    if not (loop and first.is_affine and set(first.variables) == {loop.iteration}):
        return None
    stride = first.stride(loop.iteration) or 0
    return Transfer(to_host, width * (first.low if stride > 0 else first.high), width * stride, loop.iterations)


def lower_moves(graph: Graph) -> Graph:
    """No later pass may reorder the iterations of a loop, or move work out of one, since transfers count their runs."""
    return _Offloader().lowered(graph, (False,) * len(graph.parameters))
