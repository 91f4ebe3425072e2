"""The instructions of `WarpUnit`, as inline PTX."""

from collections.abc import Sequence

from braze.codegen.machines.base import WorkItem
from braze.codegen.machines.ptx_unit import OPERAND_TYPES, PtxUnit
from braze.codegen.machines.warp_unit import VECTOR_BYTES, WarpUnit
from braze.codegen.tile.asynchronous import SLICE_BYTES
from braze.ir.types import DType
from braze.native.builder import Value


class AmpereUnit(WarpUnit, PtxUnit):
    def __init__(self, item: WorkItem, accumulators: int, capability: int) -> None:
        WarpUnit.__init__(self, item, accumulators)
        PtxUnit.__init__(self, item.function, item.scratch, capability)

    def _copy_vector(self, offset: Value, source: Value, length: Value) -> None:
        self._ptx(f"cp.async.cg.shared.global [$0], [$1], {VECTOR_BYTES}, $2;", self._address(offset), source, length)

    def _hold_until_copied(self, barrier: Value) -> None:
        self._ptx("cp.async.mbarrier.arrive.shared.b64 [$0];", self._address(barrier))

    def _load_matrices(self, offset: Value, *, transposed: bool) -> list[Value]:
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return self._ptx(text, self._address(offset), results=("i32",) * 4)

    def _mma(self, dtype: DType, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        type, depth = OPERAND_TYPES[dtype], SLICE_BYTES // dtype.itemsize
        registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
        text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{type}.{type}.f32 {registers};"
        return self._ptx(text, *left, *right, *sums, results=("float",) * 4)
