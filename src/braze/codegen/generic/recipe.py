"""Separates a small graph into its numbers and a recipe, which is what its kernel does with them."""

from typing import Literal, NamedTuple

import numpy as np

from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Memory
from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.build import LONGEST_POSITION
from braze.ir.expr import ZERO, Atom, Expr, Lookup, Minimum, Quotient, Remainder, Var, const, delinearise, linearise
from braze.ir.expr import minimum as least
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Parameter, Value
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32, F64, I32, I64, U32, U64, DType, Shape
from braze.runtime.executable.kernel import Slice

MOST_ELEMENTS = 1 << 18
"""About one for each thread that a large GPU runs at once."""
_MOST_NODES, _MOST_STEPS = 64, 400
_DIVIDEND_BITS = 31
_BITS_OF = {F32: I32, I32: I32, U32: I32, F64: I64, I64: I64, U64: I64}
"""The types of constant that become arguments, and the integers that carry them."""
_MAPS = (Parameter, ops.Constant, ops.Undefined, ops.Iota, ops.Elementwise, ops.View, ops.Gather, ops.Concatenate)

INDEX_OPS = {fn: ops.Elementwise(fn, fn.result_type(I64)) for fn in Fn}


class Step(NamedTuple):
    """Indices are int64. A load with no operand reads the first element."""

    op: ops.Elementwise | ir.Literal | Memory | Literal["argument", "point", "turn", "total"]
    """`point` is the position in the results, and `iteration` that along the reduction."""
    operands: tuple[int, ...] = ()
    """Earlier steps, or else which argument or total it is."""


class Reduction(NamedTuple):
    combiner: Combiner
    identities: tuple[int, ...]
    elements: tuple[int, ...]


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    reduction: Reduction | None
    results: tuple[tuple[Memory, int], ...]
    """The buffers that it writes come after those that it reads."""


class Separated(NamedTuple):
    recipe: Recipe
    arguments: tuple[int, ...]
    buffers: tuple[Slice, ...]
    size: int
    length: int
    """The number of results, and the length of the reduction."""


class _Unsuited(Exception):
    pass


def is_small(graph: Graph) -> bool:
    nodes = graph.nodes
    if len(nodes) + len(graph.results) > _MOST_NODES or any(isinstance(n.op, ops.While | ops.Case) for n in nodes):
        return False
    return all(0 < value.type.size <= MOST_ELEMENTS for node in nodes for value in node.results)


def separate(graph: Graph) -> Separated | None:
    """None unless one map can compute it. Its allocations are its parameters and then its results."""
    others = [node for node in graph.nodes if not isinstance(node.op, _MAPS)]
    sizes = {value.type.size for value in (*graph.results, *(node.results[0] for node in others if node.results))}
    if len(sizes) != 1 or len(others) > 1 or graph.effects or not graph.results or not is_small(graph):
        return None
    try:
        return _Separator(sizes.pop()).run(graph, *others)
    except _Unsuited:
        return None


