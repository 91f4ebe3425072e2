"""Keeps a bound on the elements of a loop's cache as it is updated, so that a sweep can skip tiles without reading it.

while (cache):                                while (cache, bound = max |cache|):
  new = scatter cache, row           =>         new = scatter cache, row
  most = max |new|                              most = max(bound, max |row|)
  next cache = new                              next cache, bound = new, most
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from braze.ir import build, ops
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Op, Rebuilt, Value, inline, make, trace
from braze.ir.indexing import identity_position
from braze.ir.ops import Results, Types
from braze.ir.types import F32, TensorType, is_float
from braze.passes.contractions.boxes import source_of
from braze.passes.counted_loops.loop import extended_loop
from braze.passes.patterns import is_overwrite, without_reshape
from braze.passes.replacement import find_nodes, replace_nodes

_BOUND = TensorType((), F32)


@dataclass(frozen=True)
class CarriedBound(Op):
    """Stands for the bound of a carry, until `carry_bounds` has added that to the loop."""

    def result_types(self, operands: Types) -> Results:
        return (_BOUND,)


def _versions(value: Value) -> list[Value]:
    """The array and its earlier versions, newest first. Each came from the next by a scatter that overwrites."""
    found = [without_reshape(value)]
    while is_overwrite(found[-1].node):
        found.append(without_reshape(found[-1].operands[0]))
    return found


def caches_of(body: Graph) -> set[Value]:
    """All versions of the carries in which each iteration only replaces some elements."""
    chains = ((carry, _versions(result)) for carry, result in zip(body.parameters, body.results))
    return {each for carry, chain in chains if chain[-1] is carry and is_float(carry.dtype) for each in chain}


def elements(tensor: Value) -> Value:
    """A tensor that holds all of its elements, and not many more, with as few repeats as are easy to avoid."""
    base = source_of(tensor, identity_position(tensor.shape))[0].value
    return base if base.type.size <= 4 * tensor.type.size else tensor


def over_all(fn: Fn, tensor: Value) -> Value:
    return build.reduce(fn, build.convert(tensor, F32), range(len(tensor.shape)))


def magnitude(tensor: Value, caches: Container[Value] = ()) -> Value:
    """No element is larger in size. It is NaN if any is."""
    if (base := without_reshape(elements(tensor))) not in caches:
        return over_all(Fn.MAX, build.apply(Fn.ABS, build.convert(base, F32)))
    *updated, carry = _versions(base)
    (bound,) = make(CarriedBound(), carry)
    for version in reversed(updated):
        bound = build.apply(Fn.MAX, bound, magnitude(version.operands[1]))
    return bound


def _bounded_carries(loop: Node) -> list[int]:
    if not isinstance(loop.op, ops.While):
        return []
    body = loop.op.body
    return sorted({body.parameters.index(node.operands[0]) for node in body.nodes if type(node.op) is CarriedBound})


def _with_bounds(loop: Node, numbers: Sequence[int], new: Rebuilt) -> Sequence[Value]:
    op, operands = loop.op.map_graphs(carry_bounds), new.of(loop.operands)
    assert isinstance(op, ops.While)

    def next_bounds(*parameters: Value) -> list[Value]:
        results = inline(op.body, parameters)
        return [*results, *(magnitude(results[number], _versions(results[number])) for number in numbers)]

    def body(parameters: Sequence[Value], carried: Sequence[Value], _: Sequence[Value]) -> list[Value]:
        bounds = {parameters[number]: bound for number, bound in zip(numbers, carried)}

        def rule(node: Node, inner: Op, inputs: tuple[Value, ...]) -> Sequence[Value]:
            return [bounds[inputs[0]]] if type(inner) is CarriedBound else make(inner, *inputs)

        return inline(trace(operands, next_bounds), parameters, rule)

    initial = [magnitude(operands[number]) for number in numbers]
    return extended_loop(op, operands, initial, [], body)[: len(loop.results)]


def carry_bounds(graph: Graph) -> Graph:
    return replace_nodes(graph, find_nodes(graph, _bounded_carries), _with_bounds)
