import ctypes
import gc
import re
import runpy
import weakref
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, run
from pjrt_support import jax_device, output_of
from toolkit.user_kernels import (
    NEIGHBOURS,
    PTX,
    STRUCTURE,
    axpb,
    built_axpb,
    host_axpb,
    lowered,
    on,
    structure_by_function,
)

import braze
from braze.compiler import compile_cached, pipeline
from braze.devices import open_device
from braze.errors import BrazeError, DeviceError, InvalidProgramError, UnsupportedError
from braze.runtime import registry
from braze.runtime.target import H100, SIMULATED_H100
from braze.toolkit import loading, toolchain
from braze.toolkit.loading import Address, Scalar

EXAMPLE = Path(__file__).parents[2] / "examples" / "toolkit" / "loading.py"
X = np.arange(300, dtype=np.float32)
IN_STRUCTURE = {"x": 2, "y": 3, "a": 0}


@pytest.fixture(autouse=True)
def empty_registries(monkeypatch):
    for each in registry.KERNELS, registry.SYMBOLS:
        monkeypatch.setattr(each, "entries", {})


@cache
def cubin(architecture="sm_90"):
    return toolchain.assemble(PTX, architecture).cubin


def cuda_function(name):
    from braze.devices.cuda.driver.api import cuda

    open_device("cuda").context.activate()
    return cuda.cuModuleGetFunction(cuda.cuModuleLoadData(PTX.encode() + b"\0"), name.encode())


def gpu_case(make):
    return pytest.param("cuda", make, marks=pytest.mark.gpu)


KERNELS = {
    "host function": ("host", lambda _: loading.from_symbol(host_axpb(), "axpb", 4)),
    "host function, declared": (
        "host",
        lambda _: loading.from_symbol(host_axpb(**IN_STRUCTURE), "f", packing=STRUCTURE),
    ),
    "host function, by function": (
        "host",
        lambda _: loading.from_symbol(host_axpb(**IN_STRUCTURE), "f", 2, packing=structure_by_function),
    ),
    "built for host": ("host", built_axpb),
    "built for sim": ("sim", built_axpb),
    "built for cuda": gpu_case(built_axpb),
    "ptx": gpu_case(lambda _: loading.from_ptx(PTX, "axpb")),
    "cubin": gpu_case(lambda target: loading.from_cubin(cubin(target.architecture), "axpb", 4)),
    "fatbin": gpu_case(
        lambda _: loading.from_fatbin(toolchain.bundle([("sm_75", PTX), ("sm_90", cubin())]), "axpb", 4)
    ),
    "cuda function": gpu_case(lambda _: loading.from_symbol(cuda_function("axpb"), "axpb", 4, platform="cuda")),
    "ptx, declared": gpu_case(lambda _: loading.from_ptx(PTX, "axpb_of_structure", packing=STRUCTURE)),
    "cubin, by function": gpu_case(
        lambda target: loading.from_cubin(
            cubin(target.architecture), "axpb_of_structure", 2, packing=structure_by_function
        )
    ),
}


def with_control_flow(step, x):
    x, rows = jax.lax.scan(lambda x, _: (step(x) / 2, step(-x)), x, length=3)
    x = jax.lax.while_loop(lambda x: x[0] < 20, step, x)
    return jax.lax.cond(x[1] > 0, step, jnp.negative, x) + step(x), rows


@pytest.mark.parametrize(("name", "make"), KERNELS.values(), ids=KERNELS)
def test_a_kernel_runs_alone_and_in_loops_and_branches(name, make):
    device = open_device(name)
    kernel = make(device.target)
    step = partial(axpb, kernel, items=64 if name == "cuda" and not kernel.contract.items else None)
    for function in lambda step, x: step(x), with_control_flow:
        jitted, inputs = jax.jit(partial(function, step)), [X + shift for shift in range(4)]
        results = [jitted(x) for x in jax.device_put(inputs, jax_device(device))]  # all alive, so addresses move
        reference = jax.jit(partial(function, lambda x: 2 * x + 1))
        for got, x in zip(results, inputs):
            jax.tree.map(np.testing.assert_array_equal, got, reference(x))


