"""Kernels for NVIDIA GPUs: LLVM IR to PTX, and PTX to a cubin."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from braze.codegen.machines import libdevice
from braze.codegen.machines.ampere import AmpereUnit
from braze.codegen.machines.base import AtomicOperation, Machine, Prototype, WorkItem
from braze.codegen.machines.hopper import TENSOR_MAP_PARAMETER, HopperUnit
from braze.devices.cuda import toolchain
from braze.devices.cuda.toolchain import AWAIT_PRODUCERS
from braze.errors import UnsupportedError
from braze.ir.sizes import round_up
from braze.native import jit
from braze.native.builder import Function, Module, Value, constant, vector
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.target import CORE_REGISTERS, Target

_NEWEST_CAPABILITY = 90
"""No later instruction is used. For a later GPU, which LLVM need not know, `ptxas` translates this one's PTX."""
_SCRATCH = "@braze_scratch = external addrspace(3) global [0 x i8], align 1024"
"""Swizzled panels need this alignment. It costs nothing, since no kernel has any other shared memory."""
_WHOLE_LINES = "// whole lines"
_VECTOR_LOAD = re.compile(r"(ld\.global)(\.v[24]\.)")

# PTX's operation, and the letter of its operand's type.
_REDUCTIONS: dict[AtomicOperation, str] = {
    "add": "add.u",
    "fadd": "add.f",
    "max": "max.s",
    "min": "min.s",
    "umax": "max.u",
    "umin": "min.u",
    "and": "and.b",
    "or": "or.b",
    "xor": "xor.b",
}
_REGISTERS = {"i32": (32, "r"), "i64": (64, "l"), "float": (32, "f"), "double": (64, "d")}
_VECTOR_ADDS = {
    "<2 x half>": ("add.noftz.f16x2", 1, 60),
    "<2 x bfloat>": ("add.noftz.bf16x2", 1, 90),
    **{f"<{words} x float>": (f"add.v{words}.f32", words, 90) for words in (2, 4)},
    **{f"<{2 * words} x half>": (f"add.noftz.v{words}.f16x2", words, 90) for words in (2, 4)},
    **{f"<{2 * words} x bfloat>": (f"add.noftz.v{words}.bf16x2", words, 90) for words in (2, 4)},
}
"""With the words of each, and the first compute capability that has it.

PTX can add a single half too, but `ptxas` makes that a loop.
"""

# Block 0 adds what makes the sum over all blocks 2**31. So the last to come flips the counter's top bit, and
# leaves the other bits as they were at first. It sees that in its own result, and does not poll.
_ARRIVE_AND_WAIT = """{
    .reg .pred go; .reg .b32 before, now;
    setp.ne.u32 go, $2, 0; @go bra DONE;
    atom.acq_rel.gpu.global.add.u32 before, [$0], $1;
    add.u32 now, before, $1;
POLL:
    xor.b32 now, now, before; setp.lt.s32 go, now, 0; @go bra DONE;
    ld.acquire.gpu.global.u32 now, [$0];
    bra POLL;
DONE:
}"""
_ITEM_REGISTERS = 255
_TOLERATED_SPILL_BYTES = 64


