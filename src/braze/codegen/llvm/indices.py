"""Lowers index expressions to LLVM, one register of one thread at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from braze.codegen.tile import ir
from braze.ir import ops
from braze.ir.expr import Atom, Expr, Lookup, Minimum, Quotient, Remainder, Var
from braze.ir.interning import memoised
from braze.native.builder import Function, Value, constant, vector_width

Point = Mapping[Var, int]
"""One register: a number for each unrolled variable, and perhaps for the vector element."""

Terms = tuple[tuple[Atom, int], ...]
_GLOBAL = "ptr addrspace(1)"


@memoised
def _reach(expr: Expr) -> int:
    """The greatest magnitude of any step in computing `expr`."""
    inner = (_reach(operand) for atom, _ in expr.terms for operand in atom.operands)
    return max(abs(expr.constant) + sum(abs(k) * max(atom.high, -atom.low) for atom, k in expr.terms), 0, *inner)


def index_bits(operations: Sequence[ir.TileOp]) -> int:
    """32 if the ranges prove that no step of any index overflows it."""
    indexing = (op for op in operations if type(op) is not ops.Elementwise)
    return 32 if all(_reach(expr) < 2**31 - 1 for op in indexing for expr in ir.expressions(op)) else 64


class Indices:
    def __init__(self, function: Function, bits: int, looked_up: Callable[[int, Point], Value]) -> None:
        self.function, self.type, self._looked_up = function, f"i{bits}", looked_up
        self._known: dict[object, Value] = {}
        self._scaled = ""

    def bind(self, name: str, value: Value) -> None:
        self._known[name] = self._resized(value)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside a loop or a branch is not there after it."""
        outside = len(self._known)
        yield
        while len(self._known) > outside:
            self._known.popitem()

    def value(self, expr: Expr, point: Point) -> Value:
        """The value of an expression that has been taken `at` the point: a vector, if it still varies by element."""
        if not expr.terms:
            return constant(self.type, expr.constant)
        total = self._sum(expr.terms, point)
        return self.function.add(total, expr.constant) if expr.constant else total

    def address(self, base: Value, element: str, position: Expr, point: Point, shift: int = 0) -> Value:
        """The constant and the `shift` are added last, so that they become the immediate offset of an access."""
        if position.terms:
            key = base, element, position.terms
            if key not in self._known:
                terms, stride = self._unmixed(base, position.terms, element)
                self._known[key] = self.function.offset(base, self._sum(terms, point), stride)
            base = self._known[key]
        shift += position.constant
        return self.function.offset(base, shift, element) if shift else base

    def _unmixed(self, base: Value, terms: Terms, element: str) -> tuple[Terms, str]:
        """The index and stride to use, so that a kernel scales multiples of an index by only one size of element.

        For shared and local memory, `ptxas` 13.0 turns 3x * 4, 19x * 4 and 24x * 2 into multiples of 4x, all three.
        """
        (atom, factor), *others = terms
        if others or abs(factor).bit_count() == 1 or base.type == _GLOBAL:
            return terms, element
        width = {"float": "i32", "double": "i64"}.get(element, element)
        self._scaled = self._scaled or width
        if width == self._scaled:
            return terms, element
        return ((atom, factor // abs(factor)),), f"[{abs(factor)} x {element}]"

    def _resized(self, value: Value) -> Value:
        return self.function.cast("sext" if self.type == "i64" else "trunc", value, self.type)

    def _alike(self, left: Value, right: Value) -> tuple[Value, Value]:
        if left.type == right.type:
            return left, right
        count = max(vector_width(left.type), vector_width(right.type))
        return self.function.splat(left, count), self.function.splat(right, count)

    def _sum(self, terms: Terms, point: Point) -> Value:
        if (total := self._known.get(terms)) is None:
            atom, factor = terms[-1]
            if len(terms) > 1:
                major, minor = self._sum(terms[:-1], point), self._sum(terms[-1:], point)
                total = self.function.binary("add nsw", *self._alike(major, minor))
            elif factor != 1:
                total = self.function.binary("mul nsw", self._sum(((atom, 1),), point), factor)
            else:
                total = self._atom(atom, point)
            self._known[terms] = total
        return total

    def _atom(self, atom: Atom, point: Point) -> Value:
        function = self.function
        match atom:
            case Quotient() | Remainder():
                opcode = "udiv" if isinstance(atom, Quotient) else "urem"
                return function.binary(opcode, self.value(atom.operand, point), atom.divisor)
            case Minimum():
                return function.intrinsic(
                    "smin", *self._alike(self.value(atom.left, point), self.value(atom.right, point))
                )
            case Lookup():
                index = self._looked_up(atom.source, point)
                index = self._resized(index) if self.type == "i64" else index
                index = function.intrinsic("smax", index, constant(index.type, 0))
                return self._resized(function.intrinsic("smin", index, constant(index.type, atom.high)))
            case Var() if ir.is_vector(atom):
                return function.pack([constant(self.type, element) for element in range(atom.extent)])
        assert isinstance(atom, Var)
        return self._known[atom.name]