def test_eager_calls_vmap_and_custom_derivatives(device):
    kernel = built_axpb(device.target)
    np.testing.assert_array_equal(axpb(kernel, jax.device_put(X, jax_device(device))), 2 * X + 1)
    matrix = X.reshape(100, 3)
    np.testing.assert_array_equal(on(device, jax.vmap(partial(axpb, kernel), 1, 1), matrix), 2 * matrix + 1)

    with pytest.raises(UnsupportedError, match=r"derivative of the kernel.*custom_vjp"):
        jax.make_jaxpr(jax.grad(lambda x: axpb(kernel, x).sum()))(X)
    function = jax.custom_vjp(partial(axpb, kernel))
    function.defvjp(lambda x: (axpb(kernel, x), None), lambda _, cotangent: (axpb(kernel, cotangent) - 1,))
    np.testing.assert_array_equal(on(device, jax.grad(lambda x: (function(x) ** 2).sum()), X), 4 * (2 * X + 1))


def test_an_aliased_operand_is_copied_only_if_it_is_still_needed(device):
    in_place = partial(axpb, built_axpb(device.target, in_place=True), aliases={0: 0})
    for function, wanted, copies in [
        (lambda x: in_place(in_place(-x)), 3 - 4 * X, 0),
        (lambda x: in_place(x), 2 * X + 1, 1),
        (lambda x: in_place(y := jax.lax.optimization_barrier(-x)) - y, 1 - X, 1),
        (lambda x: jax.lax.fori_loop(0, 5, lambda _, x: in_place(x), -x), 31 - 32 * X, 0),
    ]:
        executable = compiled(function, [X], device.target)
        assert len(re.findall(rf"CopyThunk\([^)]*size={X.nbytes}\)", repr(executable.thunks))) == copies
        np.testing.assert_array_equal(run(executable, device, [X])[0], wanted)


def test_trees_of_results_with_complex_and_empty_arrays(device):
    def conjugate(item, nothing, z, w, unused):
        f = item.function
        with f.when(f.compare("eq", item.item, 0)):
            part = f.load("float", f.offset(z, item.group, "float"))
            is_real = f.compare("eq", f.binary("and", item.group, 1), 0)
            f.store(f.select(is_real, part, f.mul(part, -1)), f.offset(w, item.group, "float"))

    kernel, z = loading.from_builder(conjugate, device.target, reads=2, writes=2), (X[:5] + 2j).astype(np.complex64)
    got = on(device, lambda z: loading.call(kernel, {"w": z, "z": z[:0]}, z[:0], z, groups=2 * z.size), z)
    np.testing.assert_array_equal(got["w"], z.conj())
    assert got["z"].shape == (0,)


def test_a_launch_of_no_groups_leaves_an_aliased_result_alone(device):
    kernel = built_axpb(device.target, in_place=True)
    got = on(device, lambda x: loading.call(kernel, x, x, groups=0, scalars=[300, 2], aliases={0: 0}), X)
    np.testing.assert_array_equal(got, X)


def test_a_kernel_does_not_run_in_a_loop_of_no_trips():
    runs = []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(lambda *_: runs.append(1))
    kernel = loading.from_symbol(function, "note", 2)

    def loop(x, y):
        return jax.lax.while_loop(lambda x: x[0] < 0, lambda x: x + loading.call(kernel, y, y, groups=1), x)

    np.testing.assert_array_equal(on(open_device("host"), loop, X, X), X)
    assert not runs


def test_calls_that_differ_only_in_the_sign_of_a_zero_stay_apart():
    kernel = loading.from_symbol(host_axpb(b=-0.0), "scale", 4)
    plus, minus = on(open_device("host"), lambda x: (axpb(kernel, x, 0.0), axpb(kernel, x, -0.0)), X)
    assert not np.signbit(plus).any() and np.signbit(minus).all()


def test_a_built_kernel_has_clusters_and_scratch(gpu):
    def swap(item, own, seen):
        f = item.function
        f.store(item.group, item.scratch)
        f.store(f.load("i32", item.scratch), f.offset(own, item.group, "i32"))
        item.cluster_barrier()
        f.store(f.load("i32", f.offset(own, f.binary("xor", item.group, 1), "i32")), f.offset(seen, item.group, "i32"))

    kernel = loading.from_builder(swap, gpu.target, reads=0, writes=2, items=1, cluster=2, scratch_bytes=100_000)
    like = jax.ShapeDtypeStruct((6,), np.int32)
    source = lowered(lambda x: x + loading.call(kernel, [like, like], cover=5)[1], np.int32(0))
    (got,) = run(compile_cached(source, gpu.target), gpu, [np.int32(0)])
    np.testing.assert_array_equal(got, np.arange(6) ^ 1)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", [None, [Address(0), Scalar(0, 4)]])
