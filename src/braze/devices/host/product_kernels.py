"""The native code of matrix products: copying blocks of the operands into cache, and multiplying them there.

Each function is compiled when a product first needs it. None depends on a shape.
"""

import itertools
from typing import NamedTuple

from braze.ir.types import BF16, F32, F64, DType
from braze.native.builder import Function, Module, Value, constant, vector
from braze.native.jit import Library, jit
from braze.native.once import once
from braze.native.records import View, record

Side = record(
    "Side",
    "pack:pointer members:pointer lines:pointer pieces:pointer first_pieces:pointer summed_is_minor pitch panel_pitch",
)
"""How to pack one operand. Of its two axes, the minor has runs in memory, and the other numbers its lines.

`members` and `lines` are tables of offsets in bytes. The minor axis is cut into `pieces`, each at most a vector
long: three words for the offset in a line, the place in the block and the length. `first_pieces` has the number of
the piece that starts at each whole vector. Pitches are the bytes between lines and between panels of the block.
"""
PIECE_WORDS = 3

_TYPES = {BF16: "i16", F32: "float", F64: "double"}
_LINES_AHEAD = 4
"""A block's lines are too short, and too far apart, for the processor to fetch them early by itself."""


class Tile(NamedTuple):
    """The results that stay in registers."""

    rows: int
    vectors: int


def _first_elements(f: Function, count: Value, width: int) -> Value:
    numbers = f.pack([constant("i32", element) for element in range(width)])
    return f.compare("slt", numbers, f.splat(f.cast("trunc", count, "i32"), width))


def _prefetch(f: Function, address: Value, *, writes: bool) -> None:
    nearest_cache, as_data = 3, 1
    f.call("llvm.prefetch.p0", "void", address, *(constant("i32", n) for n in (writes, nearest_cache, as_data)))


def _widened(f: Function, loaded: Value, dtype: DType) -> Value:
    return f.cast("bitcast", f.binary("shl", f.cast("zext", loaded, "i32"), 16), "float") if dtype == BF16 else loaded


class _Packer:
    """Starts `pack(side, block, source, first line, end of lines, first element, end of elements)`.

    It stores whole vectors. What follows a short piece lands where a later store goes, or where nothing is read.
    """

    def __init__(self, dtype: DType, width: int) -> None:
        self.module, self.dtype, self.width = Module(), dtype, width
        self.type = vector(_TYPES[dtype], width)
        self.f = f = self.module.function("pack", "void", ["ptr"] * 3 + ["i64"] * 4, suffix="nounwind")
        side, block, self._source, self.first_line, self.end_line, first, end = f.parameters
        side_view = View(f, Side, side)
        self.pitch, self.panel_pitch = side_view["pitch"], side_view["panel_pitch"]
        self._lines, self._pieces = side_view["lines"], side_view["pieces"]
        self.piece_range = [
            f.load_word(side_view["first_pieces"], f.binary("udiv", f.add(element, width - 1), width))
            for element in (first, end)
        ]
        self.block = f.offset(block, f.sub(0, self.piece(self.piece_range[0])[1]))

    def line(self, number: Value) -> Value:
        return self.f.offset(self._source, self.f.load_word(self._lines, number))

    def piece(self, number: Value) -> list[Value]:
        words = self.f.offset(self._pieces, self.f.mul(number, PIECE_WORDS), "i64")
        return [self.f.load_word(words, index) for index in range(PIECE_WORDS)]

    def load(self, addresses: list[Value], length: Value) -> list[Value]:
        f, is_whole = self.f, self.f.compare("eq", length, self.width)
        loaded = [f.variable(Value(self.type, "poison")) for _ in addresses]
        with f.when(is_whole):
            for variable, address in zip(loaded, addresses):
                variable.set(f.load(self.type, address, 1))
        with f.when(f.binary("xor", is_whole, 1)):
            mask = _first_elements(f, length, self.width)
            for variable, address in zip(loaded, addresses):
                variable.set(f.masked_load(address, mask, constant(self.type, 0)))
        return [_widened(f, variable.get(), self.dtype) for variable in loaded]


