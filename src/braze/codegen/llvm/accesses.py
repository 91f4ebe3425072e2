"""Lowers loads and stores: as vectors where elements are neighbours in memory, and element by element elsewhere."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from braze.codegen import elementwise
from braze.codegen.llvm.atomics import adds_vectors, is_nonzero, merged_across_warp, update_atomically
from braze.codegen.llvm.indices import Indices, Point
from braze.codegen.llvm.packed_accesses import Words, locate, store_element
from braze.codegen.llvm.registers import FALSE, TRUE, Registers, each_element_of, points, vector_of
from braze.codegen.machines.base import WorkItem
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.devices.sim.abi import SWIZZLE_PERIOD, swizzled
from braze.ir.expr import ZERO, Expr, Var, const
from braze.native.builder import Value, constant, vector, vector_width

_MOST_SELECTED = 8


def _as_run(memory: Memory, position: Expr) -> tuple[Expr, int]:
    """The first of the neighbouring elements that one load moves, and their count. That is zero if they lie apart."""
    if not (element := vector_of(position.variables)):
        return position, 1
    is_run = position.stride(element) == 1 and memory.space != "private"
    return (position.at({element: 0}), element.extent) if is_run else (position, 0)


class Accesses:
    def __init__(self, item: WorkItem, registers: Registers, indices: Indices) -> None:
        self.item, self.function, self.registers, self.indices = item, item.function, registers, indices
        self.words = Words(self.function)
        self._private: dict[int, Value] = {}
        self._loading: Tile | None = None
        self._loaded: dict[Expr, Value] = {}
        self._run = ZERO, 0

    def load(self, op: ir.Load, result: Tile, point: Point) -> Value:
        """Registers of a tile that hold the same element, as many do in a product, share one load."""
        if result is not self._loading:
            self._loading, self._loaded, self._run = result, {}, _as_run(op.memory, op.position)
        start, count = self._run
        if (position := start.at(point)) not in self._loaded:
            loaded = (
                self._load(op.memory, position, point, count) if count else self._load_elements(op, position, point)
            )
            self._loaded[position] = loaded
        return self._loaded[position]

    def _load_elements(self, op: ir.Load, position: Expr, point: Point) -> Value:
        start, count = _as_run(op.memory, position)
        if count:
            return self._load(op.memory, start, point, count)
        element = vector_of(position.variables)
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
        """The address of an element, or of the byte that holds it, and its alignment."""
        if (per_byte := memory.per_byte) > 1:
            start = self.function.offset(self.item.buffers[memory.number], memory.offset)
            align = math.gcd(position.alignment, memory.offset * per_byte, 16 * per_byte) // per_byte
            return self.indices.address(start, "i8", position // per_byte, point), max(align, 1)
        size = memory.dtype.itemsize
        if memory.space == "private" and memory.number not in self._private:
            self._private[memory.number] = self.function.stack(f"[{memory.size} x i8]")
        bases = self._private if memory.space == "private" else self.item.buffers
        base = self.item.scratch if memory.space in ("shared", "exchange") else bases[memory.number]
        shift = memory.offset // size
        align = math.gcd(position.alignment_after(shift) * size, 16)
        if memory.swizzled:  # The pattern repeats, so whole periods can be an immediate offset.
            periods, rest = divmod((position.constant + shift) * size, SWIZZLE_PERIOD)
            offset = swizzled(self.function, self.indices.value(Expr(position.terms) * size + rest, point))
            return self.function.offset(self.function.offset(base, offset), periods * SWIZZLE_PERIOD), align
        return self.indices.address(base, elementwise.memory_type(memory.dtype), position, point, shift), align

    def _register_choices(self, memory: Memory, position: Expr, point: Point) -> list[tuple[Expr, Value]]:
        """A small private array stays in registers if a varying index tries each element: the tests for those."""
        elements = memory.size // memory.dtype.itemsize
        if memory.space != "private" or not position.terms or (elements > _MOST_SELECTED and not memory.in_registers):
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
        if memory.per_byte > 1:
            return self._load_packed(memory, position, point, count)
        type = vector(elementwise.memory_type(memory.dtype), count)
        loaded = (function if memory.space == "private" else self.item).load(
            type, *self._address(memory, position, point)
        )
        return elementwise.from_memory(function, loaded, memory.dtype)

    def _first_bit(self, memory: Memory, position: Expr, point: Point) -> Value:
        """Where a packed element starts in its byte."""
        bit = self.indices.value(position % memory.per_byte * (8 // memory.per_byte), point)
        return self.function.cast("trunc", bit, "i8")

    def _load_packed(self, memory: Memory, position: Expr, point: Point, count: int) -> Value:
        if math.gcd(position.alignment, count) % memory.per_byte == 0:
            words = self.item.load(Words.type_for(memory.dtype, count), *self._address(memory, position, point))
            return self.words.unpacked(words, memory.dtype)

        def element(at: Expr) -> Value:
            byte = self.item.load("i8", *self._address(memory, at, point))
            return self.function.binary("lshr", byte, self._first_bit(memory, at, point))

        elements = self.function.pack([element(position + index) for index in range(count)])
        return elementwise.from_memory(self.function, elements, memory.dtype)

    def _store_packed(
        self, op: ir.Store, memory: Memory, position: Expr, point: Point, new: Value, mask: Value
    ) -> None:
        """A `mask` that is not a vector has been seen to. Only `host` has others, and it loops to keep code short."""
        f, count, rest = self.function, vector_width(new.type), TRUE
        is_masked = vector_width(mask.type) > 1
        if math.gcd(position.alignment, count) % memory.per_byte == 0:
            whole = f.compare("eq", f.emit(f"i{count}", f"bitcast {mask} to i{count}"), -1) if is_masked else TRUE
            address, align = self._address(memory, position, point)
            with self._only_if(whole):
                self.item.store(self.words.packed(new, memory.dtype), address, align)
            if not is_masked:
                return
            rest = f.binary("xor", whole, 1)
        (base, _), start = self._address(memory, ZERO, point), self.indices.value(position, point)

        def store(index: Value | int, element: Value) -> None:
            place = locate(f, base, f.add(start, index), memory.dtype)
            store_element(self.item, *place, memory.dtype, element, op.may_collide)

        if self.registers.target.is_gpu or count == 1:
            for number in range(count):
                store(number, f.extract(new, number))
            return
        with (
            self._only_if(rest),
            f.loop(0, constant(start.type, count)) as index,
            self._only_if(f.emit("i1", f"extractelement {mask}, {index}") if is_masked else TRUE),
        ):
            store(index, f.emit("i8", f"extractelement {new}, {index}"))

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
                if memory.per_byte > 1:
                    self._store_packed(op, memory, position, point, function.splat(value, count), mask)
                    continue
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

        def update(address: Value, value: Value, mask: Value, bit: Value | None = None) -> None:
            if op.atomic == "unless zero":  # padding sends many to one place, where each would wait for the last
                mask = function.binary("and", mask, is_nonzero(function, value, memory.dtype))
            with self._only_if(mask):
                update_atomically(
                    self.item, address, memory.dtype, value, combiner.function, lambda old: combined(old, value), bit
                )

        # Only a commutative function may combine two updates: a subtraction, say, would change the sign of one.
        merges = combiner.function and memory.space == "buffer" and memory.per_byte == 1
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
            update(address, value, mask, self._first_bit(memory, start.at(at), at) if memory.per_byte > 1 else None)
