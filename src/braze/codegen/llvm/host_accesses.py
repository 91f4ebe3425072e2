"""Loads and stores on `host` whose lanes are not simply neighbours, but which can still move whole vectors."""

import math
from collections.abc import Sequence

import numpy as np

from braze.codegen import elementwise
from braze.codegen.llvm.accesses import Accesses
from braze.codegen.llvm.indices import Point
from braze.codegen.llvm.registers import TRUE, lane_of, points
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Memory, Tile
from braze.ir.expr import Expr, Lookup, Minimum, Remainder, Var, const
from braze.ir.sizes import floor_power_of_two
from braze.native.builder import Function, Value, constant, element, lanes, mangled, vector


class HostAccesses(Accesses):
    def _load_lanes(self, op: ir.Load, position: Expr, point: Point) -> Value:
        lane = lane_of(position.variables)
        if not lane or position.stride(lane) == 1 or op.memory.space != "buffer":
            return super()._load_lanes(op, position, point)
        pattern = Expr(tuple(term for term in position.terms if lane in term[0].variables))
        if any(isinstance(atom, Lookup) and lane in atom.variables for atom in pattern.atoms()):
            return self._gather(op.memory, position, point)
        if pattern.variables == {lane} and not any(isinstance(atom, Lookup) for atom in pattern.atoms()):
            offsets = pattern.evaluate({lane: np.arange(lane.extent)}).tolist()
            nearby = self._load_nearby(op.memory, position - pattern, offsets, point)
            return nearby or super()._load_lanes(op, position, point)
        (atom, factor), *others = pattern.terms
        if isinstance(atom, Remainder) and factor == 1 == atom.operand.stride(lane) and not others:
            can_mask = self.registers.target.vector_bytes >= (32 if op.memory.dtype.itemsize >= 4 else 64)
            if can_mask and atom.divisor >= lane.extent:
                return self._load_wrapping(op.memory, position, atom, lane, point)
        if _steps(pattern, lane)[1] == 1:
            return self._load_if_together(op.memory, position, lane, point)
        repeats = pattern.at({lane: 0}) == pattern.at({lane: 1})  # then few loads are left
        return super()._load_lanes(op, position, point) if repeats else self._gather(op.memory, position, point)

    def _load_wrapping(self, memory: Memory, position: Expr, wrap: Remainder, lane: Var, point: Point) -> Value:
        """As padding does: the lanes past the end of an axis continue from its start."""
        f, scalar = self.function, elementwise.memory_type(memory.dtype)
        address, _ = self._address(memory, position.at({lane: 0}), point)
        before = f.compare("slt", self.indices.value(wrap.expr.at({lane: 0}) + lane.expr, point), wrap.divisor)
        loaded = f.masked_load(address, before, Value(vector(scalar, lane.extent), "poison"))
        loaded = f.masked_load(f.offset(address, -wrap.divisor, scalar), f.binary("xor", before, 1), loaded)
        return elementwise.from_memory(f, loaded, memory.dtype)

    def _load_if_together(self, memory: Memory, position: Expr, lane: Var, point: Point) -> Value:
        """No step is longer than one, so the ends tell whether all lanes are neighbours, as they are but at an edge."""
        f, (first, last) = self.function, (position.at({lane: end}) for end in (0, lane.extent - 1))
        distance = f.sub(self.indices.value(last, point), self.indices.value(first, point))
        together = f.compare("eq", distance, lane.extent - 1)
        loaded = f.variable(Value(vector(elementwise.register_type(memory.dtype), lane.extent), "poison"))
        with self.indices.scope(), f.when(together):
            loaded.set(self._load(memory, first, point, lane.extent))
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
        type, count = vector(scalar, lanes(index.type)), lanes(index.type)
        addresses = f.emit(vector("ptr", count), f"getelementptr {scalar}, {base}, {index}")
        arguments = constant("i32", memory.dtype.itemsize), constant(vector("i1", count), 1), Value(type, "poison")
        loaded = f.call(f"llvm.masked.gather.{mangled(type)}.v{count}p0", type, addresses, *arguments)
        return elementwise.from_memory(f, loaded, memory.dtype)

    def store(self, op: ir.Store, operands: Sequence[Tile]) -> None:
        lane, mask = lane_of(op.position.variables), operands[-1]
        stride = lane and op.position.stride(lane)
        unrolled = (dim for dim in op.position.variables if ir.is_register(dim) and dim not in (lane, *mask.dims))
        filler = next((dim for dim in unrolled if dim.extent == stride and op.position.stride(dim) == 1), None)
        is_plain = not op.combiner and len(op.memories) == 1 and op.memories[0].space == "buffer"
        if lane and is_plain and filler:
            self._store_interleaved(op, operands, lane, filler)
        elif lane and is_plain and stride and stride != 1 and lane in mask.dims:
            self._store_strided(op, operands, lane, stride)
        else:
            super().store(op, operands)

    def _store_strided(self, op: ir.Store, operands: Sequence[Tile], lane: Var, stride: int) -> None:
        """A vector that lacks lanes, as a row's last may, takes a loop: a branch for each lane is slow to compile."""
        f, (memory,), scalar = self.function, op.memories, elementwise.memory_type(op.memories[0].dtype)
        for point in points({*op.position.variables, *operands[0].dims, *operands[1].dims}):
            value, mask = (f.splat(self.registers.get(tile, point), lane.extent) for tile in operands)
            value = elementwise.to_memory(f, value, memory.dtype)
            first, _ = self._address(memory, op.position.at({**point, lane: 0}), point)
            bits = f.emit(f"i{lane.extent}", f"bitcast {mask} to i{lane.extent}")
            with f.when(f.compare("eq", bits, -1)):
                for index in range(lane.extent):
                    f.store(f.extract(value, index), f.offset(first, index * stride, scalar), memory.dtype.itemsize)
            with (
                f.when(f.compare("ne", bits, -1)),
                f.loop(0, constant("i64", lane.extent)) as turn,
                f.when(f.emit("i1", f"extractelement {mask}, {turn}")),
            ):
                chosen = f.emit(scalar, f"extractelement {value}, {turn}")
                f.store(chosen, f.offset(first, f.mul(turn, stride), scalar), memory.dtype.itemsize)

    def _store_interleaved(self, op: ir.Store, operands: Sequence[Tile], lane: Var, filler: Var) -> None:
        """Unrolled registers that fill the gaps between each other's lanes."""
        mask = operands[-1]
        f, (memory,), start = self.function, op.memories, op.position.at({lane: 0, filler: 0})
        for point in points({*start.variables, *operands[0].dims, *mask.dims} - {filler}):
            values = [self.registers.get(operands[0], {**point, filler: index}) for index in range(filler.extent)]
            values = [f.splat(elementwise.to_memory(f, value, memory.dtype), lane.extent) for value in values]
            valid = f.splat(self.registers.get(mask, point), lane.extent)
            for first in range(0, filler.extent * lane.extent, lane.extent):
                places = [divmod(first + offset, filler.extent) for offset in range(lane.extent)]
                value = _chosen(f, [(values[index], source) for source, index in places])
                address, align = self._address(memory, start.at(point) + first, point)
                if self.registers.get(mask, point) == TRUE:
                    f.store(value, address, align)
                else:
                    f.masked_store(value, address, _chosen(f, [(valid, source) for source, _ in places]))


def _steps(expr: Expr, lane: Var) -> tuple[float, float]:
    """Bounds on how much it changes from each lane to the next."""
    low, high = 0.0, 0.0
    for atom, factor in expr.terms:
        inner = [bound for operand in atom.operands for bound in _steps(operand, lane)]
        if atom == lane:
            bounds = [1.0]
        elif lane not in atom.variables:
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
    """A vector with, in each lane, a given lane of a given vector."""
    count = len(sources)
    result = Value(vector(element(sources[0][0].type), count), "poison")
    for each in dict.fromkeys(source for source, _ in sources):
        spread = f.shuffle(each, each, [lane if source == each else 0 for source, lane in sources])
        result = f.shuffle(result, spread, [i + count * (source == each) for i, (source, _) in enumerate(sources)])
    return result
