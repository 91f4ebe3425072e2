"""Lowers loads and stores: as vectors where elements are neighbours in memory, and element by element elsewhere."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from braze.codegen import elementwise
from braze.codegen.llvm.atomics import adds_vectors, is_nonzero, merged_across_warp, update_atomically
from braze.codegen.llvm.indices import Indices, Point
from braze.codegen.llvm.registers import FALSE, TRUE, Registers, each_element_of, points, vector_of
from braze.codegen.machines.base import WorkItem
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.devices.sim.abi import swizzled
from braze.ir.expr import Expr, Var, const
from braze.native.builder import Value, constant, vector, vector_width

_MOST_SELECTED = 8
_SWIZZLE_PERIOD = 1024


class Accesses:
    def __init__(self, item: WorkItem, registers: Registers, indices: Indices) -> None:
        self.item, self.function, self.registers, self.indices = item, item.function, registers, indices
        self._private: dict[int, Value] = {}
        self._loading: Tile | None = None
        self._loaded: dict[Expr, Value] = {}

    def load(self, op: ir.Load, result: Tile, point: Point) -> Value:
        """Registers of a tile that hold the same element, as many do in a product, share one load."""
        position = op.position.at(point)
        if result is not self._loading:
            self._loading, self._loaded = result, {}
        if position not in self._loaded:
            self._loaded[position] = self._load_elements(op, position, point)
        return self._loaded[position]

    def _load_elements(self, op: ir.Load, position: Expr, point: Point) -> Value:
        element = vector_of(position.variables)
        if element and position.stride(element) == 1 and op.memory.space != "private":
            return self._load(op.memory, position.at({element: 0}), point, element.extent)
        return self.function.pack(
            [self._load(op.memory, position.at(at), at) for at in each_element_of(point, element)]
        )

    def prefetch(self, op: ir.Prefetch) -> None:
        for point in points(op.position.variables):
            self.item.prefetch(self._address(op.memory, op.position.at(point), point)[0])

    def store(self, op: ir.Store, operands: Sequence[Tile]) -> None:
        dims = {dim for expr in ir.expressions(op) for dim in expr.variables}
        dims.update(dim for tile in operands for dim in tile.dims)
        if op.atomic:
            self._update_atomically(op, operands, dims)
            return
        element, private = vector_of(dims), op.memories[0].space == "private"
        can_mask = not self.registers.target.is_gpu or element not in operands[-1].dims
        for point in points(dims):
            position = op.position.at(point)
            if element and position.stride(element) == 1 and can_mask and not private:
                self._store(op, operands, position.at({element: 0}), point, element.extent)
            else:
                for at in each_element_of(point, element):
                    (self._store_private if private else self._store)(op, operands, position.at(at), at)

    def _address(self, memory: Memory, position: Expr, point: Point) -> tuple[Value, int]:
        """The address of an element, and its alignment."""
        size = memory.dtype.itemsize
        if memory.space == "private" and memory.number not in self._private:
            self._private[memory.number] = self.function.stack(f"[{memory.size} x i8]")
        bases = self._private if memory.space == "private" else self.item.buffers
        base = self.item.scratch if memory.space in ("shared", "exchange") else bases[memory.number]
        position += memory.offset // size
        if memory.swizzled:  # The pattern repeats, so whole periods can be an immediate offset.
            periods = position.constant * size // _SWIZZLE_PERIOD * _SWIZZLE_PERIOD
            offset = swizzled(self.function, self.indices.value(position * size - periods, point))
            return self.function.offset(self.function.offset(base, offset), periods), math.gcd(
                position.alignment * size, 16
            )
        address = self.indices.address(base, elementwise.memory_type(memory.dtype), position, point)
        return address, math.gcd(position.alignment * size, 16)

    def _register_choices(self, memory: Memory, position: Expr, point: Point) -> list[tuple[Expr, Value]]:
        """A small private array stays in registers if a varying index tries each element: the tests for those."""
        elements = memory.size // memory.dtype.itemsize
        if memory.space != "private" or not position.terms or elements > _MOST_SELECTED:
            return []
        index = self.indices.value(position, point)
        reached = range(max(position.low, 0), min(position.high + 1, elements))
        return [(const(number), self.function.compare("eq", index, number)) for number in reached]

    def _load(self, memory: Memory, position: Expr, point: Point, count: int = 1) -> Value:
        function = self.function
        if choices := self._register_choices(memory, position, point):
            chosen = self._load(memory, choices[0][0], point)
            for index, matches in choices[1:]:
                chosen = function.select(matches, self._load(memory, index, point), chosen)
            return chosen
        type = vector(elementwise.memory_type(memory.dtype), count)
        loaded = (function if memory.space == "private" else self.item).load(
            type, *self._address(memory, position, point)
        )
        return elementwise.from_memory(function, loaded, memory.dtype)

    def _only_if(self, mask: Value) -> AbstractContextManager[None]:
        return nullcontext() if mask == TRUE or vector_width(mask.type) > 1 else self.function.when(mask)

    def _new_values(self, op: ir.Store, values: list[Value], position: Expr, point: Point, count: int) -> list[Value]:
        if not op.combiner:
            return values
        old = [self._load(memory, position, point, count) for memory in op.memories]
        return self.registers.combine(op.combiner, [memory.dtype for memory in op.memories], old + values)

    def _store(self, op: ir.Store, operands: Sequence[Tile], position: Expr, point: Point, count: int = 1) -> None:
        function = self.function
        *values, mask = (self.registers.get(operand, point) for operand in operands)
        if mask == FALSE:
            return
        places = [self._address(memory, position, point) for memory in op.memories]
        if op.memories[0].swizzled:
            self.item.wrote_panel()
        if op.peer:
            rank = constant("i32", op.peer.at(point).constant)
            places = [(self.item.in_peer(address, rank), align) for address, align in places]
        with self.indices.scope(), self._only_if(mask):
            values = self._new_values(op, values, position, point, count)
            for value, memory, (address, align) in zip(values, op.memories, places):
                value = function.splat(elementwise.to_memory(function, value, memory.dtype), count)
                if vector_width(mask.type) > 1:
                    function.masked_store(value, address, mask)
                else:
                    self.item.store(value, address, align)

    def _store_private(
        self, op: ir.Store, operands: Sequence[Tile], position: Expr, point: Point, count: int = 1
    ) -> None:
        """Stores with selects and no branch, so that the array can become registers."""
        function, (memory,) = self.function, op.memories
        *values, mask = (self.registers.get(operand, point) for operand in operands)
        (new,) = self._new_values(op, values, position, point, count)
        for index, matches in self._register_choices(memory, position, point) or [(position, TRUE)]:
            taken = mask if matches == TRUE else function.binary("and", mask, matches)
            value = new if taken == TRUE else function.select(taken, new, self._load(memory, index, point))
            function.store(elementwise.to_memory(function, value, memory.dtype), *self._address(memory, index, point))

    def _update_atomically(self, op: ir.Store, operands: Sequence[Tile], dims: set[Var]) -> None:
        """Successive updates of one element, as sorted indices make them, combine first."""
        function, (memory,), combiner, element = self.function, op.memories, op.combiner, vector_of(dims)
        assert combiner
        width = 1
        if (
            element
            and op.position.stride(element) == 1
            and element not in operands[-1].dims
            and memory.space == "buffer"
        ):
            aligned = (op.position - element.expr).alignment % element.extent == 0
            if aligned and adds_vectors(self.item, memory.dtype, element.extent, combiner.function):
                width = element.extent

        def combined(left: Value, right: Value) -> Value:
            return self.registers.combine(combiner, [memory.dtype], [left, right])[0]

        def update(address: Value, value: Value, mask: Value) -> None:
            if op.atomic == "unless zero":  # padding sends many to one place, where each would wait for the last
                mask = function.binary("and", mask, is_nonzero(function, value, memory.dtype))
            with self._only_if(mask):
                update_atomically(
                    self.item, address, memory.dtype, value, combiner.function, lambda old: combined(old, value)
                )

        # Only a commutative function may combine two updates: a subtraction, say, would change the sign of one.
        merges = combiner.function and memory.space == "buffer"
        runs = {dim for dim in dims if merges and ir.is_register(dim) and not op.position.coefficient(dim)}
        start = op.position - element.expr if element and width > 1 else op.position

        def updates(along: set[Var], point: Point) -> list[Point]:
            scalar_element = vector_of(along) if width == 1 else None
            return [each for at in points(along, point) for each in each_element_of(at, scalar_element)]

        for first in updates(dims - runs, {}):
            held = None
            for at in updates(runs, first):
                value, mask = (self.registers.get(operand, at) for operand in operands)
                address, value = self._address(memory, start.at(at), at)[0], function.splat(value, width)
                if held:
                    same = function.binary(
                        "and", function.compare("eq", held[0], address), function.binary("and", held[2], mask)
                    )
                    value = function.select(same, combined(held[1], value), value)
                    update(held[0], held[1], function.select(same, FALSE, held[2]))
                held = address, value, mask
            assert held
            address, value, mask = held
            if op.by_warp and merges and width == 1:
                value, mask = merged_across_warp(self.item, self.indices.value(start.at(at), at), value, mask, combined)
            update(address, value, mask)
