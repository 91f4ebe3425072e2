"""Plans a `Contraction`: its tile of registers, its blocks for the cache, its tasks, and the tables of its operands."""

import ctypes
import math
from weakref import WeakValueDictionary

import numpy as np

from braze.devices.cpu.memory import Block
from braze.devices.cpu.steps import NativeStep, Step
from braze.devices.host.product_kernels import Side, Tile, copying_packer, multiplier, transposing_packer
from braze.devices.host.product_tasks import ROOM_BYTES, Job, task_runner
from braze.errors import DeviceError
from braze.ir.sizes import ceil_div, round_up
from braze.native.once import once
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.contraction import Contraction, Digits, Operand, run_of
from braze.runtime.target import Target

_WIDE_TILES = Tile(6, 4), Tile(8, 3), Tile(12, 2), Tile(8, 2), Tile(8, 1)  # for 32 registers
_NARROW_TILES = Tile(6, 2), Tile(4, 2), Tile(8, 1)  # for 16
_BLOCK_ROWS = 48  # a multiple of every tile's rows and of every vector's length
_BLOCK_DEPTH_BYTES, _BLOCK_VECTORS = 1536, 16
_SMALLEST_TASK, _TASKS_PER_CORE = 1 << 19, 4  # multiplications
_CALL_COST = 1 << 12
"""The cost of starting a task, in multiplications."""


@once
def _rooms(count: int) -> Block:
    """They last as long as the process, and take memory only as far as they are used."""
    block = Block(count * ROOM_BYTES)
    for room in range(count):
        ctypes.c_int64.from_address(block.address + room * ROOM_BYTES).value = 0
    return block


def _offsets(digits: Digits) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for extent, stride in digits:
        offsets = np.add.outer(offsets, np.arange(extent) * stride).ravel()
    return offsets


def _best_tile(rows: int, vectors: int, target: Target) -> Tile:
    def cycles(tile: Tile) -> float:
        # A step waits for its multiplications, for its loads, or for the step before it.
        step = max(tile.rows * tile.vectors, 8) + (tile.rows + tile.vectors) / 4
        return ceil_div(rows, tile.rows) * ceil_div(vectors, tile.vectors) * step

    return min(_WIDE_TILES if target.vector_bytes == 64 else _NARROW_TILES, key=cycles)


