"""Code for NVIDIA GPUs: what its PTX says, that the real `ptxas` accepts it, and what it does on a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from devices.barrier_kernels import Ring, crowded, look_up
from devices.handmade import get, put, run_kernel
from elementwise_kernels import DTYPES, SMALL_FLOATS, functions_of, kernel_body, run

from braze.codegen import elementwise
from braze.codegen.llvm.atomics import update_atomically
from braze.codegen.llvm.indices import Indices
from braze.codegen.machines.base import Prototype
from braze.codegen.machines.nvptx import NvptxMachine
from braze.devices.cuda import toolchain
from braze.errors import UnsupportedError
from braze.ir.expr import var
from braze.ir.functions import Fn
from braze.ir.ops import Elementwise
from braze.ir.types import BF16, F16, F32, F64, I32, I64, U32, U64, dtype_named
from braze.native.builder import Module, constant
from braze.runtime.target import H100

ARCHITECTURES = ["sm_75", "sm_80", "sm_90"]
FP8 = dtype_named("float8_e4m3fn")
ATOMICS = [
    ("add", np.add, I32),
    ("add", np.add, I64),
    ("fadd", np.add, F32),
    ("fadd", np.add, F64),
    ("max", np.maximum, I32),
    ("min", np.minimum, I64),
    ("umax", np.maximum, U64),
    ("umin", np.minimum, U32),
    ("and", np.bitwise_and, U32),
    ("or", np.bitwise_or, U64),
    ("xor", np.bitwise_xor, U32),
]


class Kernels:
    def __init__(self, architecture="sm_90"):
        self.machine = NvptxMachine(replace(H100, architecture=architecture))
        self.module, self.prototypes = Module(), []

    def add(self, body, reads, writes, scalars=0, items=32, **launch):
        written = (False,) * reads + (True,) * writes
        prototype = Prototype(f"kernel{len(self.prototypes)}", written, scalars, items, 256, **launch)
        with self.machine.kernel(self.module, prototype) as item:
            body(item, item.function, *item.buffers)
        self.prototypes.append(prototype)
        return self

    def apply(self, ops, dtypes, lanes):
        return self.add(kernel_body(self.machine.target, ops, dtypes, lanes), len(dtypes), len(ops))

    def ptx(self):
        return self.machine.ptx(self.module)

    def compile(self):
        return self.machine.compile(self.module, self.prototypes)


def increment(item, f, source, result):
    put(item, result, item.item, f.add(get(item, source, item.item), 1))


def exchange(item, f, result):
    """Item i gets (31 - i) ^ 5, by way of scratch and a shuffle."""
    put(item, item.scratch, f.sub(31, item.item), item.item)
    item.barrier()
    put(item, result, item.item, item.shuffle_xor(get(item, item.scratch, item.item), 5))


def claim(item, f, result):
    """Only the first item to arrive finds a zero, and counts itself."""
    found = item.compare_and_swap(result, constant("i32", 0), constant("i32", 7))
    item.atomic("add", f.offset(result, 1, "i32"), f.cast("zext", f.compare("eq", found, 0), "i32"))


def atomic_body(operation, dtype):
    def update(item, f, values, result):
        item.atomic(operation, result, get(item, values, item.item, elementwise.memory_type(dtype)))

    return update


def narrow_sum(target, dtype):
    def update(item, f, values, result):
        value = item.load("i16", f.offset(values, item.item, "i16"), 2)
        address = f.offset(result, f.binary("urem", item.item, 3), "i16")

        def combine(old):
            return elementwise.emit(f, target, Elementwise(Fn.ADD, dtype), [old, value], dtype)

        update_atomically(item, address, dtype, value, Fn.ADD, combine)

    return update


def multiply_then_add(item, f, x, result):
    value = get(item, x, item.item, "float")
    put(item, result, item.item, f.add(f.mul(value, value), -1))


@pytest.mark.parametrize(("architecture", "lanes"), [("sm_75", 2), ("sm_80", 1), ("sm_90", 4)])
def test_every_function_and_type_assembles(architecture, lanes):
    kernels = Kernels(architecture)
    for dtype in DTYPES:
        functions = [] if dtype in SMALL_FLOATS else functions_of(dtype)
        results = DTYPES if dtype in (F32, F64, I64) else [F32]
        kernels.apply(functions + [Elementwise(Fn.CONVERT, result) for result in results], [dtype] * 3, lanes)
    specs = kernels.compile()
    assert [(spec.entry, spec.arity) for spec in specs] == [(each.name, each.arity) for each in kernels.prototypes]
    assert all(spec.format == "cubin" and spec.image is specs[0].image for spec in specs)
    assert specs[0].image.startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "sm_89", "sm_120"])
def test_cooperation_and_packed_conversions_assemble(architecture):
    kernels = Kernels(architecture).add(exchange, 0, 1, scalars=2).add(claim, 0, 1)
    kernels.apply([Elementwise(Fn.CONVERT, dtype) for dtype in (F16, BF16, FP8)], [F32], lanes=8)
    for operation, _, dtype in ATOMICS:
        kernels.add(atomic_body(operation, dtype), 1, 1)
    ptx = kernels.ptx()
    assert ptx.count("atom.") == 1 and "red.relaxed.gpu.global.add.f32" in ptx
    reports = toolchain.assemble(ptx, architecture).kernels
    assert len(reports) == len(kernels.prototypes) and not any(report.stack_frame for report in reports.values())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_memory_is_touched_only_after_the_wait_for_producers(architecture):
    kernels, waits = Kernels(architecture).add(increment, 1, 1), architecture == "sm_90"
    order = re.findall(r"griddepcontrol\.\w+|(?:ld|st)\.global(?:\.nc)?", kernels.ptx())
    assert order == ["griddepcontrol.wait"] * waits + ["ld.global", "st.global"]
    assert kernels.compile()[0].awaits_producers == waits


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "sm_120"])
def test_a_cooperative_kernel_has_one_atomic_for_each_grid_barrier_and_overlaps_with_no_other(architecture):
    kernels = Kernels(architecture).add(Ring("grid", 4, 32).body(), 0, 2, cooperative=True)
    assert re.findall(r"griddep|atom\.\w+|ld\.acquire", kernels.ptx()) == ["atom.acq_rel", "ld.acquire"] * 2
    assert not kernels.add(Ring("warp", 1, 32).body(), 0, 2).compile()[0].awaits_producers
    with pytest.raises(ValueError, match="is not cooperative"):
        kernels.add(Ring("grid", 4, 32).body(), 0, 2)


def test_clusters_need_hopper():
    body = Ring("cluster", 4, 32, cluster=4).body()
    kernels = Kernels().add(body, 0, 2, cluster=4)
    assert ".reqnctapercluster 4, 1, 1" in kernels.ptx() and kernels.compile()
    with pytest.raises(UnsupportedError, match="clusters of blocks on sm_80"):
        Kernels("sm_80").add(body, 0, 2, cluster=4)


def test_a_private_array_is_local_memory_only_if_its_indices_are_dynamic():
    accesses = re.findall(r"\b(?:ld|st)\.(?!param|global)\S+", Kernels().add(look_up, 0, 1).ptx())
    assert accesses == ["st.local.b32", "ld.local.b32"]
    assert ".local" not in Kernels().add(crowded(H100, 20, 32), 0, 1).ptx()


@pytest.mark.parametrize(("items", "registers"), [(512, 128), (672, 80), (1024, 64)])
def test_a_kernel_that_spills_has_all_the_registers_with_which_it_can_launch(items, registers, monkeypatch):
    reports, assemble = {}, toolchain.assemble

    def spy(*arguments, **options):
        reports.update((assembly := assemble(*arguments, **options)).kernels)
        return assembly

    monkeypatch.setattr(toolchain, "assemble", spy)
    Kernels().add(crowded(H100, 200, items), 0, 1, items=items).compile()
    assert reports["kernel0"].spills and reports["kernel0"].registers == registers


@pytest.mark.parametrize(("architecture", "native"), [("sm_75", ["f16x2"]), ("sm_90", ["f16x2", "bf16x2"])])
def test_narrow_atomic_sums_are_one_instruction_where_there_is_one(architecture, native):
    kernels = Kernels(architecture)
    for dtype in (F16, BF16):
        kernels.add(narrow_sum(kernels.machine.target, dtype), 1, 1)
    assert re.findall(r"red\.\S+\.add\.noftz\.(\w+)", kernels.ptx()) == native
    assert kernels.ptx().count(".cas.") == 2 - len(native) and kernels.compile()


@pytest.mark.parametrize("fn", [Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT_LOGICAL, Fn.SHIFT_RIGHT_ARITHMETIC])
def test_a_64_bit_shift_looks_at_the_whole_amount(fn):
    assert "min.u64" in Kernels().apply([Elementwise(fn, U64)], [U64, U64], lanes=1).ptx()


def test_sine_and_cosine_share_their_work_and_call_the_library_only_behind_a_branch():
    ptx = Kernels().apply([Elementwise(Fn.SIN, F32), Elementwise(Fn.COS, F32)], [F32], lanes=1).ptx()
    kernel = ptx[ptx.index(".entry") :].partition("\n}")[0]
    assert re.findall(r"bra|call\.uni", kernel) == ["bra", "call.uni"] * 2 and kernel.count("fma.") == 12


def test_ptx_is_no_newer_than_the_assembler():
    version = re.search(r"\.version (\d+)\.(\d+)", Kernels().add(increment, 1, 1).ptx())
    assert (int(version[1]), int(version[2])) <= toolchain.newest_ptx_version()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_kernel_may_take_over_four_kilobytes_of_parameters(architecture):
    """A reduction of some hundred operands that need each other cannot be split."""
    kernels = Kernels(architecture).add(lambda item, f, *buffers: increment(item, f, *buffers[-2:]), 599, 1)
    assert kernels.compile()[0].arity == 600


def test_multiplication_and_addition_are_rounded_apart():
    ptx = Kernels().add(multiply_then_add, 1, 1).ptx()
    assert re.findall(r"\w+(?:\.rn)?\.f32", ptx) == ["mul.rn.f32", "add.rn.f32"]


def test_bfloat16_moves_in_whole_vectors_and_converts_in_pairs():
    widening = Kernels().apply([Elementwise(Fn.CONVERT, F32)], [BF16], lanes=8).ptx()
    assert re.findall(r"ld\.global\S+", widening) == ["ld.global.v4.b32"]
    assert ".b16" not in widening and "prmt" not in widening
    narrowing = Kernels().apply([Elementwise(Fn.CONVERT, BF16)], [F32], lanes=8).ptx()
    assert re.findall(r"cvt\.rn\S+|st\.global\S+", narrowing) == ["cvt.rn.bf16x2.f32"] * 4 + ["st.global.v4.b32"]


def test_constant_rotation_is_a_funnel_shift():
    def rotate(item, f, source, result):
        def emit(fn, *operands):
            return elementwise.emit(f, H100, Elementwise(fn, U32), operands, U32)

        x = get(item, source)
        high, low = emit(Fn.SHIFT_LEFT, x, constant("i32", 13)), emit(Fn.SHIFT_RIGHT_LOGICAL, x, constant("i32", 19))
        put(item, result, 0, emit(Fn.OR, high, low))

    assert re.findall(r"\b(?:shf|shl|shr|selp)\.", Kernels().add(rotate, 1, 1).ptx()) == ["shf."]


def test_only_the_needed_part_of_libdevice_is_linked_once_and_keeps_denormals():
    ptx = Kernels().apply([Elementwise(Fn.CBRT, F32)], [F32], lanes=4).ptx()
    assert set(re.findall(r"__nv\w*?f\b", ptx)) == {"__nv_cbrtf"} and ptx.count("call.uni") == 4
    assert "mul.rn.f32" in ptx and not re.search(r"(mul|add|fma|abs)\S*\.ftz", ptx)
    assert ".func" not in Kernels().apply([Elementwise(Fn.EXP, F32)], [F32], lanes=4).ptx()


def test_a_magnitude_is_not_the_instruction_whose_comparisons_ptxas_folds():
    assert "abs.f32" not in Kernels().apply([Elementwise(Fn.ABS, F32)], [F32], lanes=4).ptx()


def test_threads_compile_at_once():
    ops = [Elementwise(fn, F32) for fn in (Fn.SIN, Fn.POW, Fn.EXP, Fn.TAN)]
    jobs = [Kernels().apply([op], [F32, F32], lanes=2) for op in ops]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(Kernels.compile, jobs)) == [job.compile() for job in jobs]


def test_scratch_barrier_and_shuffle(gpu):
    result = run_kernel(gpu, exchange, [], np.zeros(32, I32), items=32, scratch=128)
    np.testing.assert_array_equal(result, 31 - (np.arange(32) ^ 5))


def test_compare_and_swap(gpu):
    assert run_kernel(gpu, claim, [], np.zeros(2, I32), groups=3, items=64).tolist() == [7, 1]


@pytest.mark.parametrize(("operation", "combine", "dtype"), ATOMICS)
def test_atomics(gpu, operation, combine, dtype):
    values = np.random.default_rng(0).integers(-1000, 1000, 33).astype(dtype)
    result = run_kernel(gpu, atomic_body(operation, dtype), [values[1:]], values[:1], items=32)
    assert result[0] == combine.reduce(values, dtype=dtype)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("denormal", [False, True])
def test_narrow_atomic_sums(gpu, dtype, denormal):
    unit = float(ml_dtypes.finfo(dtype).smallest_subnormal) if denormal else 1
    values = np.random.default_rng(0).integers(-4, 5, (32, 3)) * unit
    found = run_kernel(gpu, narrow_sum(gpu.target, dtype), [values.astype(dtype)], -np.zeros(4, dtype), items=96)
    assert found.astype(F64).tolist() == [*values.sum(0), 0] and np.signbit(found[3])


def test_nothing_is_fused_at_run_time(gpu):
    x = 1 + np.arange(32, dtype=F32) * 2**-15
    np.testing.assert_array_equal(run(gpu, multiply_then_add, [x], [x])[0], x * x - 1)


def test_multiples_of_an_index_into_scratch_are_scaled_by_one_size_only():
    """`ptxas` 13.0 would scale the third address by 4 as well."""

    def body(item, f, result):
        indices, x = Indices(f, 32, None), var("item", 32)
        indices.bind("item", item.item)
        for factor, type in (3, "float"), (19, "i32"), (24, "i16"):
            item.store(constant(type, 0), indices.address(item.scratch, type, x * factor, {}), 2)
            item.barrier()

    scales = re.findall(r"mul\.wide\.[su]32\s+%\w+, %\w+, (\d+);", Kernels().add(body, 0, 1).ptx())
    assert scales == ["4", "4", "48"]
