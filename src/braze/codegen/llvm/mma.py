"""Lowers a product of tiles to the warp's matrix instructions."""

from braze.codegen.llvm.indices import Point
from braze.codegen.llvm.registers import Registers, points, vector_of
from braze.codegen.machines.base import WorkItem
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Instruction, Tile
from braze.native.builder import Value, vector


def lower_mma(op: ir.Mma, instruction: Instruction, item: WorkItem, registers: Registers) -> None:
    function, (left, right, total), (result,) = item.function, instruction.operands, instruction.results
    term = vector_of(op.depth)
    assert term
    count = term.extent * left.dtype.itemsize // 4
    known: dict[Value, list[Value]] = {}

    def words(tile: Tile, point: Point) -> list[Value]:
        if (terms := registers.get(tile, point)) not in known:
            packed = function.emit(
                vector("i32", count), f"bitcast {function.splat(terms, term.extent)} to <{count} x i32>"
            )
            known[terms] = [function.extract(packed, index) for index in range(count)]
        return known[terms]

    # The steps of one sum depend on each other, so those of all the others come between them.
    totals: list[tuple[list[Point], list[list[Value]]]] = []
    for point in points(set(result.dims) - {op.half}):
        halves: list[Point] = [{**point, op.half: half} for half in (0, 1)]
        pairs = [(2 * block, 2 * block + 1) for block in range(op.block.extent)]
        firsts = [
            [registers.get(total, {**at, op.element: element}) for at in halves for element in pair] for pair in pairs
        ]
        totals.append((halves, firsts))
    for at in points(op.depth):
        for step in range(0, count, 2):
            for halves, blocks in totals:
                rows = [words(left, {**half, **at})[word] for word in (step, step + 1) for half in halves]
                for block, sums in enumerate(blocks):
                    column = words(right, {**halves[0], **at, op.block: block})[step : step + 2]
                    blocks[block] = item.mma(left.dtype, rows, column, sums)
    for halves, blocks in totals:
        for half, at in enumerate(halves):
            registers.set(
                result, at, function.pack([sums[2 * half + element] for sums in blocks for element in (0, 1)])
            )
