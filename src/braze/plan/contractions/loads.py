"""What a contraction keeps in shared memory: the tiles of its operands, in rings of slots that a loader fills."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import NamedTuple

from braze.cost.tensor_cores import GRANULE, Tiling, Work
from braze.ir import ops
from braze.ir.graph import Node, Value
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div, round_up
from braze.ir.types import F32
from braze.passes.contractions.boxes import Boxes, find_boxes
from braze.passes.contractions.functions import Varies, side_variation, staged_values, variation, with_function
from braze.passes.contractions.operands import minor_axes, worker_clocks
from braze.passes.contractions.ops import Sweep, TiledDot
from braze.passes.patterns import as_view
from braze.runtime.executable.kernel import LINE_BYTES
from braze.runtime.libraries.matmul import FLOAT8
from braze.runtime.target import Target

_MOST_SLOTS = 8
_PANEL_ALIGNMENT = 1024


class Along(Enum):
    """Which tile of an operand's axis a step needs."""

    ROWS = "that of the result's rows"
    COLUMNS = "that of the result's columns"
    DEPTH = "the step's own"
    WHOLE = "there is only one"


class Load(NamedTuple):
    """Tiles of one operand. Each pair here is for its contiguous axis in shared memory, and then for the other."""

    source: Boxes | tuple[Value, int]
    """What TMA copies. Or else the operand, which workers compute, and its contiguous axis."""
    extents: tuple[int, int]
    along: tuple[Along, Along]
    itemsize: int

    def tile(self, tiling: Tiling) -> tuple[int, int]:
        sizes = {Along.ROWS: tiling.rows, Along.DEPTH: tiling.depth}
        minor, major = (
            tiling.width(extent) if along is Along.COLUMNS else sizes.get(along, round_up(extent, 32))
            for along, extent in zip(self.along, self.extents)
        )
        return minor, major

    def panels(self, tiling: Tiling) -> tuple[int, int]:
        """How many it has, and the bytes of each."""
        minor, major = self.tile(tiling)
        return ceil_div(minor * self.itemsize, LINE_BYTES), major * LINE_BYTES


class Operand(NamedTuple):
    load: Load
    depth_is_minor: bool

    @property
    def is_turned(self) -> bool:
        """Whether consumers must load it into registers, since `wgmma` does not transpose TF32."""
        return self.load.itemsize == F32.itemsize and not self.depth_is_minor


class Ring(NamedTuple):
    offsets: dict[Load | Value, int]
    """Where in a slot each load starts, and each value of a sweep's function that is staged."""
    slot_bytes: int
    slots: int


def _operand(value: Value, depth_axis: int, along: tuple[Along, Along], stored: Collection[Value]) -> Operand:
    """`along` is for the value's last two axes."""
    minors = minor_axes(value, depth_axis)
    if along == (Along.ROWS, Along.DEPTH) and value.dtype == F32:  # It can be turned.
        minors = [*minors, 3 - depth_axis]
    copied = (
        (minor, boxes) for minor in minors if (boxes := find_boxes(value, minor, stored)) and boxes.base in stored
    )
    minor, source = next(copied, (minors[0], (value, minors[0])))
    extents, order = (value.shape[minor], value.shape[3 - minor]), (along[minor - 1], along[2 - minor])
    return Operand(Load(source, extents, order, value.dtype.itemsize), minor == depth_axis)


def operands_of(nodes: Sequence[Node], stored: Collection[Value]) -> tuple[list[Operand], list[Operand]]:
    """The operands that stay for a whole tile of the result, and those that change each step, in the nodes' order."""
    if isinstance(op := nodes[0].op, Sweep):
        transients, rights, _ = op.partition(nodes[0].operands)
        staying = [_operand(left, 2, (Along.ROWS, Along.WHOLE), stored) for left, _ in transients]
        changing = [_operand(right, 1, (Along.WHOLE, Along.DEPTH), stored) for _, right in transients]
        return staying, changing + [_operand(right, 1, (Along.DEPTH, Along.WHOLE), stored) for right in rights]
    left = _operand(nodes[0].operands[0], 2, (Along.ROWS, Along.DEPTH), stored)
    return [], [left, *(_operand(node.operands[1], 1, (Along.DEPTH, Along.COLUMNS), stored) for node in nodes)]


def side_variations(node: Node) -> list[Varies]:
    """What each side of a sweep varies with."""
    assert isinstance(node.op, Sweep)
    found = []
    for side in node.op.partition(node.operands)[2]:
        base, position = (side, side.op.map.position) if isinstance(side.op, ops.Iota) else as_view(side)
        _, row, column = axis_variables(side.shape)
        found.append(side_variation(base, position.variables, [row], [column]))
    return found


def _staged(node: Node) -> list[Value]:
    if not isinstance(node.op, Sweep):
        return []
    return staged_values(node.op.body.function, variation(node.op.body.function, side_variations(node)))


def work_of(nodes: Sequence[Node], stored: Collection[Value]) -> Work:
    first, (staying, changing) = nodes[0], operands_of(nodes, stored)
    op, (left, right) = first.op, first.operands[:2]
    assert isinstance(op, TiledDot | Sweep)
    widths = tuple(result.shape[2] for node in nodes for result in node.results if len(result.shape) == 3)
    lefts, rights = (staying, changing) if staying else (changing[:1], changing[1:])
    sources = ([each.load.source for each in group] for group in (lefts, rights))
    computed = [max(0 if isinstance(each, Boxes) else worker_clocks(each[0]) for each in group) for group in sources]
    batch, rows, depth = left.shape
    work = Work(
        batch, rows, depth, left.dtype.itemsize, widths, computed=(computed[0], computed[1]), bounded=op.bounded
    )
    if isinstance(op, TiledDot):
        depth = min(round_up(ceil_div(depth, op.shared_by), GRANULE), depth)
        work = work._replace(promotes=left.dtype in FLOAT8, is_symmetric=op.is_symmetric)
        return work._replace(depth=depth, turns_left=changing[0].is_turned)
    products = (total for total in op.body.totals if not total.combiner)
    work = work._replace(split_widths=sum(width for width, total in zip(widths, products) if total.is_split))
    depths = tuple(each.shape[2] for each, _ in op.partition(first.operands)[0])
    return with_function(
        work._replace(depth=right.shape[2], transients=depths), op.body.function, side_variations(first)
    )


def rings_of(nodes: Sequence[Node], stored: Collection[Value], tiling: Tiling, target: Target) -> list[Ring]:
    """The ring of the steps, and then for a sweep the ring of the operands which stay."""

    def ring(operands: Sequence[Operand], staged: Sequence[Value], room: int) -> Ring:
        offsets, end = dict[Load | Value, int](), 0
        for load in dict.fromkeys(operand.load for operand in operands):
            count, size = load.panels(tiling)
            offsets[load], end = end, end + count * size
        for value in staged:
            offsets[value], end = end, end + tiling.depth * value.dtype.itemsize
        end = round_up(end, _PANEL_ALIGNMENT)
        return Ring(offsets, end, max(1, min(room // end, _MOST_SLOTS)))

    staying, changing = operands_of(nodes, stored)
    resident = [ring(staying, [], 0)] if staying else []
    room = tiling.ring_bytes(target) - sum(each.slot_bytes for each in resident)
    return [ring(changing, _staged(nodes[0]), room), *resident]
