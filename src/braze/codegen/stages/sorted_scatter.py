"""Combines the runs of sorted updates. A thread walks along one chunk of them, for a few columns."""

import numpy as np

from braze.codegen.stages.layout import Layout
from braze.codegen.stages.row_kernel import RowKernel
from braze.codegen.stages.site import Site
from braze.codegen.tile import ir
from braze.codegen.tile.ir import Combiner, Tile
from braze.ir import build
from braze.ir.expr import Expr, const, minimum
from braze.ir.functions import Fn
from braze.ir.indexing import axis_variables
from braze.ir.sizes import ceil_div
from braze.ir.types import BOOL
from braze.passes.rows.ops import CombineRuns
from braze.plan.kernels.rows import RowStep

_IN_FLIGHT = 8


class RunKernel(RowKernel):
    def __init__(self, step: RowStep, site: Site, op: CombineRuns) -> None:
        updates, self.keys, _ = step.node.operands
        count, columns = updates.shape
        chunks, vectors = ceil_div(count, op.chunk), columns // op.width
        super().__init__(step, site)
        builder, number, self.op = self.builder, self.block * self.threads + self.thread, op
        element = builder.variable(ir.VECTOR, op.width).expr
        self.chunk, self.column = minimum(number // vectors, const(chunks - 1)), number % vectors * op.width + element
        register = builder.variable(ir.UNROLLED, min(op.chunk & -op.chunk, _IN_FLIGHT)).expr
        held, first = register.high + 1, self.chunk * op.chunk
        (self.total,), (self.continues,) = self.declare([updates.dtype], element.variables), self.declare([BOOL], ())

        with builder.when(number - (chunks * vectors - 1)):
            self.first_key = self._key(first)
            with builder.loop(const(ceil_div(min(op.chunk, count), held))) as iteration:
                step_number = iteration * held + register
                row = minimum(first + step_number, const(count - 1))
                layout = Layout.at(updates.shape, row, self.column)
                key, following = self._key(first + step_number), self._key(first + step_number + 1)
                goes_on = builder.mask([step_number + 2 - op.chunk], builder.call(Fn.EQ, key, following))
                for taken in self.unstack([*self.elements([updates], layout), key, goes_on], register):
                    self._take(*taken)

    def _nowhere(self) -> Tile:
        return self.builder.literal(np.asarray(self.op.places, self.keys.dtype))

    def _key(self, row: Expr) -> Tile:
        (axis,) = axis_variables(self.keys.shape)
        keys = self.elements([self.keys], Layout({axis: minimum(row, const(axis.high))}))
        return self.builder.select(self.builder.mask([row - axis.high]), keys, [self._nowhere()])[0]

    def _take(self, update: Tile, key: Tile, goes_on: Tile) -> None:
        builder, op, (base, *heads) = self.builder, self.op, self.step.writes
        total = update
        if op.fn:
            combined = builder.call(op.fn, builder.read(self.total), update)
            total = builder.call(Fn.SELECT, builder.read(self.continues), combined, update)
            self.assign([self.total, self.continues], [total, goes_on])
        with builder.branch(builder.call(Fn.NOT, goes_on), uniform=False):
            is_own = builder.call(Fn.NE, key, self._nowhere())
            for head in heads:
                store = ir.Store((self.memory(head),), self.chunk * head.shape[1] + self.column)
                builder.store(store, [total], builder.call(Fn.EQ, key, self.first_key))
                is_own = builder.mask([], is_own, builder.call(Fn.NE, key, self.first_key))
            offset = op.offset.substitute(dict.fromkeys(op.offset.variables, self.column))
            combiner = Combiner.of(build.combiner(op.fn, base.dtype)) if op.fn else None
            store = ir.Store((self.memory(base),), builder.lookup(key, op.places) * op.unit + offset, combiner)
            builder.store(store, [self.builder.convert(total, base.dtype)], is_own)
