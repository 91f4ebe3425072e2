"""Finds the products that need never be stored, because all that is made of them is reduced or multiplied again.

A *family* is some shallow products of one size, its transients, with all the elementwise work and the reorderings that
follow them, up to its *ends*. In attention and its gradient, the transients are the scores and their cotangents. The
family's axes are taken apart into *digits*, until the position of an element in each of its values is affine in those.
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from braze.cost.tensor_cores import WIDEST
from braze.ir import build, ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import Expr, Var, delinearise, linearise
from braze.ir.factors import factorise, fresh_axis, invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value, make, trace
from braze.ir.indexing import IndexMap
from braze.ir.types import BF16, TensorType
from braze.passes.contractions.direct import suits_tensor_cores
from braze.passes.contractions.operands import narrow_source
from braze.passes.patterns import function_of
from braze.passes.precision import precision
from braze.runtime.target import Target

_MOST_ELEMENTS, _MOST_TRANSIENTS = 256, 3
_MASKING = (Fn.AND, Fn.OR, Fn.NOT, Fn.SELECT, Fn.CONVERT)
"""These are taken in even where they are broadcast, so that a mask shows as a choice in the function."""


class End(NamedTuple):
    node: Node
    member: Value
    """An operand that comes from the transients."""
    coordinates: tuple[Expr, ...]
    """The coordinates in the member, in terms of the digits."""
    results: range
    """Its results of the family's function: the elements that it takes, and a reduction's identities."""

    @property
    def is_product(self) -> bool:
        return isinstance(self.node.op, ops.Dot)

    @property
    def member_is_left(self) -> bool:
        return self.node.operands[0] is self.member

    @property
    def factor(self) -> Value:
        """The other operand of a product."""
        return self.node.operands[self.member_is_left]

    @property
    def width(self) -> int:
        """A product's results for each row."""
        return self.node.results[0].shape[1 + self.member_is_left]

    @property
    def reduced_axes(self) -> Sequence[int]:
        return self.node.op.axes if isinstance(self.node.op, ops.Reduce) else [1 + self.member_is_left]

    @property
    def reduced_digits(self) -> frozenset[Var]:
        return frozenset().union(*(self.coordinates[axis].variables for axis in self.reduced_axes))

    @property
    def function(self) -> Fn | None:
        """The one with which it combines the elements, if that is all it does."""
        return build.combiner_function(self.node.op.combiner) if isinstance(self.node.op, ops.Reduce) else Fn.ADD


class Transient(NamedTuple):
    node: Node
    coordinates: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Family:
    digits: list[Var]
    """They run from the major to the minor in the first transient."""
    transients: list[Transient]
    sides: list[Access]
    function: Graph
    """It takes an element of each transient and of each side. Its rounding is decided."""
    ends: list[End]
    members: set[Node]
    """The transients, and what follows them before the ends."""
    caches: Collection[Value]
    """The arrays whose size of elements is known without reading them."""


class _Refused(Exception):
    """Something needs a member's elements in memory."""