@pytest.mark.parametrize("trips", [0, 3])
def test_ptx_has_clusters_and_more_scratch_than_the_default(packing, trips):
    device, kernel = open_device("cuda"), loading.from_ptx(NEIGHBOURS, packing=packing)
    launch = {"groups": (4, 2), "items": 1, "cluster": (2, 2), "scalars": [99_996], "scratch_bytes": 100_000}

    def function(x):
        for _ in range(trips + 1):
            x = loading.call(kernel, x, x, aliases={0: 0}, **launch)
        return x

    np.testing.assert_array_equal(on(device, function, np.zeros(8, np.int32)), np.arange(8) ^ 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "packing"), [("axpb", None), ("axpb_of_structure", STRUCTURE)])
def test_a_cooperative_launch_in_a_loop(name, packing):
    step = partial(axpb, loading.from_ptx(PTX, name, packing=packing), items=64, cooperative=True)
    got = on(open_device("cuda"), lambda x: jax.lax.fori_loop(0, 3, lambda _, x: step(x) - 1, x), X)
    np.testing.assert_array_equal(got, 8 * X)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "arity", "packing", "scalars", "message"),
    [
        ("axpb", 3, None, [1], "axpb has 4 parameters, but its spec says 3"),
        ("axpb_of_structure", 2, None, [], "Parameter 0 of axpb_of_structure has 4 bytes, but is given 8"),
        ("axpb_of_structure", 2, [np.float32(1), Address(0)], [], "Parameter 1 .* has 24 bytes, but is given 8"),
        ("axpb_of_structure", 2, lambda *_: [bytes(4)], [], "takes 2 arguments, but is given 1"),
        ("absent", 2, None, [], "The kernel absent cannot be taken from its image"),
    ],
)
def test_the_driver_knows_better_than_a_wrong_spec(name, arity, packing, scalars, message):
    device = open_device("cuda")
    kernel = loading.from_cubin(cubin(device.target.architecture), name, arity, packing=packing)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        on(device, lambda x: loading.call(kernel, x, x, groups=1, items=64, scalars=scalars), X)
    np.testing.assert_array_equal(on(device, jnp.negative, X), -X)


def test_ptx_tells_its_signature():
    plain, packed = (
        loading.from_ptx(PTX, "axpb"),
        loading.from_ptx(PTX.encode(), "axpb_of_structure", packing=STRUCTURE),
    )
    assert (plain.arity, plain.contract.parameter_sizes, plain.contract.floats) == (4, (8, 8, 4, 4), {3})
    assert (packed.contract.parameter_sizes, packed.contract.items) == ((4, 24), (64, 1, 1))
    assert loading.from_ptx(NEIGHBOURS).entry == "neighbours"
    assert "neighbours" in toolchain.assemble(NEIGHBOURS, "sm_90").kernels
    for kernel in plain, packed:  # a Python number takes the type of its parameter
        function = partial(loading.call, kernel, X, groups=1, items=64, scalars=[-1, 2])
        assert compiled(function, [X], H100).thunks[0].spec.scalars == (-1, np.float32(2).view(np.int32))


