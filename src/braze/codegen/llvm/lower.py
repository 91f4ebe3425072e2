"""Lowers tile IR to LLVM IR, the same way for every machine."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, get_args

import numpy as np

from braze.codegen import elementwise
from braze.codegen.llvm.accesses import Accesses
from braze.codegen.llvm.asynchronous import lower_asynchronous
from braze.codegen.llvm.host_accesses import HostAccesses
from braze.codegen.llvm.indices import Indices, Point, index_bits
from braze.codegen.llvm.registers import FALSE, TRUE, Registers, each_element_of, literal, points, register, vector_of
from braze.codegen.machines.base import Machine, Prototype, WorkItem
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import AsyncOp
from braze.codegen.tile.ir import Instruction, TileKernel
from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.types import elements_per_byte
from braze.native.builder import Module, Value, Variable
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import Target


def lower(kernel: TileKernel, name: str, machine: Machine, module: Module) -> Prototype:
    prototype = Prototype(
        name,
        kernel.written,
        len(kernel.symbols),
        kernel.threads,
        kernel.shared_bytes,
        cluster=kernel.cluster,
        min_blocks=kernel.min_blocks,
        copies=kernel.copies,
        whole_lines=kernel.whole_lines,
        tensor_maps=kernel.tensor_maps,
        accumulators=kernel.accumulators,
        cooperative=kernel.barrier_buffer is not None,
    )
    with machine.kernel(module, prototype) as item:
        _Lowering(kernel, item, machine.target).run(kernel.body)
    return prototype


def _is_kept_packed(declared: ir.Tile) -> bool:
    """A variable holds whole bytes as they were loaded, so that a load ahead of time waits for no unpacking."""
    per_byte, element = elements_per_byte(declared.dtype), vector_of(declared.dims)
    return per_byte > 1 and element is not None and element.extent % per_byte == 0


class _Lowering:
    def __init__(self, kernel: TileKernel, item: WorkItem, target: Target) -> None:
        self.item, self.function, self.barrier_buffer = item, item.function, kernel.barrier_buffer
        self.registers = Registers(self.function, target)
        self.get = self.registers.get
        self.indices = Indices(self.function, index_bits(kernel.operations), self.registers.numbered)
        self.accesses = (Accesses if target.is_gpu else HostAccesses)(item, self.registers, self.indices)
        self.variables: dict[Hashable, Variable] = {}
        names = [ir.BLOCK, ir.THREAD, *(symbol.name for symbol in kernel.symbols)]
        for name, value in zip(names, [item.group, item.item, *item.scalars], strict=True):
            self.indices.bind(name, value)

    def run(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            op, results = instruction.op, instruction.results
            if lower_whole := _WHOLE.get(type(op)):
                lower_whole(self, op, instruction)
                continue
            rule, each = _BY_REGISTER[type(op)], points(results[0].dims)
            for result, values in zip(results, zip(*[rule(self, op, instruction, point) for point in each])):
                self.registers.set_all(result, each, values)

    def literal(self, op: ir.Literal, instruction: Instruction, point: Point) -> list[Value]:
        return [literal(op)]

    def index(self, op: ir.Index, instruction: Instruction, point: Point) -> list[Value]:
        value = self.indices.value(op.value.at(point), point)
        type = elementwise.register_type(instruction.results[0].dtype)
        return [self.function.cast("sext" if type == "i64" else "trunc", value, type)]

    def test(self, op: ir.Test, instruction: Instruction, point: Point) -> list[Value]:
        excess = op.excess.at(point)
        if excess.high <= 0 or excess.low > 0:
            return [TRUE if excess.high <= 0 else FALSE]
        return [self.function.compare("sle", self.indices.value(excess - excess.constant, point), -excess.constant)]

    def apply(self, op: ops.Elementwise, instruction: Instruction) -> None:
        registers, operands, (result,) = self.registers, instruction.operands, instruction.results
        each, dtype = points(result.dims), operands[-1].dtype
        rows = zip(*[registers.get_all(operand, each) for operand in operands])
        registers.set_all(result, each, [registers.apply(op, row, dtype) for row in rows])

    def combine(self, op: ir.Combine, instruction: Instruction, point: Point) -> list[Value]:
        operands = [self.get(operand, point) for operand in instruction.operands]
        return self.registers.combine(op.combiner, [result.dtype for result in instruction.results], operands)

    def fold(self, op: ir.Fold, instruction: Instruction, point: Point) -> list[Value]:
        function, dtypes = self.function, [result.dtype for result in instruction.results]

        def tree(rows: list[list[Value]]) -> list[Value]:
            while len(rows) > 1:
                pairs = [self.registers.combine(op.combiner, dtypes, a + b) for a, b in zip(rows[::2], rows[1::2])]
                rows = pairs + rows[2 * len(pairs) :]
            return rows[0]

        values = tree([[self.get(tile, at) for tile in instruction.operands] for at in points(op.dims, point)])
        if element := vector_of(op.dims):
            count = element.extent
            while (
                count > 2 and not self.registers.target.is_gpu
            ):  # vector arithmetic takes half of the elements at once
                whole, count = [function.splat(value, count) for value in values], count // 2
                values = tree([[function.shuffle(v, v, range(i, i + count)) for v in whole] for i in (0, count)])
            values = tree([[function.extract(value, index) for value in values] for index in range(count)])
        for mask in op.masks:
            values = self.registers.combine(
                op.combiner, dtypes, values + [self.item.shuffled(value, mask) for value in values]
            )
        return values

    def shuffle(self, op: ir.Shuffle, instruction: Instruction, point: Point) -> list[Value]:
        return [self.item.shuffled(self.get(instruction.operands[0], point), op.mask)]

    def ballot(self, op: ir.Ballot, instruction: Instruction, point: Point) -> list[Value]:
        return [self.item.ballot(self.get(instruction.operands[0], point))]

    def pick(self, op: ir.Pick, instruction: Instruction, point: Point) -> list[Value]:
        return [self.get(instruction.operands[0], {**point, op.dim: op.index})]

    def stack(self, op: ir.Stack, instruction: Instruction, point: Point) -> list[Value]:
        if ir.is_vector(op.dim):
            return [self.function.pack([self.get(operand, point) for operand in instruction.operands])]
        return [self.get(instruction.operands[point[op.dim]], point)]

    def load(self, op: ir.Load, instruction: Instruction, point: Point) -> list[Value]:
        return [self.accesses.load(op, instruction.results[0], point)]

    def prefetch(self, op: ir.Prefetch, instruction: Instruction) -> None:
        self.accesses.prefetch(op)

    def store(self, op: ir.Store, instruction: Instruction) -> None:
        self.accesses.store(op, instruction.operands)

    def contract(self, op: ir.Contract, instruction: Instruction, point: Point) -> list[Value]:
        left, right, initial = instruction.operands
        element, fma = vector_of(op.dims), ops.Elementwise(Fn.FMA, initial.dtype)
        terms = [each for at in points(op.dims, point) for each in each_element_of(at, element)]
        # A thread with few totals splits each into several chains, or it would wait on every addition.
        chains = max(1, min(4 // math.prod(dim.extent for dim in instruction.results[0].dims), len(terms) // 4))
        totals = [self.get(initial, point), *[elementwise.literal(np.zeros((), fma.dtype))] * (chains - 1)]
        for index, at in enumerate(terms):
            operands = [self.get(left, at), self.get(right, at), totals[index % chains]]
            totals[index % chains] = self.registers.apply(fma, operands, fma.dtype)
        add = ops.Elementwise(Fn.ADD, fma.dtype)
        return [reduce(lambda a, b: self.registers.apply(add, [a, b], add.dtype), totals)]

    def asynchronous(self, op: AsyncOp, instruction: Instruction) -> None:
        lower_asynchronous(instruction, self.item.tensor_unit, self.registers, self.indices)

    def _as_kept(self, value: ir.Tile, declared: ir.Tile, point: Point) -> Value:
        element = vector_of(declared.dims)
        kept = self.function.splat(self.get(value, point), element.extent if element else 1)
        return self.accesses.words.packed(kept, declared.dtype) if _is_kept_packed(declared) else kept

    def declare(self, op: ir.Declare, instruction: Instruction) -> None:
        (initial,), (declared,) = instruction.operands, instruction.results
        for point in points(declared.dims):
            self.variables[register(declared, point)] = self.function.variable(self._as_kept(initial, declared, point))

    def read(self, op: ir.Read, instruction: Instruction, point: Point) -> list[Value]:
        (declared,) = instruction.operands
        kept = self.variables[register(declared, point)].get()
        return [self.accesses.words.unpacked(kept, declared.dtype) if _is_kept_packed(declared) else kept]

    def assign(self, op: ir.Assign, instruction: Instruction) -> None:
        declared, value = instruction.operands
        for point in points(declared.dims):
            self.variables[register(declared, point)].set(self._as_kept(value, declared, point))

    def loop(self, op: ir.For, instruction: Instruction) -> None:
        count = self.indices.value(op.count, {})
        with self.indices.scope(), self.function.loop(0, count) as counter:
            self.indices.bind(op.counter.name, counter)
            self.run(instruction.body)

    def branch(self, op: ir.If, instruction: Instruction) -> None:
        with self.indices.scope(), self.function.when(self.get(instruction.operands[0], {})):
            self.run(instruction.body)

    def repeat(self, op: ir.While, instruction: Instruction) -> None:
        body = instruction.body
        test = next(index for index, inner in enumerate(body) if isinstance(inner.op, ir.Proceed))

        def condition() -> Value:
            self.run(body[:test])
            return self.get(body[test].operands[0], {})

        with self.indices.scope(), self.function.while_(condition):
            self.run(body[test + 1 :])

    def step(self, op: ir.Step, instruction: Instruction) -> None:
        self.run(instruction.body)

    def barrier(self, op: ir.Barrier, instruction: Instruction) -> None:
        item = self.item
        if op.scope is Scope.GRID:
            assert self.barrier_buffer is not None
            item.grid_barrier(item.buffers[self.barrier_buffer])
        else:
            {Scope.WARP: item.warp_barrier, Scope.BLOCK: item.barrier, Scope.CLUSTER: item.cluster_barrier}[op.scope]()


_BY_REGISTER: dict[type, Callable[[_Lowering, Any, Instruction, Point], list[Value]]] = {
    ir.Literal: _Lowering.literal,
    ir.Index: _Lowering.index,
    ir.Test: _Lowering.test,
    ir.Load: _Lowering.load,
    ir.Read: _Lowering.read,
    ir.Combine: _Lowering.combine,
    ir.Fold: _Lowering.fold,
    ir.Shuffle: _Lowering.shuffle,
    ir.Ballot: _Lowering.ballot,
    ir.Pick: _Lowering.pick,
    ir.Stack: _Lowering.stack,
    ir.Contract: _Lowering.contract,
}
_WHOLE: dict[type, Callable[[_Lowering, Any, Instruction], None]] = {
    ops.Elementwise: _Lowering.apply,
    ir.Store: _Lowering.store,
    ir.Prefetch: _Lowering.prefetch,
    ir.Declare: _Lowering.declare,
    ir.Assign: _Lowering.assign,
    ir.For: _Lowering.loop,
    ir.If: _Lowering.branch,
    ir.While: _Lowering.repeat,
    ir.Step: _Lowering.step,
    ir.Barrier: _Lowering.barrier,
    **dict.fromkeys(get_args(AsyncOp), _Lowering.asynchronous),
}