class _Thread(WorkItem):
    def __init__(self, function: Function, prototype: Prototype, target: Target) -> None:
        self.function, self._prototype, capability = function, prototype, target.capability
        most_words = 4 if _ptx_version() >= 81 else 1
        self.vector_adds = [
            type for type, (_, words, first) in _VECTOR_ADDS.items() if capability >= first and words <= most_words
        ]
        self.buffers = function.parameters[: len(prototype.written)]
        self.scalars = function.parameters[len(prototype.written) + len(prototype.tensor_maps) :]
        self.group = function.call("llvm.nvvm.read.ptx.sreg.ctaid.x", "i32")
        self.item = function.call("llvm.nvvm.read.ptx.sreg.tid.x", "i32")
        self.scratch = Value("ptr addrspace(3)", "@braze_scratch")
        if prototype.accumulators and target.has_warpgroup_products:
            maps = dict(zip(prototype.tensor_maps, function.parameters[len(prototype.written) :]))
            self.tensor_unit = HopperUnit(function, self.scratch, maps, prototype.accumulators)
        elif prototype.accumulators:
            self.tensor_unit = AmpereUnit(self, prototype.accumulators, capability)
        if prototype.copies:
            (table,), count = function.parameters, len(prototype.written)
            first = self._enter_copy(prototype.copies, count)
            self.buffers = [function.load_word(table, function.add(first, i), "ptr addrspace(1)") for i in range(count)]
            self.scalars = [
                function.load_word(table, i) for i in range(count * prototype.copies.copies, prototype.arity)
            ]

    def in_peer(self, address: Value, rank: Value) -> Value:
        return self.function.call("llvm.nvvm.mapa.shared.cluster", "ptr addrspace(7)", address, rank)

    def warp_barrier(self) -> None:
        self.function.call("llvm.nvvm.bar.warp.sync", "void", constant("i32", -1))

    def barrier(self) -> None:
        self.function.call("llvm.nvvm.barrier.cta.sync.aligned.all", "void", constant("i32", 0))

    def cluster_barrier(self) -> None:
        if self._prototype.cluster == 1:
            self.barrier()
            return
        for half in ("arrive", "wait"):  # which release and acquire
            self.function.call(f"llvm.nvvm.barrier.cluster.{half}.aligned", "void")

    def grid_barrier(self, counter: Value) -> None:
        """Thread 0 acts for its block: the barriers on either side extend its release and acquire to the others."""
        self._prototype.require_cooperative()
        f = self.function
        others = f.sub(f.call("llvm.nvvm.read.ptx.sreg.nctaid.x", "i32"), 1)
        share = f.select(f.compare("eq", self.group, 0), f.sub(-(2**31), others), 1)
        self.barrier()
        self.ordered(_ARRIVE_AND_WAIT, "l,r,r,", counter, share, self.item)
        self.barrier()

    def shuffle_xor(self, word: Value, mask: int) -> Value:
        members, lane_mask, last_lane = (constant("i32", number) for number in (-1, mask, 31))
        return self.function.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", members, word, lane_mask, last_lane)

    def ballot(self, flag: Value) -> Value:
        return self.function.call("llvm.nvvm.vote.ballot.sync", "i32", constant("i32", -1), flag)

    def atomic(self, operation: AtomicOperation, address: Value, value: Value) -> None:
        operands = [value]
        if value.type in self.vector_adds:
            (reduction, words, _), register = _VECTOR_ADDS[value.type], "r"
            packed = self.function.emit(vector("i32", words), f"bitcast {value} to {vector('i32', words)}")
            operands = [self.function.extract(packed, word) for word in range(words)]
        else:
            width, register = _REGISTERS[value.type]
            reduction = f"{_REDUCTIONS[operation]}{width}"
        space = "cta.shared" if address.type == self.scratch.type else "gpu.global"
        names = "$1" if len(operands) == 1 else "{" + ", ".join(f"${i + 1}" for i in range(len(operands))) + "}"
        constraints = "l," + f"{register}," * len(operands)
        self.ordered(f"red.relaxed.{space}.{reduction} [$0], {names};", constraints, address, *operands)

    def compare_and_swap(self, address: Value, expected: Value, desired: Value) -> Value:
        swap = f'cmpxchg {address}, {expected}, {desired} syncscope("device") monotonic monotonic'
        outcome = self.function.emit(f"{{{expected.type}, i1}}", swap)
        return self.function.emit(expected.type, f"extractvalue {outcome}, 0")

    def prefetch(self, address: Value) -> None:
        self.ordered("prefetch.global.L2 [$0];", "l,", address)

    def ordered(self, instruction: str, constraints: str = "", *operands: Value) -> None:
        """A PTX instruction that LLVM moves no memory access across."""
        arguments = ", ".join(map(str, operands))
        self.function.emit("void", f'call void asm sideeffect "{instruction}", "{constraints}~{{memory}}"({arguments})')


