"""Reads a kernel's thread maps off its tile IR, so that they say what its code does and not what was planned."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from braze.codegen.thread_maps import Piece, ThreadMap, dimensions
from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import Bind, Uniform
from braze.codegen.tile.ir import Instruction, Memory, Tile, TileKernel
from braze.ir import ops
from braze.ir.expr import Expr, Lookup, Var, const
from braze.ir.functions import Fn
from braze.ir.types import Shape
from braze.runtime.executable.kernel import WorkDimensions


def _memories(op: ir.TileOp) -> list[Memory]:
    return (
        list(op.memories) if isinstance(op, ir.Store) else [each for each in vars(op).values() if type(each) is Memory]
    )


def _lookups(exprs: Iterable[Expr]) -> Iterator[Lookup]:
    return (atom for expr in exprs for atom in expr.atoms() if isinstance(atom, Lookup))


def _may_overlap(ours: Memory, theirs: Memory) -> bool:
    apart = ours.offset + ours.size <= theirs.offset or theirs.offset + theirs.size <= ours.offset
    return (ours.space, ours.number) == (theirs.space, theirs.number) and not (apart and ours.size and theirs.size)


class Footprints:
    """Instructions are known by their numbers in the order of the code, and buffers by theirs in the kernel."""

    def __init__(self, kernel: TileKernel, work: WorkDimensions, scalars: Sequence[int]) -> None:
        self._work = work
        thread, _, _, block, _, _ = dimensions(work)
        self._given = {symbol.name: const(scalar) for symbol, scalar in zip(kernel.symbols, scalars, strict=True)}
        self._given |= {ir.THREAD: thread.expr, ir.BLOCK: block.expr}
        self._code: list[Instruction] = []
        self._enclosing: list[tuple[Instruction, ...]] = []
        self._makers: defaultdict[int, list[int]] = defaultdict(list)
        """For each tile, the instruction that defines it, and any that assign to it."""
        self._bound: dict[Var, Expr | None] = {}
        """The variables that name scalars, each with its value unless data has a say in that."""
        self._uses_warpgroups = bool(kernel.accumulators)
        self._number(kernel.body, ())

    def _number(self, body: Sequence[Instruction], enclosing: tuple[Instruction, ...]) -> None:
        for instruction in body:
            for tile in instruction.operands[:1] if isinstance(instruction.op, ir.Assign) else instruction.results:
                self._makers[tile.number].append(len(self._code))
            if isinstance(instruction.op, Bind):
                self._bound[instruction.op.variable] = self._as_index(instruction.operands[0])
            self._code.append(instruction)
            self._enclosing.append(enclosing)
            self._number(instruction.body, (*enclosing, instruction))

    def _as_index(self, scalar: Tile) -> Expr | None:
        maker = self._code[self._makers[scalar.number][0]]
        if isinstance(maker.op, Uniform):
            return self._as_index(maker.operands[0])
        return maker.op.value if isinstance(maker.op, ir.Index) else None

    def writes(self, buffer: int, shape: Shape) -> ThreadMap | None:
        return self._map(self._touching(buffer, but=ir.Load), shape)

    def reads(self, buffer: int, shape: Shape, written: int) -> ThreadMap | None:
        """The loads from `buffer` that what is stored in `written` depends on."""
        if self._uses_warpgroups:  # TMA and `wgmma` read on behalf of no single thread.
            return None
        needed = self._needed_by(self._touching(written, but=ir.Load))
        loads = self._touching(buffer, but=ir.Store)
        return self._map([load for load in loads if load in needed or not self._code[load].results], shape)

    def _touching(self, buffer: int, but: type) -> list[int]:
        return [
            number
            for number, instruction in enumerate(self._code)
            if not isinstance(instruction.op, but)
            and any((memory.space, memory.number) == ("buffer", buffer) for memory in _memories(instruction.op))
        ]

    def _needed_by(self, stores: list[int]) -> set[int]:
        """Through registers, and through the memory in which threads meet."""
        on_chip = [
            (number, memory)
            for number, instruction in enumerate(self._code)
            for memory in _memories(instruction.op)
            if memory.space != "buffer" and not instruction.results
        ]
        needed, pending = set(stores), list(stores)
        while pending:
            instruction = self._code[pending.pop()]
            tiles = [tile.number for tile in instruction.operands]
            tiles += [lookup.source for lookup in _lookups(ir.expressions(instruction.op))]
            sources = {maker for tile in tiles for maker in self._makers[tile]}
            for read in _memories(instruction.op) if instruction.results else ():
                sources.update(number for number, memory in on_chip if _may_overlap(read, memory))
            pending += sources - needed
            needed |= sources
        return needed

    def _map(self, accesses: list[int], shape: Shape) -> ThreadMap | None:
        pieces = list(map(self._piece, accesses))
        return None if None in pieces else ThreadMap(self._work, shape, tuple(filter(None, pieces)))

    def _piece(self, access: int) -> Piece | None:
        instruction, op = self._code[access], self._code[access].op
        if not isinstance(op, ir.Load | ir.Store):
            return None
        conditions = list(instruction.operands[-1:])
        symbols = {dim for tile in instruction.operands for dim in tile.dims}
        excesses: list[Expr] = []
        for outer in self._enclosing[access]:
            if isinstance(outer.op, ir.While):
                return None
            if isinstance(outer.op, ir.For):
                symbols.add(outer.op.counter)
                excesses.append(outer.op.counter.expr + 1 - outer.op.count)
            conditions += outer.operands
        tests = self._tests(conditions)
        if tests is None or any(_lookups([op.position, *excesses, *tests])):
            return None
        exprs = [op.position, *excesses, *tests]
        bound = {each: self._bound[each] for expr in exprs for each in expr.variables if each in self._bound}
        known = {variable: value for variable, value in bound.items() if value is not None}
        if len(known) < len(bound):
            return None
        symbols.update(filter(ir.is_register, op.position.variables))
        position, *excesses = (self._at_launch(expr.substitute(known)) for expr in exprs)
        ordered = tuple(sorted(symbols, key=lambda symbol: symbol.key))
        return Piece(position, ordered, tuple(excess for excess in excesses if excess.high > 0))

    def _tests(self, conditions: list[Tile]) -> list[Expr] | None:
        """The excesses that all the conditions amount to, unless data has a say in one."""
        excesses = []
        for condition in conditions:
            maker = self._code[self._makers[condition.number][0]]
            match maker.op:
                case ir.Test(excess):
                    excesses.append(excess)
                case ir.Literal():
                    excesses.append(const(int(not maker.op.number)))
                case ops.Elementwise(Fn.AND):
                    conditions += maker.operands
                case _:
                    return None
        return excesses

    def _at_launch(self, expr: Expr) -> Expr:
        """A kernel serves many launches, so its own variables for the block and the symbols range over all of them."""
        values: dict[Var, Expr] = {each: self._given[each.name] for each in expr.variables if each.name in self._given}
        return expr.substitute(values)