def test_a_structure_is_padded_as_in_c():
    packing = [[np.int8(1), Address(0, 4), Scalar(0, 2), b"abc", np.complex64(1), np.int16(2)]]
    fields = (
        b"\1",
        bytes(7),
        Address(0, 4),
        Scalar(0, 2),
        b"abc",
        bytes(3),
        np.complex64(1).tobytes(),
        b"\2\0",
        bytes(6),
    )
    assert loading.from_cubin(cubin(), "k", packing=packing).packing == (fields,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loading.from_ptx(PTX), "Name one kernel of the PTX: it defines axpb, axpb_of_structure$"),
        (lambda: loading.from_ptx(PTX, "commented_out"), "has no kernel commented_out"),
        (lambda: loading.from_ptx(Path("k.ptx")), "PTX is text"),
        (lambda: loading.from_ptx(PTX, "axpb", packing=STRUCTURE), "takes 4 arguments, but is given 2"),
        (lambda: loading.from_ptx(NEIGHBOURS, packing=[Address(0), Scalar(0)]), "has 4 bytes, but is given 8"),
        (lambda: loading.from_ptx(NEIGHBOURS, packing=[Address(0), 7]), "A packed field is"),
        (lambda: loading.from_ptx(NEIGHBOURS, packing=[Address(-1), Scalar(0, 4)]), "no negative number"),
        (lambda: loading.from_cubin(cubin()[:-1], "axpb", 4), "The cubin is cut short"),
        (lambda: loading.from_cubin(PTX.encode(), "axpb", 4), "these bytes are not one"),
        (lambda: loading.from_cubin("k.cubin", "axpb", 4), "An image is bytes"),
        (lambda: loading.from_cubin(cubin(), "axpb"), "number of parameters"),
        (lambda: loading.from_cubin(cubin(), "axpb", 3, packing=STRUCTURE), "takes 3 arguments, but is given 2"),
        (lambda: loading.from_fatbin(cubin(), "axpb", 4), "do not start as a fatbin does"),
        (lambda: loading.from_fatbin(toolchain.bundle([("sm_90", cubin())])[:-8], "axpb", 4), "cut short"),
        (lambda: loading.from_symbol(print, "f", 1), "a ctypes function, a handle or an address"),
        (lambda: loading.from_symbol(0, "f", 1), "a ctypes function, a handle or an address"),
        (lambda: loading.from_symbol(8, "f", 1, platform="sim"), "for host or for cuda"),
        (lambda: loading.from_builder(print, "sim", reads=0, writes=1, scalars=["int"]), "not 'int'"),
        (lambda: loading.from_builder(print, "host", reads=0, writes=1, items=2), "2 items, but the limit is 1"),
        (lambda: loading.from_builder(lambda i, y: i.function.add(y, i.item), "sm_90", reads=0, writes=1), "LLVM IR"),
        (lambda: loading.from_bytes(loading.to_bytes(loading.from_ptx(NEIGHBOURS))[:-1]), "cannot be read"),
        (lambda: loading.call(PTX.encode(), X, groups=1), "a LoaderSpec or a registered name"),
        (lambda: loading.call("k", X), "either `groups` or `cover`"),
        (lambda: loading.call("k", X, groups=(1, 1, 1, 1)), "one to three whole numbers"),
        (lambda: loading.call("k", X, cover=1.5), "one to three whole numbers"),
        (lambda: loading.call("k", (3, 4), groups=1), "a shape and a dtype"),
        (lambda: loading.call("k", [], groups=1), "needs a result"),
        (lambda: loading.call("k", np.zeros(3), groups=1), "float64 unless jax_enable_x64"),
        (lambda: jax.jit(lambda a: loading.call("k", X, groups=1, scalars=[a]))(1), "as an operand"),
    ],
)
def test_a_mistake_in_describing_a_kernel_gets_one_line(make, message):
    with pytest.raises(BrazeError, match=message) as raised:
        make()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"scalars": [1]}, r"takes 4 arguments, but is given 3 \(buffers: 2, scalars: 1\)"),
        ({"scalars": [2**32, 1]}, "32 bits, which cannot hold 4294967296"),
        ({"scalars": [1.5, 1]}, "Scalar 0 of axpb is not known to be a float"),
        ({"scalars": [np.float64(1), 1]}, "has 4 bytes, but is given a float64"),
        ({"items": None}, "give `items`"),
        ({"items": 2048}, "2048 items, but the limit is 1024"),
        ({"groups": (1, 1, 65536)}, "groups, but the limit"),
        ({"groups": 3, "cluster": 2}, "do not divide"),
        ({"groups": 16, "cluster": 16}, "the limit on sm_90 is 8"),
        ({"groups": 2, "cluster": 2, "target": replace(H100, architecture="sm_80")}, "the limit on sm_80 is 1"),
        ({"scratch_bytes": 1 << 20}, "bytes of scratch"),
        ({"aliases": {0: 1}}, "Operand 0 cannot become result 1"),
        ({"aliases": {0: 0}, "results": X[1:]}, r"is float32\[300\], and cannot become result 0"),
        ({"target": SIMULATED_H100}, "is a kernel for cuda, and cannot run on sim"),
        ({"kernel": "absent"}, "No kernel absent is registered for cuda"),
        ({"kernel": loading.from_ptx(PTX, "axpb_of_structure", packing=STRUCTURE), "items": 32}, "needs groups of"),
        ({"kernel": loading.from_ptx(PTX, "axpb_of_structure", packing=STRUCTURE), "scalars": [1]}, "given 1 scalars"),
        ({"kernel": loading.from_ptx(NEIGHBOURS, packing=[Address(2), np.int32(0)]), "scalars": []}, "given 2 buffers"),
        (
            {"kernel": loading.from_ptx(NEIGHBOURS, packing=[Address(0, 1201), np.int32(0)]), "scalars": []},
            "1200 bytes",
        ),
    ],
)
def test_a_mistake_in_a_launch_gets_one_line_when_it_is_compiled(launch, message):
    launch = {"kernel": loading.from_ptx(PTX, "axpb"), "groups": 1, "items": 64, "scalars": [1, 1], **launch}
    kernel, target, results = launch.pop("kernel"), launch.pop("target", H100), launch.pop("results", X)
    with pytest.raises(BrazeError, match=message) as raised:
        compiled(lambda x: loading.call(kernel, results, x, **launch), [X], target)
    assert "\n" not in str(raised.value)


