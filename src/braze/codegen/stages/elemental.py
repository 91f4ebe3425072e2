"""Computes the elements of a region's values, in one layout, from loads and inlined operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from braze.codegen.stages.layout import Layout
from braze.codegen.tile.builder import TileBuilder
from braze.codegen.tile.ir import UNROLLED, Memory, Tile
from braze.ir import ops
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import Atom, Expr, Lookup, Var, const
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
    entries: tuple[int, ...] = ()
    """The entries of a constant table of indices, if lookups in it are to be resolved while compiling."""

    @property
    def is_private(self) -> bool:
        return self.memory.space == "private"


class _Entry(Atom):
    """An element of a constant table, which becomes a number in each unrolled register."""

    __slots__ = ("entries",)

    def __init__(self, entries: tuple[int, ...], position: Expr) -> None:
        self.entries, self.operands, self.variables = entries, (position,), position.variables
        self.key, self.low, self.high = f"{entries}[{position}]", 0, max(*entries, 1)

    def rebuilt(self, *operands: Expr) -> Expr:
        (position,) = operands
        return _Entry(self.entries, position).expr if position.terms else const(self.entries[position.constant])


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
                return self._look_up(self._named[atom.source], atom)
            return self.layout.coordinates[atom] if isinstance(atom, Var) else None

        if position not in self._located:
            self._located[position] = position.map_atoms(replacement)
        return self._located[position]

    def _look_up(self, source: Value, lookup: Lookup) -> Expr:
        if source in self._loaded and (entries := self._loaded[source].entries):
            position = self.locate(lookup.position)
            is_unrolled = all(variable.name[0] == UNROLLED for variable in position.variables)
            if is_unrolled and Lookup not in map(type, position.atoms()):
                return _Entry(tuple([min(max(entry, 0), lookup.high) for entry in entries]), position).rebuilt(position)
        return self.builder.lookup(self.tile(Access(source, lookup.position)), lookup.extent)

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
                return builder.zero(value.dtype)
        return operands[-1]  # a view or a gather only chooses the position
