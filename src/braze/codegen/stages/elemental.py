"""Computes the elements of a region's values, in one layout, from loads and inlined operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from braze.codegen.stages.layout import Layout
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import Memory, Tile
from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import Atom, Expr, Lookup, Var
from braze.ir.graph import Value


@dataclass(frozen=True)
class Place:
    """Where a value lies, as one thread sees it."""

    memory: Memory
    locate: Callable[[Expr], Expr] = lambda position: position
    excesses: tuple[Expr, ...] = ()
    """Threads for which one of these is positive must not write there."""
    is_contended: bool = False
    """Whether other blocks update the same elements, so that a scatter needs atomics."""

    @property
    def is_private(self) -> bool:
        return self.memory.space == "private"


class Elemental:
    def __init__(
        self,
        builder: TileBuilder,
        layout: Layout,
        loaded: Mapping[Value, Place],
        reduced: Mapping[Value, Tile],
        special_load: Callable[[Access], Tile | None] = lambda access: None,
    ) -> None:
        """`reduced` holds the results of the region's own reductions, which are read only where they were made."""
        self.builder, self.layout = builder, layout
        self._loaded, self._reduced, self._special_load = loaded, reduced, special_load
        self._tiles: dict[Access, Tile] = {}
        self._located: dict[Expr, Expr] = {}
        self._named: dict[str, Value] = {}

    def is_loaded(self, value: Value) -> bool:
        return value in self._loaded

    def tile(self, wanted: Access) -> Tile:
        tiles = self._tiles
        pending: list[tuple[Access, list[Access] | None]] = [(wanted, None)]
        while pending:  # a chain may be longer than Python's stack
            access, operands = pending.pop()
            if access in tiles:
                continue
            value = access.value
            if operands is None and value not in self._loaded and value not in self._reduced:
                pending.append((access, operands := operand_accesses(*access)))
                pending += [(operand, None) for operand in reversed(operands) if operand not in tiles]
                continue
            tiles[access] = self._build(access, [tiles[operand] for operand in operands or ()])
            if value.dtype.kind == "i":  # a lookup may name it
                self._named[repr(value)] = value
        return tiles[wanted]

    def locate(self, position: Expr) -> Expr:
        """A position over the region's axes, in terms of the machine's variables."""

        def replacement(atom: Atom) -> Expr | None:
            if isinstance(atom, Lookup):
                return self.builder.lookup(self.tile(Access(self._named[atom.source], atom.position)), atom.extent)
            return self.layout.coordinates[atom] if isinstance(atom, Var) else None

        if position not in self._located:
            self._located[position] = position.map_atoms(replacement)
        return self._located[position]

    def _build(self, access: Access, operands: list[Tile]) -> Tile:
        (value, position), builder = access, self.builder
        if value in self._reduced:
            return self._reduced[value]
        if value in self._loaded:
            place = self._loaded[value]
            return self._special_load(access) or builder.load(place.memory, place.locate(self.locate(position)))
        match op := value.op:
            case ops.Elementwise():
                return builder.apply(op, *operands)
            case ops.Iota():
                return builder.index(self.locate(op.map.at(position)), op.dtype)
            case ops.Constant():
                return builder.literal(op.array.reshape(()))
            case ops.Undefined():
                return builder.literal(np.zeros((), value.dtype))
        return operands[-1]  # a view or a gather only chooses the position