class _Search:
    def __init__(self, first: Node, graph: Graph, target: Target, taken: Container[Node]) -> None:
        self.first, self.graph, self.target, self.taken = first, graph, target, taken
        self.axes = [fresh_axis(extent).expr for extent in first.results[0].shape]
        self.positions: dict[Value, Expr] = {}
        self.equal: list[tuple[Expr, Expr]] = []
        """Pairs of positions that must turn out to be the same."""
        self.ends: dict[Node, Value] = {}
        self.inlined: dict[Access, list[Access] | None] = {}
        """The operands of each element that the function computes. A transient or a side has None."""
        self._follow(first.results[0], linearise(self.axes, first.results[0].shape))

    def _is_transient(self, node: Node) -> bool:
        is_free = is_shallow(node, self.target) and node not in self.taken
        return is_free and node.operands[0].dtype == self.first.operands[0].dtype

    def _may_end_in(self, node: Node, member: Value) -> bool:
        """A float32 member can meet bfloat16 as the sum of two such numbers, which is more exact than TF32."""
        if not suits_tensor_cores(node, self.target, member) or node in self.taken:
            return False
        source, dtype = narrow_source(node.operands[node.operands[0] is member]), self.first.operands[0].dtype
        return member.dtype == dtype or bool(source and source.dtype == BF16 == dtype)

    def _follow(self, value: Value, position: Expr) -> None:
        """Forwards, from a value that depends on a transient."""
        if value in self.positions:
            return self.equal.append((self.positions[value], position))
        self.positions[value] = position
        if len(self.positions) > _MOST_ELEMENTS // 2:
            raise _Refused
        for user in dict.fromkeys(self.graph.users[value]):
            op = user.op if user else None
            if user and isinstance(op, ops.Elementwise):
                self._follow(user.results[0], position)
            elif user and isinstance(op, ops.View) and (landing := invert(op.map, value.shape)) is not None:
                self._follow(user.results[0], IndexMap(value.shape, landing).at(position))
            elif user and isinstance(op, ops.Reduce):
                self.ends.setdefault(user, value)
                for each in user.operands[: len(user.results)]:
                    self._inline(Access(each, position))
            elif user and self._may_end_in(user, value) and self.ends.setdefault(user, value) is value:
                self._inline(Access(value, position))
            else:
                raise _Refused

    def _inline(self, access: Access) -> None:
        """Backwards, which may come upon further transients."""
        if access in self.inlined:
            return
        if len(self.inlined) > _MOST_ELEMENTS:
            raise _Refused
        value, position = access
        is_whole = value.type.size == self.first.results[0].type.size
        is_mask = function_of(value) in _MASKING and all(axis.variables & position.variables for axis in self.axes[1:])
        is_inlined = isinstance(value.op, ops.View) or (function_of(value) and (is_whole or is_mask))
        operands = self.inlined[access] = operand_accesses(*access) if is_inlined else None
        for operand in operands or ():
            self._inline(operand)
        if is_whole and self._is_transient(value.node):
            self._follow(value, position)

    def family(self, caches: Collection[Value]) -> Family | None:
        products = [value for value in self.positions if isinstance(value.op, ops.Dot)]
        placed = [*products, *self.ends.values()]
        coordinates = {value: delinearise(self.positions[value], value.shape) for value in placed}
        split = factorise([*self.positions.values(), *(each for point in coordinates.values() for each in point)])
        points = {value: tuple(each.substitute(split) for each in point) for value, point in coordinates.items()}
        whole = self.positions[products[0]].substitute(split)

        def is_permutation(value: Value) -> bool:
            used = [variable for each in points[value] for variable in each.variables]
            return all(each.is_affine for each in points[value]) and sorted(used, key=str) == sorted(
                whole.variables, key=str
            )

        if not (
            self.ends
            and len(products) <= _MOST_TRANSIENTS
            and all(map(is_permutation, placed))
            and all(left.substitute(split) == right.substitute(split) for left, right in self.equal)
            and all(map(self._is_valid_end, self.ends))
        ):
            return None
        leaves = (access for access, operands in self.inlined.items() if operands is None)
        sides = [each for each in leaves if each.value not in products and build.uniform_value(each.value) is None]
        ends, count = [], 0
        for node in sorted(self.ends, key=lambda node: node.serial):
            taken = len(node.operands) if isinstance(node.op, ops.Reduce) else 1
            ends.append(End(node, self.ends[node], points[self.ends[node]], range(count, count := count + taken)))
        types = [TensorType((), each.dtype) for each in (*products, *(side.value for side in sides))]
        function = trace(types, lambda *given: self._lifted(dict(zip([*products, *sides], given)), ends))
        return Family(
            [digit for digit, _ in whole.terms if isinstance(digit, Var)],
            [Transient(product.node, points[product]) for product in products],
            [Access(value, position.substitute(split)) for value, position in sides],
            precision(function),
            ends,
            {value.node for value in self.positions},
            caches,
        )

    def _is_valid_end(self, node: Node) -> bool:
        if isinstance(node.op, ops.Reduce):
            return all(build.uniform_value(each) is not None for each in node.operands[len(node.results) :])
        member_is_left = node.operands[0] is self.ends[node]
        is_outside = node.operands[member_is_left] not in self.positions and node.results[0] not in self.positions
        return is_outside and node.results[0].shape[1 + member_is_left] <= WIDEST

    def _lifted(self, known: dict[Value | Access, Value], ends: Sequence[End]) -> list[Value]:
        def scalar(access: Access) -> Value:
            if (fill := build.uniform_value(access.value)) is not None:
                return build.constant(fill)
            if not (found := known.get(access.value) or known.get(access)):
                operands, op = list(map(scalar, self.inlined[access] or ())), access.value.op
                found = known[access] = operands[0] if isinstance(op, ops.View) else make(op, *operands)[0]
            return found

        taken = ((end, [end.member] if end.is_product else end.node.operands) for end in ends)
        return [scalar(Access(each, self.positions[end.member])) for end, operands in taken for each in operands]


def is_shallow(node: Node, target: Target) -> bool:
    return (
        suits_tensor_cores(node, target) and node.operands[0].shape[2] <= WIDEST and node.operands[0].dtype.itemsize > 1
    )


def find_family(
    product: Node, graph: Graph, target: Target, taken: Container[Node], caches: Collection[Value]
) -> Family | None:
    """`taken` are the products that other families have."""
    try:
        return _Search(product, graph, target, taken).family(caches)
    except _Refused:
        return None
