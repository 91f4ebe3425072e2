"""Loads and stores on `host` whose elements are not simply neighbours, but which can still move whole vectors."""

import math
from collections.abc import Sequence

import numpy as np

from braze.codegen import elementwise
from braze.codegen.llvm.accesses import Accesses
from braze.codegen.llvm.indices import Point
from braze.codegen.llvm.registers import TRUE, points, vector_of
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.ir.expr import Expr, Lookup, Minimum, Remainder, Var, const
from braze.ir.sizes import floor_power_of_two
from braze.native.builder import Function, Value, constant, element_type, mangled, vector, vector_width


class HostAccesses(Accesses):
    def _load_elements(self, op: ir.Load, position: Expr, point: Point) -> Value:
        element = vector_of(position.variables)
        if not element or position.stride(element) == 1 or not _is_plain(op.memory):
            return super()._load_elements(op, position, point)
        pattern = Expr(tuple(term for term in position.terms if element in term[0].variables))
        if any(isinstance(atom, Lookup) and element in atom.variables for atom in pattern.atoms()):
            return self._gather(op.memory, position, point)
        if pattern.variables == {element} and not any(isinstance(atom, Lookup) for atom in pattern.atoms()):
            offsets = pattern.evaluate({element: np.arange(element.extent)}).tolist()
            nearby = self._load_nearby(op.memory, position - pattern, offsets, point)
            return nearby or super()._load_elements(op, position, point)
        (atom, factor), *others = pattern.terms
        if isinstance(atom, Remainder) and factor == 1 == atom.operand.stride(element) and not others:
            can_mask = self.registers.target.vector_bytes >= (32 if op.memory.dtype.itemsize >= 4 else 64)
            if can_mask and atom.divisor >= element.extent:
                return self._load_wrapping(op.memory, position, atom, element, point)
        if _steps(pattern, element)[1] == 1:
            return self._load_if_together(op.memory, position, element, point)
        repeats = pattern.at({element: 0}) == pattern.at({element: 1})  # then few loads are left
        return super()._load_elements(op, position, point) if repeats else self._gather(op.memory, position, point)

    def _load_wrapping(self, memory: Memory, position: Expr, wrap: Remainder, element: Var, point: Point) -> Value:
        """Loads a vector whose elements past the end of an axis continue from its start, as in wrapped padding."""
        f, scalar = self.function, elementwise.memory_type(memory.dtype)
        address, _ = self._address(memory, position.at({element: 0}), point)
        before = f.compare("slt", self.indices.value(wrap.expr.at({element: 0}) + element.expr, point), wrap.divisor)
        loaded = f.masked_load(address, before, Value(vector(scalar, element.extent), "poison"))
        loaded = f.masked_load(f.offset(address, -wrap.divisor, scalar), f.binary("xor", before, 1), loaded)
        return elementwise.from_memory(f, loaded, memory.dtype)

    def _load_if_together(self, memory: Memory, position: Expr, element: Var, point: Point) -> Value:
        """No step is longer than one, so the ends tell whether all vector elements are neighbours, as they are but at
        an edge.
        """
        f, (first, last) = self.function, (position.at({element: end}) for end in (0, element.extent - 1))
        distance = f.sub(self.indices.value(last, point), self.indices.value(first, point))
        together = f.compare("eq", distance, element.extent - 1)
        loaded = f.variable(Value(vector(elementwise.register_type(memory.dtype), element.extent), "poison"))
        with self.indices.scope(), f.when(together):
            loaded.set(self._load(memory, first, point, element.extent))
        with self.indices.scope(), f.when(f.binary("xor", together, 1)):
            loaded.set(self._gather(memory, position, point))
        return loaded.get()

    def _load_nearby(self, memory: Memory, base: Expr, offsets: list[int], point: Point) -> Value | None:
        """From a few vectors, none of which reaches past the elements that are wanted."""
        low, high = min(offsets), max(offsets)
        width = min(len(offsets), floor_power_of_two(high - low + 1))
        starts = [min(offset - (offset - low) % width, high - width + 1) for offset in offsets]
        if width == 1 or 2 * len(set(starts)) > len(offsets):
            return None
        windows = {start: self._load(memory, base + start, point, width) for start in sorted(set(starts))}
        return _chosen(self.function, [(windows[start], offset - start) for start, offset in zip(starts, offsets)])

    def _gather(self, memory: Memory, position: Expr, point: Point) -> Value:
        f, index, scalar = self.function, self.indices.value(position, point), elementwise.memory_type(memory.dtype)
        base, _ = self._address(memory, const(0), point)
        type, count = vector(scalar, vector_width(index.type)), vector_width(index.type)
        addresses = f.emit(vector("ptr", count), f"getelementptr {scalar}, {base}, {index}")
        arguments = constant("i32", memory.dtype.itemsize), constant(vector("i1", count), 1), Value(type, "poison")
        loaded = f.call(f"llvm.masked.gather.{mangled(type)}.v{count}p0", type, addresses, *arguments)
        return elementwise.from_memory(f, loaded, memory.dtype)

    def store(self, op: ir.Store, operands: Sequence[Tile]) -> None:
        element, mask = vector_of(op.position.variables), operands[-1]
        stride = element and op.position.stride(element)
        unrolled = (dim for dim in op.position.variables if ir.is_register(dim) and dim not in (element, *mask.dims))
        filler = next((dim for dim in unrolled if dim.extent == stride and op.position.stride(dim) == 1), None)
        is_plain = not op.combiner and len(op.memories) == 1 and _is_plain(op.memories[0])
        if element and is_plain and filler:
            self._store_interleaved(op, operands, element, filler)
        elif element and is_plain and stride and stride != 1 and element in mask.dims:
            self._store_strided(op, operands, element, stride)
        else:
            super().store(op, operands)

    def _store_strided(self, op: ir.Store, operands: Sequence[Tile], element: Var, stride: int) -> None:
        """A vector that lacks elements, as a row's last may, takes a loop: a branch for each element is slow to
        compile.
        """
        f, (memory,), scalar = self.function, op.memories, elementwise.memory_type(op.memories[0].dtype)
        for point in points({*op.position.variables, *operands[0].dims, *operands[1].dims}):
            value, mask = (f.splat(self.registers.get(tile, point), element.extent) for tile in operands)
            value = elementwise.to_memory(f, value, memory.dtype)
            first, _ = self._address(memory, op.position.at({**point, element: 0}), point)
            bits = f.emit(f"i{element.extent}", f"bitcast {mask} to i{element.extent}")
            with f.when(f.compare("eq", bits, -1)):
                for index in range(element.extent):
                    f.store(f.extract(value, index), f.offset(first, index * stride, scalar), memory.dtype.itemsize)
            with (
                f.when(f.compare("ne", bits, -1)),
                f.loop(0, constant("i64", element.extent)) as turn,
                f.when(f.emit("i1", f"extractelement {mask}, {turn}")),
            ):
                chosen = f.emit(scalar, f"extractelement {value}, {turn}")
                f.store(chosen, f.offset(first, f.mul(turn, stride), scalar), memory.dtype.itemsize)

    def _store_interleaved(self, op: ir.Store, operands: Sequence[Tile], element: Var, filler: Var) -> None:
        """Unrolled registers that fill the gaps between each other's vector elements."""
        mask = operands[-1]
        f, (memory,), start = self.function, op.memories, op.position.at({element: 0, filler: 0})
        for point in points({*start.variables, *operands[0].dims, *mask.dims} - {filler}):
            values = [self.registers.get(operands[0], {**point, filler: index}) for index in range(filler.extent)]
            values = [f.splat(elementwise.to_memory(f, value, memory.dtype), element.extent) for value in values]
            valid = f.splat(self.registers.get(mask, point), element.extent)
            for first in range(0, filler.extent * element.extent, element.extent):
                places = [divmod(first + offset, filler.extent) for offset in range(element.extent)]
                value = _chosen(f, [(values[index], source) for source, index in places])
                address, align = self._address(memory, start.at(point) + first, point)
                if self.registers.get(mask, point) == TRUE:
                    f.store(value, address, align)
                else:
                    f.masked_store(value, address, _chosen(f, [(valid, source) for source, _ in places]))


