"""Hopper's asynchronous units, as inline PTX.

The accumulators are named PTX registers that LLVM never sees. So it cannot copy one while a product writes it, which
would make `ptxas` run every product to its end before the next instruction.
"""

from collections.abc import Mapping, Sequence

from braze.codegen.machines.ptx_unit import OPERAND_TYPES, PtxUnit
from braze.codegen.machines.tensor_unit import slice_offsets
from braze.codegen.tile.asynchronous import SLICE_BYTES, Multiply, Panels
from braze.ir.types import is_float
from braze.native.builder import Function, Value
from braze.runtime.executable.kernel import TensorMap

TENSOR_MAP_PARAMETER = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
"""Without the last attribute, LLVM would copy the map to local memory, where TMA cannot read it."""

_DESCRIPTOR_HIGH = 1024 // 16 | 1 << 30
"""The upper word of a matrix descriptor: eight lines take 1,024 bytes, and they are swizzled over 128 bytes."""


class HopperUnit(PtxUnit):
    def __init__(self, function: Function, shared: Value, maps: Mapping[TensorMap, Value], accumulators: int) -> None:
        super().__init__(function, shared, 90)
        self._maps = maps
        self._ptx(f".reg .b32 accumulator<{accumulators}>;")
        for each in maps.values():
            self._ptx("prefetch.tensormap [$0];", each)

    def elect(self) -> Value:
        return self._ptx("elect.sync _|$0, -1;", results=("i1",))[0]

    def set_registers(self, count: int, *, grows: bool) -> None:
        self._ptx(f"setmaxnreg.{'inc' if grows else 'dec'}.sync.aligned.u32 {count};")

    def arrive_after_copies(self, offset: Value, copied_bytes: int) -> None:
        self._ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {copied_bytes};", self._address(offset))

    def copy(self, view: TensorMap, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None:
        instruction = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = self._address(offset), self._maps[view], *coordinates, self._address(barrier)
        self._ptx(f"{instruction} [$0], [$1, {{$2, $3, $4}}], [$5];", *operands)

    def fence(self) -> None:
        self._ptx("fence.proxy.async.shared::cta;")

    def _descriptor(self, offset: Value, panels: Panels) -> Value:
        """The lower word of a matrix descriptor: the address and the step between panels, both in units of 16 bytes."""
        f = self.function
        return f.add(
            f.binary("lshr", f.binary("and", self._address(offset), 0x3FFFF), 4), panels.panel_bytes // 16 << 16
        )

    def multiply(self, op: Multiply, left: Value | Sequence[Value], right: Value) -> None:
        def described(name: str, operand: int, offset: int) -> str:
            return f"add.u32 low, ${operand}, {offset // 16}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"

        sums = ", ".join(f"accumulator{op.first + index}" for index in range(op.columns // 2))
        dtype, types = op.dtypes[0], ".".join(map(OPERAND_TYPES.__getitem__, op.dtypes))
        shape, total = f"m64n{op.columns}k{SLICE_BYTES // dtype.itemsize}", "f32" if is_float(dtype) else "s32"
        instruction = f"wgmma.mma_async.sync.aligned.{shape}.{total}.{types} {{{sums}}}"
        in_memory = [panels for panels in (op.left_panels, op.right_panels) if panels]
        signs = ", 1, 1" * is_float(dtype)
        transposed = "".join(f", {not panels.depth_is_minor:d}" for panels in in_memory if dtype.itemsize == 2)
        lines = ["{ .reg .b64 left, right; .reg .u32 low;", "wgmma.fence.sync.aligned;"]
        for index, offset in enumerate(slice_offsets(op, op.right_panels)):
            lines.append(described("right", 0, offset))
            if op.left_panels:
                lines.append(described("left", 1, slice_offsets(op, op.left_panels)[index]))
            words = "left" if op.left_panels else f"{{{', '.join(f'${4 * index + word}' for word in range(1, 5))}}}"
            lines.append(f"{instruction}, {words}, right, {op.adds or index > 0:d}{signs}{transposed};")
        lines.append("wgmma.commit_group.sync.aligned; }")
        if isinstance(left, Value):
            assert op.left_panels
            left = [self._descriptor(left, op.left_panels)]
        self._ptx("\n".join(lines), self._descriptor(right, op.right_panels), *left)

    def await_products(self, pending: int) -> None:
        self._ptx(f"wgmma.wait_group.sync.aligned {pending};")

    def read(self, accumulator: int) -> Value:
        return self._ptx(f"mov.b32 $0, accumulator{accumulator};", results=("float",))[0]

    def write(self, accumulator: int, value: Value) -> None:
        self._ptx(f"mov.b32 accumulator{accumulator}, $0;", value)
