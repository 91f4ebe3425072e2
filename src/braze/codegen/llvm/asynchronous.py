"""Lowers the operations for tensor cores to calls of the machine's `TensorUnit`."""

from collections.abc import Iterator

from braze.codegen.llvm.indices import Indices, Point
from braze.codegen.llvm.registers import Registers
from braze.codegen.machines.tensor_unit import TensorUnit
from braze.codegen.tile import asynchronous as ir
from braze.codegen.tile.ir import Instruction, Tile
from braze.ir.expr import Expr
from braze.ir.types import F32
from braze.native.builder import Value


def _pairs(fragment: ir.Fragment) -> Iterator[tuple[int, Point]]:
    """The first accumulator register of each pair of neighbouring columns, and the tile's register for that pair."""
    for block in range(fragment.block.extent):
        for half in (0, 1):
            yield 4 * block + 2 * half, {fragment.block: block, fragment.half: half}


def _words(tile: Tile, fragment: ir.Fragment, registers: Registers) -> list[Value]:
    """A left operand's registers, in the order in which `wgmma` takes them."""
    f = registers.function
    pairs = [f.splat(registers.get(tile, point), 2) for _, point in _pairs(fragment)]
    if tile.dtype != F32:
        return [f.emit("i32", f"bitcast {pair} to i32") for pair in pairs]
    halves = zip(pairs[::2], pairs[1::2])
    return [f.cast("bitcast", f.extract(pair, index), "i32") for both in halves for index in (0, 1) for pair in both]


def lower_asynchronous(instruction: Instruction, unit: TensorUnit, registers: Registers, indices: Indices) -> None:
    f, operands, results = registers.function, instruction.operands, instruction.results

    def word(expr: Expr) -> Value:
        return f.cast("trunc", indices.value(expr, {}), "i32")

    match op := instruction.op:
        case ir.Bind():
            indices.bind(op.variable.name, registers.get(operands[0], {}))
        case ir.Uniform():
            registers.set(results[0], {}, unit.uniform(registers.get(operands[0], {})))
        case ir.Elect():
            registers.set(results[0], {}, unit.elect())
        case ir.SetRegisters():
            unit.set_registers(op.count, grows=op.grows)
        case ir.InitBarrier():
            unit.init_barrier(word(op.offset), op.arrivals)
        case ir.Arrive():
            unit.arrive(word(op.offset), registers.get(operands[0], {}))
        case ir.ArriveAfterCopies():
            unit.arrive_after_copies(word(op.offset), op.copied_bytes)
        case ir.Wait():
            unit.wait(word(op.offset), word(op.parity))
        case ir.TensorCopy():
            unit.copy(op.view, [word(op.minor), word(op.major), word(op.plane)], word(op.offset), word(op.barrier))
        case ir.Fence():
            unit.fence()
        case ir.Multiply(fragment=None) if op.left is not None:
            unit.multiply(op, word(op.left), word(op.right))
        case ir.Multiply() if op.fragment:
            unit.multiply(op, _words(operands[0], op.fragment, registers), word(op.right))
        case ir.AwaitProducts():
            unit.await_products(op.pending)
        case ir.ReadAccumulators():
            for number, point in _pairs(op.fragment):
                pair = f.pack([unit.read(op.first + number + index) for index in (0, 1)])
                registers.set(results[0], point, pair if results[0].dtype == F32 else f.cast("bitcast", pair, "i32"))
        case ir.WriteAccumulators():
            for number, point in _pairs(op.fragment):
                for index in (0, 1):
                    unit.write(op.first + number + index, f.extract(registers.get(operands[0], point), index))