def test_an_error_names_the_line_of_the_call():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"is a kernel for cuda.*\(at .*user_kernels.py:\d+\)"):
        on(open_device("host"), partial(axpb, loading.from_ptx(PTX, "axpb")), X)


def test_a_packing_function_that_fails_stops_the_run():
    def function(packing):
        return partial(axpb, loading.from_symbol(host_axpb(), "f", 2, packing=packing))

    for packing, message in (lambda *_: [1, 2], "gave 1 for parameter 0"), (lambda *_: [], "but is given 0"):
        with pytest.raises(BrazeError, match=message):
            run(compiled(function(packing), [X], open_device("host").target), open_device("host"), [X])


def test_the_registry_is_lazy_and_by_platform():
    targets = []
    loading.register("axpb", "host", "sim")(lambda target: targets.append(target.device) or built_axpb(target))
    loading.register("axpb", "cuda")(lambda target: 1 / 0)
    assert not targets
    for name in "sim", "host", "sim":
        np.testing.assert_array_equal(on(open_device(name), partial(axpb, "axpb"), X), 2 * X + 1)
    assert loading.find("axpb", "sim").contract.device == "sim"
    assert sorted(targets) == ["host", "sim"]

    for mistake, message in [
        (lambda: loading.register("axpb", "sim")(print), "registered for sim already"),
        (lambda: loading.register("other", "tpu")(print), "no platform 'tpu'"),
        (lambda: loading.register("a b")(print), "letters, digits"),
        (lambda: loading.register("text", "sim")(str) and loading.find("text", "sim"), "is not a LoaderSpec"),
        (lambda: loading.find("text", "host"), "only for sim"),
        (lambda: loading.unregister("axpb") or loading.unregister("axpb"), "No kernel axpb is registered"),
    ]:
        with pytest.raises(BrazeError, match=message):
            mistake()


def test_specs_are_saved_unless_they_hold_something_of_this_process():
    fatbin = toolchain.bundle([("sm_90", cubin())])
    for spec in [
        loading.from_ptx(PTX, "axpb_of_structure", packing=STRUCTURE),
        loading.from_cubin(cubin(), "axpb", 4),
        loading.from_fatbin(fatbin, "axpb", 4),
        loading.from_symbol(host_axpb(), "axpb", 4, persistent=True),
        built_axpb(H100),
    ]:
        assert loading.from_bytes(loading.to_bytes(spec)) == spec
    with pytest.raises(BrazeError, match="the packing function structure_by_function, which exists only"):
        loading.to_bytes(loading.from_ptx(PTX, "axpb", packing=structure_by_function))
    unnamed = loading.from_symbol(host_axpb(), "other", 4)
    with pytest.raises(BrazeError, match="the in-process symbol other, which exists only"):
        braze.compile(lowered(partial(axpb, unnamed), X), "host").save("never written")