@once
def copying_packer(dtype: DType, width: int) -> Library:
    packer = _Packer(dtype, width)
    f = packer.f
    with f.loop(packer.first_line, packer.end_line) as number:
        line, packed = (
            packer.line(number),
            f.offset(packer.block, f.mul(f.sub(number, packer.first_line), packer.pitch)),
        )
        ahead = packer.line(f.intrinsic("smin", f.add(number, _LINES_AHEAD), f.sub(packer.end_line, 1)))
        with f.loop(*packer.piece_range) as piece:
            offset, place, length = packer.piece(piece)
            _prefetch(f, f.offset(ahead, offset), writes=False)
            f.store(packer.load([f.offset(line, offset)], length)[0], f.offset(packed, place), 1)
    return jit(packer.module)


@once
def transposing_packer(dtype: DType, width: int) -> Library:
    """Lines become the columns of panels, whose rows are `pitch` bytes long."""
    packer = _Packer(dtype, width)
    f, vector_bytes = packer.f, width * max(dtype.itemsize, 4)
    count = f.binary("udiv", f.add(f.sub(packer.end_line, packer.first_line), width - 1), width)
    with f.loop(0, count) as square:
        first, last = f.add(packer.first_line, f.mul(square, width)), f.sub(packer.end_line, 1)
        lines = [packer.line(f.intrinsic("smin", f.add(first, element), last)) for element in range(width)]
        panel, column = (f.binary(opcode, f.mul(square, vector_bytes), packer.pitch) for opcode in ("udiv", "urem"))
        columns = f.offset(packer.block, f.add(f.mul(panel, packer.panel_pitch), column))
        with f.loop(*packer.piece_range) as piece:
            offset, place, length = packer.piece(piece)
            packed = f.offset(columns, place)
            for row in _transposed(f, packer.load([f.offset(line, offset) for line in lines], length)):
                f.store(row, packed, 1)
                packed = f.offset(packed, packer.pitch)
    return jit(packer.module)


def _transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Each round exchanges one bit of the row's number with that bit of the vector element's."""
    width, rows = len(rows), list(rows)
    for bit in (1 << power for power in range(width.bit_length() - 1)):
        for low in (number for number in range(width) if not number & bit):
            pair = rows[low], rows[low + bit]
            for number, shift in ((low, 0), (low + bit, bit)):
                rows[number] = f.shuffle(*pair, [(i & ~bit) + shift + width * bool(i & bit) for i in range(width)])
    return rows


@once
def multiplier(dtype: DType, width: int, tile: Tile, left_strides: tuple[int, int]) -> Library:
    """`multiply(result, left, panel, depth, bytes between rows, rows, columns, adds)` does one tile.

    `left_strides` are the elements between the packed left operand's rows, and between its columns.
    """
    module, scalar = Module(), _TYPES[dtype]
    f = module.function("multiply", "void", ["ptr"] * 3 + ["i64"] * 4 + ["i1"], suffix="nounwind")
    result, left, panel, depth, row_bytes, rows, columns, adds = f.parameters
    type = vector(scalar, width)
    totals = [[f.variable(constant(type, 0)) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    lines = [f.offset(result, f.mul(row_bytes, row)) for row in range(tile.rows)]
    for line, index in itertools.product(lines, range(tile.vectors)):
        _prefetch(f, f.offset(line, index, type), writes=True)
    with f.loop(0, depth) as k:
        column, right_row = f.offset(left, f.mul(k, left_strides[1]), scalar), f.mul(k, tile.vectors)
        rights = [f.load(type, f.offset(panel, f.add(right_row, index), type), 1) for index in range(tile.vectors)]
        for row, row_totals in enumerate(totals):
            factor = f.splat(f.load(scalar, f.offset(column, row * left_strides[0], scalar)), width)
            for total, right in zip(row_totals, rights):
                total.set(f.intrinsic("fmuladd", factor, right, total.get()))

    masks = [_first_elements(f, f.sub(columns, index * width), width) for index in range(tile.vectors)]
    earlier_masks = [f.binary("and", mask, f.splat(adds, width)) for mask in masks]
    for row, row_totals in enumerate(totals):
        with f.when(f.compare("sle", rows, row)):
            f.ret()
        addresses = [f.offset(lines[row], index, type) for index in range(tile.vectors)]
        earlier = [f.masked_load(address, mask, constant(type, 0)) for address, mask in zip(addresses, earlier_masks)]
        for total, old, address, mask in zip(row_totals, earlier, addresses, masks):
            f.masked_store(f.add(total.get(), old), address, mask)
    return jit(module)
