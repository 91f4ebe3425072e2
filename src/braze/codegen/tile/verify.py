"""Checks a kernel's tile IR, once its barriers are in place."""

from collections.abc import Iterator, Sequence

from braze.codegen.tile import ir
from braze.codegen.tile.asynchronous import Bind
from braze.codegen.tile.ir import Instruction, Memory, TileKernel
from braze.ir.expr import Expr, Lookup, Var
from braze.ir.types import BOOL
from braze.plan.schedules.schedule import Scope


def kernel_faults(kernel: TileKernel) -> Iterator[str]:
    return _faults(kernel, kernel.body, set(kernel.symbols), diverges=False)


def _faults(kernel: TileKernel, body: Sequence[Instruction], outer: set[int | Var], *, diverges: bool) -> Iterator[str]:
    """`outer` has the numbers of the tiles, and the variables, that are in scope."""
    known = set(outer)
    for instruction in body:
        op, operands = instruction.op, instruction.operands
        name, exprs = type(op).__name__, ir.expressions(op)
        needed: list[int | Var] = [tile.number for tile in operands]
        needed += [int(atom.source) for expr in exprs for atom in expr.atoms() if isinstance(atom, Lookup)]
        needed += [v for expr in exprs for v in expr.variables if not ir.is_register(v) and not _is_given(v)]
        yield from (f"{name} uses {missing}, which is not in scope" for missing in needed if missing not in known)
        if isinstance(op, ir.Load):
            yield from _access_faults(kernel, op.memory, op.position)
        elif isinstance(op, ir.Store):
            if [tile.dtype for tile in operands] != [*(memory.dtype for memory in op.memories), BOOL]:
                yield f"Store to {op.memories} takes a value of each type, and then a mask"
            for memory in op.memories:
                yield from _access_faults(kernel, memory, op.position)
                if memory.space == "buffer" and not kernel.written[memory.number]:
                    yield f"Store to {memory}, which is read-only"
        elif isinstance(op, ir.If | ir.Proceed) and (operands[0].dtype != BOOL or operands[0].dims):
            yield f"{name} takes one boolean"
        elif isinstance(op, ir.Barrier) and diverges and op.scope >= Scope.BLOCK:
            yield f"a {op.scope!r} barrier stands in a branch that only some threads take"
        elif isinstance(op, ir.Barrier) and op.scope is Scope.GRID and kernel.barrier_buffer is None:
            yield "a grid barrier has no counter"
        if instruction.body:
            inside = known | {op.counter} if isinstance(op, ir.For) else known
            parts = diverges or (isinstance(op, ir.If) and not op.uniform)
            yield from _faults(kernel, instruction.body, inside, diverges=parts)
        known.update([op.variable] if isinstance(op, Bind) else [tile.number for tile in instruction.results])


def _is_given(variable: Var) -> bool:
    return variable.name in (ir.BLOCK, ir.THREAD)


def _access_faults(kernel: TileKernel, memory: Memory, position: Expr) -> Iterator[str]:
    """The range of an affine position is exact. That of any other is only a bound."""
    if memory.space in ("shared", "exchange"):
        end = memory.offset + (position.high + 1) * memory.dtype.itemsize
        if position.is_affine and (position.low < 0 or end > kernel.shared_bytes):
            yield f"{memory} at {position} leaves the {kernel.shared_bytes} bytes of shared memory"