@pytest.mark.parametrize("name", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_saved_executable_holds_the_kernel(tmp_path, name):
    target = open_device(name).target
    kernel = built_axpb(target) if name == "host" else loading.from_ptx(PTX, "axpb_of_structure", packing=STRUCTURE)
    braze.compile(lowered(lambda x: -axpb(kernel, x), X), target).save(tmp_path / "file")
    script = f"""
        import sys, braze, numpy as np
        (result,) = braze.load({str(tmp_path / "file")!r})(np.ones(300, np.float32))
        print(np.asarray(result).sum(), "jax" in sys.modules)
    """
    assert output_of(script, BRAZE_DEVICE=name) == ["-900.0 False"]


def test_a_persistent_symbol_is_bound_when_the_program_is_loaded(tmp_path, monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)
    kernel = loading.from_symbol(host_axpb(**IN_STRUCTURE), "axpb", packing=STRUCTURE, persistent=True)
    braze.compile(lowered(partial(axpb, kernel), X), "host").save(tmp_path / "file")
    with pytest.raises(BrazeError, match="registered for host already"):
        loading.from_symbol(host_axpb(), "axpb", 4, persistent=True)
    registry.SYMBOLS.remove("axpb")
    with pytest.raises(DeviceError, match="the symbol axpb, which this process lacks"):
        braze.load(tmp_path / "file")
    loading.from_symbol(host_axpb(**IN_STRUCTURE, b=5.0), "axpb", packing=STRUCTURE, persistent=True)
    np.testing.assert_array_equal(braze.load(tmp_path / "file")(X)[0], 2 * X + 5)


def test_the_cache_knows_a_kernel_by_its_content(tmp_path, monkeypatch):
    host, compilations, compilation_of = open_device("host"), [], pipeline.compilation_of
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "compilation_of", lambda *given: compilations.append(1) or compilation_of(*given))

    def outcome(kernel):
        compilations.clear()
        executable = compile_cached(lowered(partial(axpb, kernel), X), host.target)
        return run(executable, host, [X])[0][0], len(compilations)

    def registered(b):
        registry.KERNELS.entries = {}
        loading.register("axpb")(partial(built_axpb, b=b))
        return "axpb"

    for make in partial(built_axpb, host.target), registered:
        assert [outcome(make(b)) for b in (1.0, 2.0, 1.0, 2.0)] == [(1, 1), (2, 1), (1, 0), (2, 0)]
    symbols = [loading.from_symbol(host_axpb(b=b), "axpb", 4) for b in (1.0, 2.0)]
    assert list(map(outcome, symbols * 2)) == [(1, 1), (2, 1), (1, 1), (2, 1)]
    registry.KERNELS.entries = {}
    with pytest.raises(InvalidProgramError, match="No kernel axpb"):
        outcome("axpb")


def test_a_symbol_lives_as_long_as_the_programs_that_call_it():
    function, x = host_axpb(), jax.device_put(X, jax_device(open_device("host")))
    alive, program = weakref.ref(function), jax.jit(partial(axpb, loading.from_symbol(function, "f", 4))).lower(x)
    text = program.as_text()
    del function
    jax.clear_caches(), gc.collect()
    np.testing.assert_array_equal(program.compile()(x), 2 * X + 1)
    del program
    jax.clear_caches(), gc.collect(), on(open_device("host"), jnp.negative, X), gc.collect()
    assert alive() is None
    with pytest.raises(InvalidProgramError, match="existed only in the process that traced it"):
        braze.compile(text, "host")


def test_an_export_carries_the_kernel():
    exported = jax.export.export(jax.jit(partial(axpb, built_axpb(open_device("host").target))))(X)
    np.testing.assert_array_equal(braze.compile(exported, "host")(X)[0], 2 * X + 1)


def test_the_example(device):
    example = runpy.run_path(str(EXAMPLE))
    rows = X.reshape(2, 150)
    np.testing.assert_array_equal(on(device, example["twice_the_sum"], rows), 2 * rows.sum(0))
    assert "axpy" in toolchain.assemble(example["AXPY"], "sm_90").kernels


def test_the_example_as_a_script():
    script = f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    assert output_of(script)[-1] == "They agree with JAX: True"
