"""Builds tile IR. A pure instruction is made once, in the outermost loop that defines what it needs."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import Bind
from braze.codegen.tile.ir import Combiner, Instruction, Memory, Tile, TileOp
from braze.ir import ops
from braze.ir.expr import ZERO, Expr, Lookup, Var, flatten
from braze.ir.functions import Fn
from braze.ir.interning import memoised
from braze.ir.types import BOOL, I32, DType


@dataclass
class _Scope:
    floor: int
    """The depth of the innermost branch, which work does not leave."""
    body: list[Instruction] = field(default_factory=list)
    made: list[Hashable] = field(default_factory=list)
    """The keys of its pure instructions, which are forgotten when it ends."""


def _registers(variables: Iterable[Var]) -> tuple[Var, ...]:
    return _in_order(tuple(variables))


@memoised
def _in_order(variables: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(sorted(filter(ir.is_register, set(variables)), key=lambda variable: variable.key))


class TileBuilder:
    def __init__(self) -> None:
        self._scopes = [_Scope(0)]
        self._made: dict[Hashable, Tile] = {}
        self._tiles: list[Tile] = []
        self._counter_depths: dict[Var, int] = {}
        self._variables = 0

    @property
    def body(self) -> list[Instruction]:
        return self._scopes[0].body

    def variable(self, level: str, extent: int) -> Var:
        self._variables += 1
        return Var(f"{level}{self._variables}", extent)

    def _emit(
        self, op: TileOp, operands: Sequence[Tile], dtypes: Sequence[DType], dims: Iterable[Var]
    ) -> tuple[Tile, ...]:
        registers, depth = _registers(dims), len(self._scopes) - 1
        results = tuple([Tile(len(self._tiles) + index, dtype, registers, depth) for index, dtype in enumerate(dtypes)])
        self._tiles += results
        self._scopes[depth].body.append(Instruction(op, tuple(operands), results))
        return results

    def _pure(self, op: TileOp, operands: tuple[Tile, ...], dtype: DType, expr: Expr = ZERO) -> Tile:
        if made := self._made.get(key := (op, operands, dtype)):
            return made
        depth, dims = self._scopes[-1].floor, tuple(expr.variables)
        for variable in dims:
            depth = max(depth, self._counter_depths.get(variable, 0))
        if not expr.is_affine:
            depth = max([depth, *[self._tiles[atom.source].depth for atom in expr.atoms() if type(atom) is Lookup]])
        for operand in operands:
            dims += operand.dims
            depth = operand.depth if operand.depth > depth else depth
        made = self._made[key] = Tile(len(self._tiles), dtype, _in_order(dims), depth)
        self._tiles.append(made)
        scope = self._scopes[depth]
        scope.body.append(Instruction(op, operands, (made,)))
        scope.made.append(key)
        return made

    def literal(self, number: np.ndarray) -> Tile:
        return self._pure(ir.Literal.of(number), (), number.dtype)

    def zero(self, dtype: DType) -> Tile:
        return self.literal(np.zeros((), dtype))

    def index(self, value: Expr, dtype: DType) -> Tile:
        return self._pure(ir.Index(value), (), dtype, value)

    def lookup(self, tile: Tile, extent: int) -> Expr:
        """The elements of `tile` as indices, clamped into `extent`."""
        return Lookup(tile.number, flatten(tile.dims), extent).expr

    def load(self, memory: Memory, position: Expr) -> Tile:
        return self._pure(ir.Load(memory, position), (), memory.dtype, position)

    def apply(self, op: ops.Elementwise, *operands: Tile) -> Tile:
        return self._pure(op, operands, op.dtype)

    def select(self, condition: Tile, if_true: Sequence[Tile], if_false: Sequence[Tile]) -> list[Tile]:
        pairs = zip(if_true, if_false, strict=True)
        return [self.apply(ops.Elementwise(Fn.SELECT, pair[0].dtype), condition, *pair) for pair in pairs]

    def mask(self, excesses: Iterable[Expr], *conditions: Tile) -> Tile:
        """True where no excess is positive and every condition holds."""
        tests = [self._pure(ir.Test(excess), (), BOOL, excess) for excess in excesses if excess.high > 0]
        mask, *others = [*tests, *conditions] or [self.literal(np.asarray(True))]
        for other in others:
            mask = self.apply(ops.Elementwise(Fn.AND, BOOL), mask, other)
        return mask

    def store(self, op: ir.Store, values: Sequence[Tile], mask: Tile) -> None:
        self._emit(op, [*values, mask], [], ())

    def combine(self, combiner: Combiner, left: Sequence[Tile], right: Sequence[Tile]) -> Sequence[Tile]:
        operands = [*left, *right]
        return self._emit(
            ir.Combine(combiner), operands, [t.dtype for t in left], (d for t in operands for d in t.dims)
        )

    def fold(
        self, combiner: Combiner, values: Sequence[Tile], dims: Iterable[Var], masks: Sequence[int] = ()
    ) -> Sequence[Tile]:
        folded = _registers(dims)
        if not folded and not masks:
            return values
        kept = (dim for value in values for dim in value.dims if dim not in folded)
        return self._emit(ir.Fold(combiner, folded, tuple(masks)), values, [value.dtype for value in values], kept)

    def shuffle(self, value: Tile, mask: int) -> Tile:
        return self._emit(ir.Shuffle(mask), [value], [value.dtype], value.dims)[0]

    def ballot(self, flag: Tile) -> Tile:
        return self._emit(ir.Ballot(), [flag], [I32], flag.dims)[0]

    def pick(self, value: Tile, dim: Var, index: int) -> Tile:
        return self._emit(ir.Pick(dim, index), [value], [value.dtype], set(value.dims) - {dim})[0]

    def stack(self, values: Sequence[Tile], dim: Var) -> Tile:
        return self._emit(ir.Stack(dim), values, [values[0].dtype], [dim, *(d for v in values for d in v.dims)])[0]

    def contract(self, left: Tile, right: Tile, total: Tile, dims: Iterable[Var]) -> Tile:
        folded = _registers(dims)
        kept = (dim for dim in left.dims + right.dims + total.dims if dim not in folded)
        return self._emit(ir.Contract(folded), [left, right, total], [total.dtype], kept)[0]

    def exchange(
        self, values: Sequence[Tile], mask: Tile, source: Expr, target: Expr, peer: Expr | None = None
    ) -> Sequence[Tile]:
        op = ir.Exchange(source, target, peer)
        return self._emit(op, [*values, mask], [value.dtype for value in values], target.variables)

    def declare(self, initial: Tile, dims: Iterable[Var]) -> Tile:
        return self._emit(ir.Declare(), [initial], [initial.dtype], dims)[0]

    def read(self, declared: Tile) -> Tile:
        return self._emit(ir.Read(), [declared], [declared.dtype], declared.dims)[0]

    def assign(self, declared: Tile, value: Tile) -> None:
        self._emit(ir.Assign(), [declared, value], [], ())

    @contextmanager
    def _nested(self, op: TileOp, operands: tuple[Tile, ...], floor: int) -> Iterator[None]:
        self._scopes.append(_Scope(floor))
        yield
        scope = self._scopes.pop()
        for key in scope.made:
            del self._made[key]
        self._scopes[-1].body.append(Instruction(op, operands, (), scope.body))

    @contextmanager
    def loop(self, count: Expr) -> Iterator[Expr]:
        """Yields the counter. A count of one makes no loop."""
        if count.low == count.high == 1:
            yield ZERO
            return
        counter = self.variable(ir.COUNTER, count.high)
        self._counter_depths[counter] = len(self._scopes)
        with self._nested(ir.For(counter, count), (), self._scopes[-1].floor):
            yield counter.expr

    def when(self, excess: Expr, *, uniform: bool = False) -> AbstractContextManager[None]:
        """A branch for the threads where `excess` is at most zero, if that is not all of them."""
        return self.branch(self.mask([excess]), uniform=uniform) if excess.high > 0 else nullcontext()

    def branch(self, condition: Tile, *, uniform: bool) -> AbstractContextManager[None]:
        return self._nested(ir.If(uniform), (condition,), len(self._scopes))

    def step(self) -> AbstractContextManager[None]:
        """Loads inside it neither reuse nor leave for an earlier step, which might not have written yet."""
        return self._nested(ir.Step(), (), len(self._scopes))

    def repeat(self) -> AbstractContextManager[None]:
        return self._nested(ir.While(), (), len(self._scopes))

    def proceed_if(self, condition: Tile) -> None:
        self._emit(ir.Proceed(), [condition], [], ())

    def current(self, memory: Memory, position: Expr) -> Tile:
        """What is there now: a load that is neither moved nor reused."""
        return self._emit(ir.Load(memory, position), [], [memory.dtype], position.variables)[0]

    def issue(self, op: TileOp, *operands: Tile) -> None:
        """An instruction with no result, in its place."""
        self._emit(op, operands, [], ())

    def obtain(self, op: TileOp, dtype: DType, *operands: Tile, dims: Iterable[Var] = ()) -> Tile:
        """An instruction with one result that is neither moved nor reused."""
        return self._emit(op, operands, [dtype], dims)[0]

    def bind(self, scalar: Tile, extent: int) -> Expr:
        """An int32 that is known to lie within `extent`, as an index."""
        if extent == 1:
            return ZERO
        variable = self.variable(ir.COUNTER, extent)
        self._counter_depths[variable] = len(self._scopes) - 1
        self.issue(Bind(variable), scalar)
        return variable.expr

    def call(self, fn: Fn, *operands: Tile | float, dtype: DType | None = None) -> Tile:
        """An elementwise function. Numbers take the type of the last tile."""
        common = [operand for operand in operands if isinstance(operand, Tile)][-1].dtype
        tiles = [each if isinstance(each, Tile) else self.literal(np.asarray(each, common)) for each in operands]
        return self.apply(ops.Elementwise(fn, dtype or fn.result_type(common)), *tiles)

    def convert(self, tile: Tile, dtype: DType) -> Tile:
        return tile if tile.dtype == dtype else self.call(Fn.CONVERT, tile, dtype=dtype)
