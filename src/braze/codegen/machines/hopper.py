"""Hopper's asynchronous units, as inline PTX.

The accumulators are named PTX registers that LLVM never sees. So it cannot copy one while a product writes it, which
would make `ptxas` run every product to its end before the next instruction.
"""

from collections.abc import Sequence

from braze.codegen.machines.tensor_unit import TensorUnit, slice_offsets
from braze.codegen.tile.asynchronous import SLICE_BYTES, Multiply, Panels
from braze.ir.types import BF16, F16, F32
from braze.native.builder import Function, Value

TENSOR_MAP_PARAMETER = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
"""Without the last attribute, LLVM would copy the map to local memory, where TMA cannot read it."""

_TYPES = {BF16: "bf16", F16: "f16", F32: "tf32"}
_CONSTRAINTS = {"i32": "r", "float": "f", "ptr": "l", "i1": "b"}
_DESCRIPTOR_HIGH = 1024 // 16 | 1 << 30
"""The upper word of a matrix descriptor: eight lines take 1,024 bytes, and they are swizzled over 128 bytes."""

# A wait that outlasts four overflows of the clock's low word, over five seconds, ends the kernel with an error.
_WAIT = """{
    .reg .pred done; .reg .u32 start, spent;
    mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @done bra DONE;
    mov.u32 start, %clock_hi;
AGAIN:
    mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @done bra DONE;
    mov.u32 spent, %clock_hi; sub.u32 spent, spent, start; setp.lt.u32 done, spent, 4; @done bra AGAIN;
    trap;
DONE:
}"""


class HopperUnit(TensorUnit):
    def __init__(self, function: Function, shared: Value, maps: Sequence[Value], accumulators: int) -> None:
        self.function, self._maps = function, maps
        self._base = function.cast("ptrtoint", shared, "i32")
        self._ptx(f".reg .f32 accumulator<{accumulators}>;")
        for each in maps:
            self._ptx("prefetch.tensormap [$0];", each)

    def _ptx(self, text: str, *operands: Value, result: str = "void") -> Value:
        """Instructions that keep their order. A result is `$0`."""
        constraints = [f"={_CONSTRAINTS[result]}"] if result != "void" else []
        constraints += [*(_CONSTRAINTS[operand.type] for operand in operands), "~{memory}"]
        call = f'asm sideeffect "{text}", "{",".join(constraints)}"({", ".join(map(str, operands))}) convergent'
        return self.function.emit(result, f"call {result} {call}")

    def _address(self, offset: Value) -> Value:
        return self.function.add(self._base, offset)

    def uniform(self, word: Value) -> Value:
        return self._ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", word, result="i32")

    def elect(self) -> Value:
        return self._ptx("elect.sync _|$0, -1;", result="i1")

    def set_registers(self, count: int, *, grows: bool) -> None:
        self._ptx(f"setmaxnreg.{'inc' if grows else 'dec'}.sync.aligned.u32 {count};")

    def init_barrier(self, offset: Value, arrivals: int) -> None:
        self._ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", self._address(offset))

    def arrive(self, offset: Value, expected_bytes: int, mask: Value) -> None:
        kind, count = (".expect_tx", f", {expected_bytes}") if expected_bytes else ("", "")
        self._ptx(f"@$1 mbarrier.arrive{kind}.shared::cta.b64 _, [$0]{count};", self._address(offset), mask)

    def wait(self, offset: Value, parity: Value) -> None:
        self._ptx(_WAIT, self._address(offset), parity)

    def copy(self, map: int, coordinates: Sequence[Value], offset: Value, barrier: Value) -> None:
        instruction = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = self._address(offset), self._maps[map], *coordinates, self._address(barrier)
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
        type, depth = _TYPES[op.dtype], SLICE_BYTES // op.dtype.itemsize
        instruction = f"wgmma.mma_async.sync.aligned.m64n{op.columns}k{depth}.f32.{type}.{type} {{{sums}}}"
        in_memory = [panels for panels in (op.left_panels, op.right_panels) if panels]
        transposed = "".join(f", {not panels.depth_is_minor:d}" for panels in in_memory if op.dtype != F32)
        lines = ["{ .reg .b64 left, right; .reg .u32 low;", "wgmma.fence.sync.aligned;"]
        for index, offset in enumerate(slice_offsets(op, op.right_panels)):
            lines.append(described("right", 0, offset))
            if op.left_panels:
                lines.append(described("left", 1, slice_offsets(op, op.left_panels)[index]))
            words = "left" if op.left_panels else f"{{{', '.join(f'${4 * index + word}' for word in range(1, 5))}}}"
            lines.append(f"{instruction}, {words}, right, {op.adds or index > 0:d}, 1, 1{transposed};")
        lines.append("wgmma.commit_group.sync.aligned; }")
        if isinstance(left, Value):
            assert op.left_panels
            left = [self._descriptor(left, op.left_panels)]
        self._ptx("\n".join(lines), self._descriptor(right, op.right_panels), *left)

    def await_products(self, pending: int) -> None:
        self._ptx(f"wgmma.wait_group.sync.aligned {pending};")

    def read(self, accumulator: int) -> Value:
        return self._ptx(f"mov.f32 $0, accumulator{accumulator};", result="float")

    def write(self, accumulator: int, value: Value) -> None:
        self._ptx(f"mov.f32 accumulator{accumulator}, $0;", value)