def _is_plain(memory: Memory) -> bool:
    """Whether it is a buffer in which each element has an address."""
    return memory.space == "buffer" and memory.per_byte == 1


def _steps(expr: Expr, element: Var) -> tuple[float, float]:
    """Bounds on how much it changes from each vector element to the next."""
    low, high = 0.0, 0.0
    for atom, factor in expr.terms:
        inner = [bound for operand in atom.operands for bound in _steps(operand, element)]
        if atom == element:
            bounds = [1.0]
        elif element not in atom.variables:
            continue
        elif isinstance(atom, Minimum):
            bounds = inner
        elif isinstance(atom, Remainder) and min(inner) >= 0:
            bounds = [-math.inf, max(inner)]
        else:
            bounds = [-math.inf, math.inf]
        low, high = low + min(factor * b for b in bounds), high + max(factor * b for b in bounds)
    return low, high


def _chosen(f: Function, sources: Sequence[tuple[Value, int]]) -> Value:
    """A vector with, in each element, a given element of a given vector."""
    count = len(sources)
    result = Value(vector(element_type(sources[0][0].type), count), "poison")
    for each in dict.fromkeys(source for source, _ in sources):
        spread = f.shuffle(each, each, [element if source == each else 0 for source, element in sources])
        result = f.shuffle(result, spread, [i + count * (source == each) for i, (source, _) in enumerate(sources)])
    return result