class NvptxMachine(Machine):
    def _awaits_producers(self, prototype: Prototype) -> bool:
        """A cooperative kernel overlaps with neither neighbour: CUDA does not say that it may."""
        return self.target.has_dependent_launch and not prototype.cooperative

    @contextmanager
    def kernel(self, module: Module, prototype: Prototype) -> Iterator[WorkItem]:
        if _SCRATCH not in module.globals:
            module.globals.append(_SCRATCH)
        # Not `noalias`: with it LLVM reads inputs by `ld.global.nc`, which may be moved above the wait below.
        buffers = [f"ptr addrspace(1) {attributes}" for attributes in prototype.pointer_attributes(aliasing=False)]
        attributes = f'convergent nounwind "nvvm.reqntid"="{prototype.threads}"'
        if prototype.min_blocks:
            attributes += f' "nvvm.minctasm"="{prototype.min_blocks}"'
        if prototype.cluster > 1:
            if self.target.cluster_blocks == 1:
                raise UnsupportedError(f"clusters of blocks on {self.target.architecture}")
            attributes += f' "nvvm.cluster_dim"="{prototype.cluster},1,1"'
        parameters = buffers + [TENSOR_MAP_PARAMETER] * len(prototype.tensor_maps) + ["i64"] * prototype.scalars
        if prototype.copies:  # one array, to be indexed: a launch keeps its words side by side
            parameters = [f'ptr byval([{prototype.arity} x i64]) align 8 "nvvm.grid_constant"']
        function = libdevice.LibdeviceFunction(module, prototype.name, "void", parameters, "ptx_kernel", attributes)
        module.functions[prototype.name] = function
        thread = _Thread(function, prototype, self.target)
        if prototype.cluster > 1:  # a block's shared memory may be written only once that block has started
            thread.ordered("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
        if prototype.whole_lines:
            thread.ordered(_WHOLE_LINES)
        if self._awaits_producers(prototype):
            thread.ordered(AWAIT_PRODUCERS)
        yield thread

    def ptx(self, module: Module) -> str:
        capability = min(self.target.capability, _NEWEST_CAPABILITY)
        with jit.borrowed(_target_machine, capability) as machine:
            parsed = jit.parse(module, machine)
            # The back end and `ptxas` do the rest: LLVM's O1 takes a fifth longer in all, for the same machine code.
            jit.run_passes(parsed, machine, "sroa")
            libdevice.link(parsed, module.declarations, _library_machine(capability))
            return toolchain.fit_ptx(_hinted(jit.emit(parsed, machine, as_object=False).decode()))

    def compile(self, module: Module, prototypes: Sequence[Prototype]) -> list[LoaderSpec]:
        ptx = cache(lambda: self.ptx(module))
        cancels, limit = self.spill_limit is not None, self.spill_limit or 0
        is_specific = self.target.has_warpgroup_products and any(each.accumulators for each in prototypes)
        architecture = self.target.architecture + "a" * is_specific
        assembly = toolchain.assemble(ptx, architecture, cancel_on_spill=cancels, tolerated_spill=limit)
        roomy = ""
        unbounded = (each for each in prototypes if not each.min_blocks)
        if starved := [each.name for each in unbounded if _is_starved(assembly.kernels[each.name], each.threads)]:
            roomy = re.sub(rf"\.entry (?:{'|'.join(starved)})\([^)]*\)", r"\g<0>\n.minnctapersm 1", ptx())
            assembly = toolchain.assemble(roomy, architecture)
        kept = (roomy or ptx()).encode() if self.target.keeps_ptx else b""
        return [
            LoaderSpec(
                "cubin",
                assembly.cubin,
                each.name,
                each.arity,
                self._awaits_producers(each),
                kept,
                spill_bytes=assembly.kernels[each.name].spill_stores,
                registers=assembly.kernels[each.name].registers,
            )
            for each in prototypes
        ]


def _hinted(ptx: str) -> str:
    """LLVM cannot ask for a load's whole line, and would not schedule loads that were inline PTX."""
    entries = ptx.split(".entry")
    return ".entry".join(_VECTOR_LOAD.sub(r"\1.L2::128B\2", each) if _WHOLE_LINES in each else each for each in entries)


def _is_starved(report: toolchain.KernelReport, threads: int) -> bool:
    """Whether it spills though it could have more registers.

    When it cannot avoid spills, `ptxas` may fall back to 32 registers for the sake of occupancy, unless it is told
    that one block to a multiprocessor is enough. Telling it so always would cost other kernels their occupancy.
    """
    # Each quarter of a multiprocessor holds whole warps, and registers come in eights.
    most = min(_ITEM_REGISTERS, CORE_REGISTERS // round_up(threads, 128) // 8 * 8)
    return report.spill_stores > _TOLERATED_SPILL_BYTES and report.registers < most


@cache
def _initialise_targets() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # These two take most of the back end's time on a long kernel, and `ptxas` makes code as short without them.
    llvm.set_option("braze", "-opt-disable=slsr,nary-reassociate")


def _target_machine(capability: int) -> llvm.TargetMachine:
    """By default it rounds every multiplication and addition explicitly, which forbids `ptxas` to fuse them."""
    _initialise_targets()
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(f"sm_{capability}", f"+ptx{_ptx_version()}", opt=1)


_library_machine = cache(_target_machine)


def _ptx_version() -> int:
    """Atomic vectors, over 4 KB of parameters, and float8 on sm_89 need 8.1. Only `ptxas` 12.0 stops at 8.0."""
    major, minor = toolchain.accepted_ptx_version((8, 1))
    return 10 * major + minor
