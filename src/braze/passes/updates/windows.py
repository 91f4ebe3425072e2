"""Updates a window of an array where it lies, if the program takes it out, updates it, and puts it back.

row = a[i]                                b = scatter a, u at (i, j)
new = scatter row, u at j       =>        new = b[i]
b = scatter a, new at i
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO
from braze.ir.graph import Graph, Node, Rebuilt, Value, make
from braze.ir.indexing import IndexMap, identity_position, start_variables
from braze.passes.patterns import as_view, is_update, number, reachable, without_reshape
from braze.passes.replacement import replace_nodes
from braze.passes.updates.versions import private_versions

_SMALLEST_WINDOW_BYTES = 1 << 14
"""A smaller window may live in a kernel's registers or shared memory, where copying it costs little."""


class WriteBack(NamedTuple):
    """A scatter whose update is a window of some array, with a few elements changed."""

    write: Node
    updates: list[Value]
    """The scatters to the window, oldest first."""
    window: Value
    """A Gather or a View, which reads its array at the positions that `write` writes."""


def _place(index_map: IndexMap, starts: Sequence[Value], shape: tuple[int, ...]) -> tuple[object, ...] | None:
    """What two windows have in common if they lie at the same positions. The starts must be scalars."""
    views = [as_view(start) for start in starts]
    if any(position.terms for _, position in views):
        return None
    at = index_map.at(identity_position(shape), [start.expr for start in start_variables(index_map.starts)])
    return at, *views


def _feeds_only(window: Value, newest: Value, graph: Graph) -> bool:
    """Whether all readers of the old window run before its last update. If not, the whole array would be copied."""
    before = set(reachable([newest.node], set()))
    pending, seen = [window], {newest.node}
    for value in pending:
        for user in graph.users[value]:
            if user is None or user not in before:
                return False
            if user not in seen:
                seen.add(user)
                pending += user.results
    return True


def write_back(write: Node, graph: Graph) -> WriteBack | None:
    op = write.op
    if not isinstance(op, ops.Scatter) or op.combiner or not op.unique or len(write.results) > 1:
        return None
    _, written, mask, *starts = write.operands
    newest = without_reshape(written)
    if number(mask) != 1 or not is_update(newest) or newest.type.nbytes < _SMALLEST_WINDOW_BYTES:
        return None
    *versions, oldest = private_versions(newest.operands[0], graph)
    window = oldest if isinstance(oldest.op, ops.Gather) else without_reshape(oldest)
    if not isinstance(window.op, ops.Gather | ops.View) or not _feeds_only(window, newest, graph):
        return None
    place = _place(op.map, starts, window.shape)
    if place is None or place != _place(window.op.map, window.operands[1:], window.shape):
        return None
    return WriteBack(write, [*filter(is_update, reversed(versions)), newest], window)


def update_through_windows(graph: Graph) -> Graph:
    found = [each for node in graph.nodes if (each := write_back(node, graph))]
    # The array must have no reader but the window, since its update now comes earlier.
    found = [each for each in found if graph.users[each.write.operands[0]] == [each.window.node, each.write]]
    found = [each for each in found if each.window.operands[0] is each.write.operands[0]]
    written: dict[Node, Value] = {}

    def in_place(node: Node, each: WriteBack, new: Rebuilt) -> list[Value]:
        """The last update of the window makes the whole new array, which then stands for the write."""
        if node is each.write:
            return [written[node]]
        assert isinstance(each.window.op, ops.Gather | ops.View)
        array, *starts = new.of(each.window.operands)
        for update in each.updates:
            assert isinstance(update.op, ops.Scatter)
            array = _inside(each.window.op.map, starts, update.op, array, new.of(update.operands[1:]))
        written[each.write] = array
        return [movement.reshape(make(each.window.op, array, *starts)[0], node.results[0].shape)]

    nodes = {each.updates[-1].node: each for each in found} | {each.write: each for each in found}
    return replace_nodes(graph, nodes, in_place)


def _inside(window: IndexMap, starts: Sequence[Value], op: ops.Scatter, array: Value, rest: Sequence[Value]) -> Value:
    """Applies to a window of `array` a scatter whose operands after the base are `rest`."""
    extents = op.map.starts + window.starts
    renamed = [variable.expr for variable in start_variables(extents)[len(op.map.starts) :]]
    composed = IndexMap(op.map.shape, window.at(op.map.position, renamed), extents)
    repeated = [build.view_at(start, op.map.shape, ZERO) for start in starts]
    return make(replace(op, map=composed), array, *rest, *repeated)[0]
