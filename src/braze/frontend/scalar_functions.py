"""Combiners, comparators and mapped functions: graphs from scalars to scalars."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from braze.frontend import serial
from braze.frontend.importer import Closure, Instruction, inline_canonical
from braze.frontend.items import Tensor, convert, parts
from braze.ir import build, movement, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Parameter, Value, inline, trace
from braze.ir.indexing import identity_position
from braze.ir.types import Shape, TensorType

_SCALAR_OPS = (Parameter, ops.Constant, ops.Elementwise)
_FEW_UPDATES = 256

_Indexing = tuple[Sequence[Value], Shape, movement.Coordinates]


def _is_elementwise(graph: Graph) -> bool:
    return all(isinstance(node.op, _SCALAR_OPS) and not node.results[0].shape for node in graph.nodes)


class Function(NamedTuple):
    """`graph` takes the function's own scalars, and then the values that it has `captured` from outside."""

    graph: Graph
    captured: Sequence[Value] = ()
    commutes: bool = False
    """Known to, whether or not the graph shows it."""

    @property
    def is_plain(self) -> bool:
        """Whether an op of the graph can hold it. All others are written out where they are used."""
        return not self.captured and _is_elementwise(self.graph)

    @property
    def fn(self) -> Fn | None:
        """The function with an identity that it applies to its two scalars, if that is all it does."""
        return None if self.captured else build.combiner_function(self.graph)

    def map(self, operands: Sequence[Value]) -> list[Value]:
        """Apply it to tensors of one shape."""
        if _is_elementwise(self.graph):
            return build.map_scalars(self.graph, [*operands, *self.captured])
        return serial.map_elements(self.graph, operands, self.captured)

    def scatter(
        self,
        bases: Sequence[Value],
        updates: Sequence[Value],
        indexing: _Indexing,
        mask: Value | None,
        unique: bool = False,
    ) -> Sequence[Value]:
        """`movement.scatter`, with this as the combiner."""
        if not self.is_plain:
            return serial.scatter(self.graph, self.captured, bases, updates, indexing, mask)
        combiner = None if self.graph.results == self.graph.parameters[len(bases) :] else self.graph
        if not (combiner or unique) and len(bases) > 1 and updates[0].type.size > _FEW_UPDATES:
            mask, unique = _winners(bases[0].shape, updates[0].shape, indexing, mask), True
        return movement.scatter(bases, updates, *indexing, mask=mask, combiner=combiner, unique=unique)


def _winners(base: Shape, shape: Shape, indexing: _Indexing, mask: Value | None) -> Value:
    """One update for each position. All parts of an element must come from it, or they would have to go in order."""
    numbers = build.iota(shape, identity_position(shape))
    (claims,) = movement.scatter([build.undefined(TensorType(base, numbers.dtype))], [numbers], *indexing, mask=mask)
    won = build.apply(Fn.EQ, movement.gather(claims, shape, *indexing), numbers)
    return build.apply(Fn.AND, mask, won) if mask else won


def _without_branches(node: Node, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
    if isinstance(op, ops.Barrier):
        return operands
    if not isinstance(op, ops.Case):
        return build.remake(op, operands)
    index, *arguments = operands
    *others, results = (inline(branch, arguments, _without_branches) for branch in op.branches)
    for number, other in enumerate(others):
        results = [build.select(build.apply(Fn.EQ, index, number), *pair) for pair in zip(other, results)]
    return results


def scalar_function(graph: Graph, captured: Sequence[Value] = ()) -> Function:
    """Puts selections in place of branches, if that leaves only elementwise functions."""
    if any(isinstance(node.op, ops.Case | ops.Barrier) for node in graph.nodes):
        flat = trace(graph.parameters, lambda *values: inline(graph, values, _without_branches))
        graph = flat if _is_elementwise(flat) else graph
    return Function(graph, captured)


def scalar_region(op: Instruction, index: int) -> Function:
    closure = Closure(op, op.blocks[index : index + 1])
    return scalar_function(closure.graph(op.blocks[index]), closure.captured)


def exchanged(combiner: Graph) -> Graph:
    """The same combiner, with its left and right sides exchanged."""
    count, types = len(combiner.results), [each.type for each in combiner.parameters]
    return trace(types, lambda *values: inline_canonical(combiner, values[count:] + values[:count]))


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether two functions of the same types differ at most in the order of their nodes."""

    def both(*values: Value) -> list[Value]:
        return inline_canonical(first, values) + inline_canonical(second, values)

    results = trace(first.parameters, both).results
    return results[: len(first.results)] == results[len(first.results) :]


def _own_functions(combiner: Graph) -> list[Fn] | None:
    """The function with an identity that makes each result from its own two parameters, if all have one."""
    count = len(combiner.results)
    found = [build.combiner_function(Graph(combiner.parameters[i::count], [combiner.results[i]])) for i in range(count)]
    return [fn for fn in found if fn] if all(found) else None


def independent_combiners(combiner: Function) -> Iterator[tuple[slice, Function]]:
    """Groups of operands, each with its combiner. A sum of complex numbers is two plain sums."""
    if combiner.is_plain and (functions := _own_functions(combiner.graph)):
        for index, (fn, result) in enumerate(zip(functions, combiner.graph.results)):
            yield slice(index, index + 1), Function(build.combiner(fn, result.dtype), commutes=True)
    else:
        yield slice(None), combiner


def is_sum(op: Instruction) -> bool:
    """Whether the combiner of a reduction, a scatter or a collective only adds one pair of numbers."""
    return len(op.blocks[0].arguments) == 2 and all(
        each.fn is Fn.ADD for _, each in independent_combiners(scalar_region(op, 0))
    )


def promoted(op: Instruction, tensors: Sequence[Tensor]) -> list[Value]:
    """The parts of one tensor for each result, in the result's element type, which may be wider."""
    return [part for tensor, type in zip(tensors, op.types, strict=True) for part in parts(convert(tensor, type.dtype))]
