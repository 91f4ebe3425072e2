"""Turns an array that is filled one component at a time into a concatenation, whose pieces can share a kernel.

    zeros[3, n].at[0].set(a).at[1].set(b).at[2].set(c)     =>      concatenate a, b, c

The components, or *cells*, lie along a few short, neighbouring axes. A read of one cell on the way goes to its piece.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from braze.ir import build, movement, ops
from braze.ir.expr import ZERO, const, delinearise
from braze.ir.graph import Graph, Node, Rebuilt, Value
from braze.ir.indexing import axes
from braze.ir.types import Shape
from braze.passes.expansion.windows import Placement, placements
from braze.passes.patterns import is_broadcast, is_unmasked
from braze.passes.replacement import replace_nodes

_MOST_CELLS = 36
_SMALLEST_CELL = 1 << 14
"""In elements. Updates of smaller cells become selects, or share their launches."""

_Box = list[Placement]


def _known_box(node: Node) -> _Box | None:
    if not isinstance(node.op, ops.Scatter) or node.op.map.starts or len(node.results) > 1:
        return None
    is_large = node.operands[1].type.size >= _SMALLEST_CELL
    return placements(node) if is_large and is_unmasked(node) else None


def _chains(graph: Graph, boxes: dict[Node, _Box]) -> Iterator[list[Node]]:
    """Runs of updates, each of the one before, which is otherwise only viewed."""
    by_last: dict[Node, list[Node]] = {}
    for node in boxes:
        base = node.operands[0]
        others = [user for user in graph.users[base] if user is not node]
        continues = base.node in by_last and all(user and isinstance(user.op, ops.View) for user in others)
        by_last[node] = by_last.pop(base.node) if continues and base not in node.operands[1:] else []
        by_last[node].append(node)
    return (chain for chain in by_last.values() if len(chain) > 1)


def _ranges(node: Node, box: _Box) -> list[range]:
    shape = node.operands[1].shape
    return [range(at.offset, at.offset + (1 if at.update_axis is None else shape[at.update_axis])) for at in box]


def _cell_axes(chain: Sequence[Node], boxes: dict[Node, _Box], graph: Graph) -> slice | None:
    """The axes along which the chain's cells lie, if it pays to take it apart."""
    base, written = chain[0].operands[0], [_ranges(node, boxes[node]) for node in chain]
    cut = [axis for axis, extent in enumerate(base.shape) if any(len(box[axis]) < extent for box in written)]
    along = slice(cut[0], cut[-1] + 1) if cut else slice(0)
    count = math.prod(base.shape[along])
    if not 1 < count <= min(_MOST_CELLS, base.type.size // _SMALLEST_CELL):
        return None
    views = (user.op for node in chain[:-1] for user in graph.users[node.results[0]] if user)
    reads = (delinearise(op.map.position, base.shape)[along] for op in views if isinstance(op, ops.View))
    if any(coordinate.terms for point in reads for coordinate in point):
        return None
    is_covered = len({cell for box in written for cell in itertools.product(*box[along])}) == count
    return along if is_covered or is_broadcast(base) else None


def _cell_shape(shape: Shape, along: slice) -> Shape:
    return *shape[: along.start], 1, *shape[along.stop :]


def _cell_of(value: Value, box: _Box, cell: Sequence[int], shape: Shape, along: slice) -> Value:
    """The part of `value` that lands in a cell, if it is written to `box` of an array of this shape."""
    own = axes(_cell_shape(shape, along))
    landing, point = [*own[: along.start], *map(const, cell), *own[along.start + 1 :]], [ZERO] * len(value.shape)
    for place, coordinate in zip(box, landing):
        if place.update_axis is not None:
            point[place.update_axis] = coordinate - place.offset
    return movement.view(value, _cell_shape(shape, along), point)


def concatenate_components(graph: Graph) -> Graph:
    boxes = {node: box for node in graph.nodes if (box := _known_box(node))}
    found = {
        node: along for chain in _chains(graph, boxes) if (along := _cell_axes(chain, boxes, graph)) for node in chain
    }
    cells_after: dict[Value, dict[tuple[int, ...], Value]] = {}

    def concatenated(node: Node, along: slice, new: Rebuilt) -> list[Value]:
        assert isinstance(node.op, ops.Scatter)
        base, update, _ = new.of(node.operands)
        shape, whole = base.shape, [Placement(0, axis) for axis in range(len(base.shape))]
        cells = dict(cells_after.get(node.operands[0], {})) if found.get(node.operands[0].node) == along else {}
        for cell in () if cells else itertools.product(*map(range, shape[along])):
            cells[cell] = _cell_of(base, whole, cell, shape, along)
        for cell in itertools.product(*_ranges(node, boxes[node])[along]):
            part = _cell_of(update, boxes[node], cell, shape, along)
            cells[cell] = build.map_scalars(node.op.combiner, [cells[cell], part])[0] if node.op.combiner else part
        cells_after[node.results[0]] = cells
        return [movement.reshape(movement.concatenate(list(cells.values()), along.start), shape)]

    return replace_nodes(graph, found, concatenated)
