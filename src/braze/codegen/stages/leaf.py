"""What the kernel of every row operation has: a builder, its operands' elements, and its results' memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from braze.codegen.stages.elemental import Elemental, Place
from braze.codegen.stages.layout import Layout
from braze.codegen.tile import ir
from braze.codegen.tile.barriers import insert_barriers
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Memory, Tile, TileKernel
from braze.ir import ops
from braze.ir.expr import Expr, Var, var
from braze.ir.functions import Fn
from braze.ir.graph import Value
from braze.ir.indexing import identity_position
from braze.ir.sizes import round_up
from braze.ir.types import DType
from braze.plan.fusion.stage import Access
from braze.plan.kernels.rows import RowStep
from braze.plan.schedules.schedule import Scope


class RowKernel:
    def __init__(self, step: RowStep, buffers: Mapping[Value, int], blocks: int, threads: int) -> None:
        self.step, self.builder = step, TileBuilder()
        self.blocks, self.threads = blocks, threads
        self.block, self.thread = var(ir.BLOCK, blocks), var(ir.THREAD, threads)
        self.symbols: dict[Var, int] = {}
        self.shared_bytes = 0
        self.min_blocks: int | None = None
        self._buffers = buffers

    def memory(self, value: Value) -> Memory:
        return Memory(value.dtype, "buffer", self._buffers[value])

    def allocate(self, dtype: DType, count: int) -> Memory:
        memory = Memory(dtype, "shared", 0, self.shared_bytes, count * dtype.itemsize, Scope.BLOCK)
        self.shared_bytes += round_up(memory.size, 16)
        return memory

    def elements(self, operands: Sequence[Value], layout: Layout) -> list[Tile]:
        """`layout` gives a coordinate for each of the `axis_variables` of the operands' shape."""
        loaded = {value: Place(self.memory(value)) for value in self.step.reads}
        elemental = Elemental(self.builder, layout, loaded, {})
        return [elemental.tile(Access(operand, identity_position(operand.shape))) for operand in operands]

    def store_results(self, tiles: Sequence[Tile], layout: Layout) -> None:
        """`layout` is over the results' axes."""
        results = self.step.writes
        position = identity_position(results[0].shape).substitute(layout.coordinates)
        for result, tile in zip(results, tiles, strict=True):
            store = ir.Store((self.memory(result),), position)
            self.builder.store(store, [self.converted(tile, result.dtype)], self.builder.mask(layout.excesses))

    def converted(self, tile: Tile, dtype: DType) -> Tile:
        return tile if tile.dtype == dtype else self.builder.apply(ops.Elementwise(Fn.CONVERT, dtype), tile)

    def unstack(self, tiles: Sequence[Tile], register: Expr) -> list[list[Tile]]:
        """The tiles at each value of a register variable, which is a constant if it has only one."""
        if not register.variables:
            return [list(tiles)]
        (dim,) = register.variables
        return [[self.builder.pick(tile, dim, index) for tile in tiles] for index in range(dim.extent)]

    def stack(self, parts: Sequence[Sequence[Tile]], register: Expr) -> list[Tile]:
        if not register.variables:
            return list(parts[0])
        (dim,) = register.variables
        return [self.builder.stack(tiles, dim) for tiles in zip(*parts)]

    def declare(self, dtypes: Iterable[DType], dims: Collection[Var]) -> list[Tile]:
        return [self.builder.declare(self.builder.literal(np.zeros((), dtype)), dims) for dtype in dtypes]

    def assign(self, declared: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        for pair in zip(declared, tiles, strict=True):
            self.builder.assign(*pair)

    def read(self, declared: Sequence[Tile]) -> list[Tile]:
        return [self.builder.read(each) for each in declared]

    def finished(self) -> TileKernel:
        flags = ir.written_buffers(self._buffers, self.step.writes)
        body, symbols = self.builder.body, tuple(self.symbols)
        return insert_barriers(
            TileKernel(body, flags, symbols, self.threads, self.shared_bytes, min_blocks=self.min_blocks)
        )
