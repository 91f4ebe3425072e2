"""What the tensor units of all GPUs have in common, as inline PTX: mbarriers, and uniform values."""

from braze.codegen.machines.tensor_unit import TensorUnit
from braze.ir.types import BF16, F16, F32, I8, U8
from braze.native.builder import Function, Value
from braze.runtime.libraries.matmul import E4M3, E5M2

OPERAND_TYPES = {BF16: "bf16", F16: "f16", F32: "tf32", E4M3: "e4m3", E5M2: "e5m2", I8: "s8", U8: "u8"}
_CONSTRAINTS = {"i32": "r", "float": "f", "ptr": "l", "ptr addrspace(1)": "l", "i1": "b"}

# A wait that outlasts four overflows of the clock's low word, over five seconds, ends the kernel with an error.
_WAIT = """{{
    .reg .pred done; .reg .u32 start, spent;
    mbarrier.{poll}.parity.shared::cta.b64 done, [$0], $1; @done bra DONE;
    mov.u32 start, %clock_hi;
AGAIN:
    {pause}mbarrier.{poll}.parity.shared::cta.b64 done, [$0], $1; @done bra DONE;
    mov.u32 spent, %clock_hi; sub.u32 spent, spent, start; setp.lt.u32 done, spent, 4; @done bra AGAIN;
    trap;
DONE:
}}"""
_SUSPENDED_WAIT = _WAIT.format(poll="try_wait", pause="")
_POLLED_WAIT = _WAIT.format(poll="test_wait", pause="nanosleep.u32 32; ")
"""Before sm_90 no instruction suspends a warp until a phase ends."""


class PtxUnit(TensorUnit):
    def __init__(self, function: Function, shared: Value, capability: int) -> None:
        self.function, self._wait = function, _SUSPENDED_WAIT if capability >= 90 else _POLLED_WAIT
        self._base = function.cast("ptrtoint", shared, "i32")

    def _ptx(self, text: str, *operands: Value, results: tuple[str, ...] = ()) -> list[Value]:
        """Instructions that keep their order. The results come first among `$0`, `$1` and so on."""
        f, type = self.function, f"{{{', '.join(results)}}}" if len(results) > 1 else "".join(results) or "void"
        constraints = [f"={_CONSTRAINTS[result]}" for result in results]
        constraints += [*(_CONSTRAINTS[operand.type] for operand in operands), "~{memory}"]
        call = f'asm sideeffect "{text}", "{",".join(constraints)}"({", ".join(map(str, operands))}) convergent'
        made = f.emit(type, f"call {type} {call}")
        if len(results) == 1:
            return [made]
        return [f.emit(result, f"extractvalue {made}, {index}") for index, result in enumerate(results)]

    def _address(self, offset: Value) -> Value:
        return self.function.add(self._base, offset)

    def uniform(self, word: Value) -> Value:
        return self._ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", word, results=("i32",))[0]

    def init_barrier(self, offset: Value, arrivals: int) -> None:
        self._ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", self._address(offset))

    def arrive(self, offset: Value, mask: Value) -> None:
        self._ptx("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self._address(offset), mask)

    def wait(self, offset: Value, parity: Value) -> None:
        self._ptx(self._wait, self._address(offset), parity)