class _Product:
    """Holds all that its `job` points to."""

    def __init__(self, call: Contraction, target: Target) -> None:
        (batch, rows, columns), size = call.shape, call.dtype.itemsize
        self._width = width = target.vector_bytes // size
        self._held: list[object] = []
        tile = _best_tile(rows, ceil_div(columns, width), target)
        tile_columns, deepest = tile.vectors * width, _BLOCK_DEPTH_BYTES // size
        task_depth = call.part_depth
        block_depth = round_up(ceil_div(task_depth, ceil_div(task_depth, deepest)), width)

        by_rows = run_of(call.left.summed) >= run_of(call.left.kept)
        left_strides = (deepest + width, 1) if by_rows else (1, _BLOCK_ROWS + width)
        left = self._side(call.left, by_rows, max(left_strides) * size)
        panel_pitch = (block_depth + width) * tile_columns * size
        by_columns = run_of(call.right.summed) > run_of(call.right.kept)
        right = self._side(call.right, by_columns, tile_columns * size, panel_pitch)

        units = (tile.rows if by_rows else math.lcm(tile.rows, width)), tile_columns
        task_rows, task_columns = _task_shape(call, units, _BLOCK_VECTORS // tile.vectors * tile_columns, target)
        row_tasks, column_tasks = ceil_div(rows, task_rows), ceil_div(columns, task_columns)
        self.job = Job(
            left=left,
            right=right,
            multiply=multiplier(call.dtype, width, tile, left_strides).address("multiply"),
            tasks=batch * call.parts * row_tasks * column_tasks,
            group_tasks=ceil_div(_SMALLEST_TASK, task_rows * task_columns * task_depth + _CALL_COST),
            rows=rows,
            columns=columns,
            depth=call.depth,
            task_rows=task_rows,
            task_columns=task_columns,
            task_depth=task_depth,
            row_tasks=row_tasks,
            column_tasks=column_tasks,
            parts=call.parts,
            block_rows=_BLOCK_ROWS,
            block_depth=block_depth,
            tile_rows=tile.rows,
            tile_columns=tile_columns,
            left_row_bytes=left_strides[0] * size,
            element_bytes=size,
            row_bytes=call.row_stride * size,
            member_bytes=call.batch_stride * size,
            part_bytes=call.part_size * size,
            rooms=_rooms(target.cores).address,
            room_count=target.cores,
        )

    def _table(self, words: np.ndarray) -> int:
        self._held.append(table := np.ascontiguousarray(words, np.int64))
        return table.ctypes.data

    def _side(self, operand: Operand, summed_is_minor: bool, pitch: int, panel_pitch: int = 0) -> int:
        """The address of a record that tells tasks how to pack an operand. Only the right one has panels."""
        width, size, packed_size = self._width, operand.dtype.itemsize, max(operand.dtype.itemsize, 4)
        lines, minor = (operand.kept, operand.summed) if summed_is_minor else (operand.summed, operand.kept)
        offsets = _offsets(minor)
        breaks = np.diff(offsets, prepend=0) != 1
        breaks[::width] = True
        starts = np.flatnonzero(breaks)

        packer, places = copying_packer, starts * packed_size
        if panel_pitch and summed_is_minor:
            packer, places = transposing_packer, starts * pitch
        elif panel_pitch:
            places = places // pitch * panel_pitch + places % pitch
        side = Side(
            pack=packer(operand.dtype, width).address("pack"),
            members=self._table((_offsets(operand.batch) + operand.start) * size),
            lines=self._table(_offsets(lines) * size),
            pieces=self._table(np.stack([offsets[starts] * size, places, np.diff(starts, append=len(offsets))], 1)),
            first_pieces=self._table(np.searchsorted(starts, np.arange(0, len(offsets) + width, width))),
            summed_is_minor=summed_is_minor,
            pitch=pitch,
            panel_pitch=panel_pitch,
        )
        self._held.append(side)
        return ctypes.addressof(side)


def _task_shape(call: Contraction, units: tuple[int, int], widest: int, target: Target) -> list[int]:
    """The shape is as square as can be, since each task packs all that its rows and columns need."""
    batch, *extents = call.shape
    counts = [1, ceil_div(extents[1], widest)]
    wanted = ceil_div(_TASKS_PER_CORE * target.cores, batch * call.parts) if target.cores > 1 else 1
    while True:
        sides = [round_up(ceil_div(extent, count), unit) for extent, count, unit in zip(extents, counts, units)]
        divisible = [axis for axis in (0, 1) if sides[axis] > max(units[axis], _BLOCK_ROWS)]
        is_large = math.prod(sides) * call.part_depth >= 2 * _SMALLEST_TASK
        if math.prod(counts) >= wanted or not divisible or not is_large:
            return sides
        counts[max(divisible, key=sides.__getitem__)] *= 2


_products: WeakValueDictionary[tuple[Contraction, Target], _Product] = WeakValueDictionary()


def contraction_steps(target: Target, call: Contraction, thunk: LibraryThunk) -> list[Step]:
    slices = thunk.operands + thunk.results
    spans = call.left.span, call.right.span, range(call.parts * call.part_size)
    for span, dtype, slice in zip(spans, (call.left.dtype, call.right.dtype, call.dtype), slices, strict=True):
        if span.start < 0 or span.stop * dtype.itemsize > slice.size:
            raise DeviceError(f"A product reaches elements {span.start} to {span.stop} of {slice.size} bytes")
    product = _products.get((call, target)) or _products.setdefault((call, target), _Product(call, target))
    groups = ceil_div(product.job.tasks, product.job.group_tasks)
    return [NativeStep(task_runner().address("run"), (ctypes.addressof(product.job), *slices), groups, product)]
