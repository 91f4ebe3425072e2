"""Follows a product through elementwise work and views, to where it ends: reduced, multiplied again, or stored."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from braze.ir import build, ops
from braze.ir.expr import ZERO, Expr, delinearise, linearise
from braze.ir.factors import invert
from braze.ir.functions import Fn
from braze.ir.graph import Graph, Node, Value
from braze.ir.indexing import IndexMap, axes, axis_variables, identity_position
from braze.ir.types import BF16, F16, F32, Shape
from braze.passes.library_products import allows_tf32
from braze.passes.products import WIDEST_CHAINED, goes_to_library
from braze.plan.fusion.partition import is_call
from braze.runtime.target import Target

FEWEST_COLUMNS = 64
_MOST_MEMBERS = 96
_DEEPEST_BYTES = 512  # what the registers hold of a row


class Side(NamedTuple):
    """A value that does not come from the product, and meets members of the chain that have one arrangement."""

    value: Value
    arrangement: IndexMap


class Frame(NamedTuple):
    """How a pass goes over a product."""

    shape: Shape
    source: Expr
    """The position in the product, for `axes(shape)`."""
    row_operand: int


@dataclass(frozen=True)
class End:
    """Groups the axes of what it takes into batch, rows and columns. Only columns are reduced in the kernel."""

    node: Node
    member: Value
    """An operand that comes from the product, or the result of `node` if that is to be stored."""
    groups: tuple[tuple[int, ...], ...]
    row_operand: int
    """The operand of the product that varies along the rows."""

    @cached_property
    def shape(self) -> Shape:
        return tuple(math.prod(self.member.shape[axis] for axis in group) for group in self.groups)

    @property
    def is_stored(self) -> bool:
        return self.node is self.member.node

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.node.op, ops.Reduce)

    @property
    def function(self) -> Fn | None:
        """The one with which it combines the elements, if that is all it does."""
        if isinstance(self.node.op, ops.Reduce):
            return build.combiner_function(self.node.op.combiner)
        return None if self.is_stored else Fn.ADD

    @property
    def inputs(self) -> Sequence[Value]:
        return self.node.operands[: len(self.node.results)] if self.is_reduction else [self.member]

    @property
    def factor(self) -> Value | None:
        """The other operand of a second product."""
        return None if self.is_stored or self.is_reduction else self.node.operands[self.node.operands[0] is self.member]

    @property
    def width(self) -> int:
        """The number of results that a second product has for each row."""
        return self.node.results[0].shape[2 - self.node.operands.index(self.member)]

    def coordinates(self, *grouped: Expr) -> list[Expr]:
        """The coordinates in the member, given a coordinate in each group."""
        found = [ZERO] * len(self.member.shape)
        for group, flat in zip(self.groups, grouped, strict=True):
            for axis, coordinate in zip(group, delinearise(flat, [self.member.shape[axis] for axis in group])):
                found[axis] = coordinate
        return found

    @cached_property
    def position(self) -> Expr:
        """The position in the member, for `axes(shape)`."""
        return linearise(self.coordinates(*axes(self.shape)), self.member.shape)


@dataclass(frozen=True)
class Chain:
    product: Node
    members: dict[Value, IndexMap]
    """In the program's order, each with the element of the product that each of its own comes from."""
    ends: list[End]

    @property
    def nodes(self) -> list[Node]:
        return [*(member.node for member in self.members), *(end.node for end in self.ends)]

    def frame(self, end: End) -> Frame:
        return Frame(end.shape, self.members[end.member].at(end.position), end.row_operand)


def find_chain(product: Node, graph: Graph, target: Target) -> Chain | None:
    """None if a kernel of another kind needs some member, since that might compute it as it reads the product."""
    first, left = product.results[0], product.operands[0]
    if not _suits_tensor_cores(product, target) or left.shape[2] * left.dtype.itemsize > _DEEPEST_BYTES:
        return None
    members = {first: IndexMap(first.shape, identity_position(first.shape))}
    ends: dict[Node, End | None] = {}
    seen: set[Node] = set()
    pending = [(product.serial, product)]
    while pending:
        _, node = heapq.heappop(pending)
        op, inner = node.op, [operand for operand in node.operands if operand in members]
        if is_call(node) and inner and not _is_second_product(node, inner, target):
            if isinstance(op, ops.Scan | ops.Sort) or (isinstance(op, ops.Dot) and not goes_to_library(node, target)):
                return None
            ends.update((member.node, _end(member.node, member, members, first.shape)) for member in inner)
            continue
        if len({members[member] for member in inner}) > 1 or len(members) > _MOST_MEMBERS:
            return None
        result = node.results[0]
        if isinstance(op, ops.Elementwise):
            members[result] = members[inner[0]]
        elif isinstance(op, ops.View) and invert(op.map, inner[0].shape) is not None:
            members[result] = IndexMap(result.shape, members[inner[0]].at(op.map.position))
        elif node is not product:
            ends[node] = _end(node, inner[0], members, first.shape)
            continue
        for user in graph.users[result]:
            if user is None:
                ends[node] = _end(node, result, members, first.shape)
            elif user not in seen:
                seen.add(user)
                heapq.heappush(pending, (user.serial, user))
    found = sorted(filter(None, ends.values()), key=lambda end: end.node.serial)
    return Chain(product, members, found) if len(found) == len(ends) else None


def _suits_tensor_cores(node: Node, target: Target) -> bool:
    dtype = node.operands[0].dtype
    typed = node.results[0].dtype in (BF16, F16, F32) and (dtype in (BF16, F16) or allows_tf32(node, target))
    return typed and target.has_bfloat16_and_tf32


def _is_second_product(node: Node, inner: Sequence[Value], target: Target) -> bool:
    if not isinstance(node.op, ops.Dot) or len(inner) > 1 or not _suits_tensor_cores(node, target):
        return False
    return node.results[0].shape[2 - node.operands.index(inner[0])] <= WIDEST_CHAINED


def _end(node: Node, member: Value, members: dict[Value, IndexMap], product: Shape) -> End | None:
    batch, *free = delinearise(members[member].position, product)
    variables = axis_variables(member.shape)
    reach = [{axis for axis, v in enumerate(variables) if v in batch.variables | own.variables} for own in free]
    identities, batched = node.operands[len(node.results) :], set()
    if node is member.node:  # the columns must be neighbours in memory
        minor = max((axis for axis, extent in enumerate(member.shape) if extent > 1), default=0)
        along = reach[minor in reach[1]] if minor not in reach[0] & reach[1] else set()
    elif isinstance(node.op, ops.Dot):
        along, batched = {2 - node.operands.index(member)}, {0}
    elif isinstance(node.op, ops.Reduce) and all(build.uniform_value(each) is not None for each in identities):
        along = set(node.op.axes)
    else:
        return None
    options = []
    for side in (0, 1):
        rows, columns = reach[side] - reach[1 - side] - batched, (reach[1 - side] - reach[side]) & along
        groups = set(range(len(variables))) - rows - columns, rows, columns
        options.append(End(node, member, tuple(tuple(sorted(group)) for group in groups), side))
    return max((end for end in options if end.shape[2] >= FEWEST_COLUMNS), key=lambda end: end.shape[1], default=None)