class _Separator:
    def __init__(self, size: int) -> None:
        self._size = size
        self._steps: list[Step] = []
        self._arguments: list[int] = []
        self._buffers: dict[Slice, int] = {}
        self._elements: dict[Access, int] = {}
        self._quotients: dict[tuple[Expr, int], int] = {}
        point = Var("point", max(size, 2))  # with one value it would vanish, and scalars need kernels of their own
        self._point = point.expr
        self._indices: dict[Atom | Expr, int] = {point: self._step("point")}

    def run(self, graph: Graph, node: Node | None = None) -> Separated:
        if node and not isinstance(node.op, ops.Reduce):
            raise _Unsuited
        length = node.operands[0].type.size // self._size if node else 1
        reduction = self._reduction(node, length) if node else None
        values = [self._element(Access(result, self._point)) for result in graph.results]
        memories = [self._memory(*each) for each in enumerate(graph.results, len(graph.parameters))]
        recipe = Recipe(tuple(self._steps), reduction, tuple(zip(memories, values)))
        return Separated(recipe, tuple(self._arguments), tuple(self._buffers), self._size, length)

    def _reduction(self, node: Node, length: int) -> Reduction:
        op, count, shape = node.op, len(node.results), node.operands[0].shape
        assert isinstance(op, ops.Reduce)
        iteration = Var("turn", length)
        self._indices[iteration] = self._step("turn")
        position = self._reduced_position(shape, op.axes, iteration)
        identities = tuple(self._element(Access(value, ZERO)) for value in node.operands[count:])
        elements = tuple(self._element(Access(value, position)) for value in node.operands[:count])
        return Reduction(Combiner.of(op.combiner), identities, elements)

    def _reduced_position(self, shape: Shape, axes: tuple[int, ...], iteration: Var) -> Expr:
        if len(axes) == len(shape):  # which spares taking the iteration apart and putting it together again
            return iteration.expr
        kept = iter(delinearise(self._point, [extent for axis, extent in enumerate(shape) if axis not in axes]))
        reduced = iter(delinearise(iteration.expr, [shape[axis] for axis in axes]))
        return linearise([next(reduced if axis in axes else kept) for axis in range(len(shape))], shape)

    def _step(self, op: object, *operands: int) -> int:
        if len(self._steps) == _MOST_STEPS:
            raise _Unsuited
        self._steps.append(Step._make((op, operands)))
        return len(self._steps) - 1

    def _argument(self, number: int) -> int:
        self._arguments.append(number)
        return self._step("argument", len(self._arguments) - 1)

    def _memory(self, allocation: int, value: Value) -> Memory:
        size = round_up(value.type.nbytes, 4 if value.type.is_packed else 1)  # Atomics write those, a word at a time.
        number = self._buffers.setdefault(Slice(allocation, 0, size), len(self._buffers))
        return Memory(value.dtype, "buffer", number)

    def _element(self, access: Access) -> int:
        if access not in self._elements:
            self._elements[access] = self._computed(*access)
        return self._elements[access]

    def _computed(self, value: Value, position: Expr) -> int:
        match op := value.op:
            case Parameter():
                return self._step(self._memory(op.index, value), *([] if position == ZERO else [self._index(position)]))
            case ops.Elementwise() | ops.View() | ops.Gather() if len(position.key) < LONGEST_POSITION:
                operands = list(map(self._element, operand_accesses(value, position)))
                return self._step(op, *operands) if isinstance(op, ops.Elementwise) else operands[-1]
            case ops.Constant() if op.array.size == 1:
                return self._constant(op.array.reshape(()))
            case ops.Undefined():
                return self._constant(np.zeros((), value.dtype))
            case ops.Iota():
                return self._cast(Fn.CONVERT, self._index(op.map.at(position)), I64, op.dtype)
            case ops.Concatenate():
                return self._concatenated(value, op.axis, position)
            case ops.Reduce() if position == self._point or self._size == 1:
                return self._step("total", value.index)
        raise _Unsuited  # a table of constants, or the total of another point

    def _cast(self, fn: Fn, step: int, source: DType, target: DType) -> int:
        return step if source == target else self._step(ops.Elementwise(fn, target), step)

    def _constant(self, number: np.ndarray) -> int:
        if (carrier := _BITS_OF.get(number.dtype)) is None:
            return self._step(ir.Literal.of(number))
        bits = self._cast(Fn.CONVERT, self._argument(int(number.view(carrier))), I64, carrier)
        return self._cast(Fn.BITCAST, bits, carrier, number.dtype)

    def _concatenated(self, value: Value, axis: int, position: Expr) -> int:
        """Every piece gives its nearest element, and the last that starts early enough is taken."""
        coordinates, start, found = delinearise(position, value.shape), 0, 0
        along = coordinates[axis]
        for piece in value.operands:
            coordinates[axis] = least(0 - least(start - along, ZERO), const(piece.shape[axis] - 1))
            element = self._element(Access(piece, linearise(coordinates, piece.shape)))
            if start:
                begun = self._step(INDEX_OPS[Fn.LE], self._argument(start), self._index(along))
                element = self._step(ops.Elementwise(Fn.SELECT, value.dtype), begun, element, found)
            found, start = element, start + piece.shape[axis]
        return found

    def _index(self, expr: Expr | Atom) -> int:
        if expr not in self._indices:
            self._indices[expr] = self._sum(expr) if isinstance(expr, Expr) else self._atom(expr)
        return self._indices[expr]

    def _with(self, fn: Fn, step: int, number: int) -> int:
        return self._step(INDEX_OPS[fn], step, self._argument(number))

    def _sum(self, expr: Expr) -> int:
        if len(expr.terms) == 1 and expr == expr.terms[0][0].expr:
            return self._index(expr.terms[0][0])
        total = self._argument(expr.constant)
        # By kind and not by factor, so that a slice and a transposition are one kernel.
        for atom, factor in sorted(expr.terms, key=lambda term: (type(term[0]).__name__, term[0].key[0])):
            total = self._step(INDEX_OPS[Fn.ADD], total, self._with(Fn.MUL, self._index(atom), factor))
        return total

    def _atom(self, atom: Atom) -> int:
        match atom:
            case Quotient():
                return self._quotient(atom.operand, atom.divisor)
            case Remainder():
                whole = self._with(Fn.MUL, self._quotient(atom.operand, atom.divisor), atom.divisor)
                return self._step(INDEX_OPS[Fn.SUB], self._index(atom.operand), whole)
            case Minimum():
                return self._step(INDEX_OPS[Fn.MIN], self._index(atom.left), self._index(atom.right))
        assert isinstance(atom, Lookup)
        source = next(access.value for access in self._elements if repr(access.value) == atom.source)
        start = self._cast(Fn.CONVERT, self._element(Access(source, atom.position)), source.dtype, I64)
        return self._with(Fn.MIN, self._with(Fn.MAX, start, 0), atom.high)

    def _quotient(self, dividend: Expr, divisor: int) -> int:
        """Multiplies by a reciprocal that is rounded up, whose error is too small to reach the next whole number."""
        if (dividend, divisor) not in self._quotients:
            if dividend.high >> _DIVIDEND_BITS:
                raise _Unsuited
            shift = _DIVIDEND_BITS + (divisor - 1).bit_length()
            scaled = self._with(Fn.MUL, self._index(dividend), ceil_div(1 << shift, divisor))
            self._quotients[dividend, divisor] = self._with(Fn.SHIFT_RIGHT_LOGICAL, scaled, shift)
        return self._quotients[dividend, divisor]
