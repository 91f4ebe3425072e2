"""Brings the operands of a product into the layouts of the matrix instruction.

The order of a sum is free, and so is that of the columns. So a thread holds a whole vector of neighbouring terms,
and gets neighbouring results, rather than the scattered ones that the instruction's own numbering suggests.
"""

from dataclasses import dataclass

from braze.codegen.contractions.loaders import as_terms
from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Tile
from braze.ir.accesses import Access, operand_accesses
from braze.ir.expr import Expr, Var, const, minimum
from braze.ir.graph import Value
from braze.ir.indexing import axis_variables, identity_position
from braze.ir.sizes import ceil_div
from braze.plan.chains.ops import QUAD
from braze.plan.fusion.recompute import INLINABLE
from braze.runtime.target import WARP

_PADDING = 2  # vectors after each line in shared memory, which put the four that a quad reads in different banks


@dataclass(frozen=True)
class Run:
    """Neighbouring coordinates, one for each value of a register variable, from a multiple of their number."""

    start: Expr
    element: Var

    def excess(self, extent: int) -> Expr:
        whole = extent % self.element.extent == 0
        return self.start + (0 if whole else self.element.expr) - (extent - 1)

    def clamped(self, extent: int) -> Expr:
        width = self.element.extent
        if extent % width:
            return minimum(self.start + self.element.expr, const(extent - 1))
        return minimum(self.start // width, const(extent // width - 1)) * width + self.element.expr


def layout_of(value: Value, *coordinates: Expr) -> Layout:
    return Layout(dict(zip(axis_variables(value.shape), coordinates, strict=True)))


def load_operand(kernel: RowKernel, operand: Value, batch: Expr, free: Run, depth: Run) -> Tile:
    """Loads a tile of an operand whose axes are [batch, free, depth]."""
    layout = layout_of(operand, batch, free.clamped(operand.shape[1]), depth.clamped(operand.shape[2]))
    return kernel.elements([operand], layout)[0]


class Staged:
    """A tile of a right operand [batch, free, depth] in shared memory: for each vector of its depth, a line of those.

    It waits in registers while the tile before it is in use.
    """

    def __init__(self, kernel: RowKernel, operand: Value, width: int, vectors: int, element: Var) -> None:
        builder, self._kernel, self._operand, self._width, self._element = (
            kernel.builder,
            kernel,
            operand,
            width,
            element,
        )
        self._memory = kernel.site.allocate(operand.dtype, vectors * (width + _PADDING) * element.extent)
        # Neighbouring threads go along the axis on which the operand's elements are neighbours.
        self._transposes = self._lies_along_free_axis()
        self._pair = builder.variable(ir.VECTOR, 2 if self._transposes else 1)
        self._term = builder.variable(ir.UNROLLED, element.extent) if self._transposes else element
        across = width // self._pair.extent
        register = builder.variable(ir.UNROLLED, ceil_div(across * vectors, kernel.threads)).expr
        flat = minimum(register * kernel.threads + kernel.thread, const(across * vectors - 1))
        self._free = flat % across * 2 if self._transposes else flat // vectors
        self._vector = flat // across if self._transposes else flat % vectors
        (self._waiting,) = kernel.declare(
            [operand.dtype], {*register.variables, *self._pair.expr.variables, self._term}
        )

    def _position(self, free: Expr, vector: Expr) -> Expr:
        return (vector * (self._width + _PADDING) + free) * self._element.extent + self._element.expr

    def fetch(self, batch: Expr, first_free: Expr, first_depth: Expr) -> None:
        free = Run(first_free + self._free, self._pair)
        depth = Run(first_depth + self._vector * self._element.extent, self._term)
        self._kernel.builder.assign(self._waiting, load_operand(self._kernel, self._operand, batch, free, depth))

    def publish(self, first_depth: Expr) -> None:
        """Moves what was fetched to shared memory."""
        kernel, builder, free = self._kernel, self._kernel.builder, self._free
        tiles = [builder.read(self._waiting)]
        if self._transposes:
            pair = builder.variable(ir.UNROLLED, 2).expr
            tiles, free = kernel.stack(kernel.unstack(tiles, self._pair.expr), pair), free + pair
            tiles = kernel.stack(kernel.unstack(tiles, self._term.expr), self._element.expr)
        excess = Run(first_depth + self._vector * self._element.extent, self._element).excess(self._operand.shape[2])
        store = ir.Store((self._memory,), self._position(free, self._vector))
        builder.store(store, [as_terms(builder, tiles[0], excess)], builder.mask([]))

    def fragments(self, first_free: Expr, block: Var, first_vector: Expr) -> Tile:
        """Each block gives a thread two neighbouring results."""
        thread = self._kernel.thread
        column = thread % WARP // QUAD
        free = first_free + column // 2 * 2 * block.extent + block.expr * 2 + column % 2
        return self._kernel.builder.current(self._memory, self._position(free, first_vector + thread % QUAD))

    def _lies_along_free_axis(self) -> bool:
        access = Access(self._operand, identity_position(self._operand.shape))
        while access.value not in self._kernel.step.reads and isinstance(access.value.op, INLINABLE):
            if not (operands := operand_accesses(*access)):
                break
            access = max(reversed(operands), key=lambda operand: len(operand.position.variables))
        return access.position.stride(axis_variables(self._operand.shape)[1]) == 1
