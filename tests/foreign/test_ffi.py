"""Handlers that are registered through `jax.ffi`."""

import ctypes
import gc
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pjrt_support import jax_device, output_of, put

import braze
from braze.devices import open_device

INTEGER = jax.ShapeDtypeStruct((), np.int32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    path, source = tmp_path_factory.mktemp("ffi") / "handlers.so", Path(__file__).with_name("handlers.cc")
    subprocess.run(["g++", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", source, "-o", path], check=True)
    jax.devices()  # as XLA starts, it takes waiting handlers before waiting types, and so refuses those with state
    built, capsule = ctypes.CDLL(path), jax.ffi.pycapsule
    for name in ("Bytes", "Attributes", "Increment", "Append", "Later", "ByScratch", "Internal"):
        jax.ffi.register_ffi_target(name, capsule(built[name]))
    built.count_type_id.restype = built.count_type_info.restype = ctypes.c_void_p
    count = {"type_id": capsule(built.count_type_id()), "type_info": capsule(built.count_type_info())}
    jax.ffi.register_ffi_type("Count", count)
    stages = {"instantiate": capsule(built.Start), "execute": capsule(built.Take)}
    jax.ffi.register_ffi_target("Count", stages)
    jax.ffi.register_ffi_target("CountInTwos", stages | {"initialize": capsule(built.Skip)})
    jax.ffi.register_ffi_target("Direct", capsule(built.OnStream), "CUDA")
    jax.ffi.register_ffi_target("Captured", {"execute": capsule(built.OnStream)}, "CUDA", traits=1)
    jax.ffi.register_ffi_target("Legacy", capsule(built.Bytes), api_version=0)
    return built


@pytest.fixture(params=["host", "sim"])
def on_cpu(request, library):
    with jax.default_device(jax_device(open_device(request.param))):
        yield


@pytest.fixture
def on_host(library):
    with jax.default_device(jax_device(open_device("host"))):
        yield


def call(target, result, *operands, options=None, **attributes):
    return jax.ffi.ffi_call(target, result, **options or {})(*operands, **attributes)


def increment(x):
    return call("Increment", x, x, options={"input_output_aliases": {0: 0}})


def test_attributes_of_every_kind(on_host):
    given = {"single": np.float32(1.5), "double": 2.5, "signed": np.int8(-3), "unsigned": np.uint32(2**31)}
    given |= {"flag": True, "text": "héllo", "array": np.int32([1, 7]), "nested": {"inner": 8, "also": 0}}
    result = call("Attributes", jax.ShapeDtypeStruct((8,), np.float32), **given)
    np.testing.assert_array_equal(result, [1.5, 2.5, -3, 2**31, 1, 6, 7, 8])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_layouts(on_cpu, dtype):
    x = (np.arange(24) * (1 + 2j if dtype is np.complex64 else 1)).astype(dtype).reshape(2, 3, 4)
    stored = call("Bytes", x.ravel(), x, options={"input_layouts": [(2, 0, 1)]})
    np.testing.assert_array_equal(stored, x.transpose(2, 0, 1).ravel())
    np.testing.assert_array_equal(call("Bytes", x, stored, options={"output_layouts": (2, 0, 1)}), x)


def test_elements_of_under_a_byte_are_packed(on_host):
    packed = call("Bytes", np.zeros(2, np.uint8), jnp.array([1, -2, 3], jnp.int4))
    np.testing.assert_array_equal(packed, [0xE1, 0x03])


def test_an_aliased_operand_that_is_still_needed_in_a_loop(on_cpu):
    def program(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: increment(y) + y, x)

    assert jax.jit(program)(1) == 63


def test_an_error_is_raised_and_the_device_goes_on(on_cpu):
    earlier, failed, later = jnp.ones(3), jax.jit(increment)(-1), jax.jit(increment)(1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="FFI handler Increment failed: negative"):
        (failed + 1).block_until_ready()
    assert earlier.sum() == 3 and later == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="Wrong buffer dtype"):
        jax.jit(increment)(1.0).block_until_ready()


def test_side_effects_are_all_made_in_order(on_host, library):
    def program():
        for digit in (1, 2, 2):
            call("Append", (), options={"has_side_effect": True}, digit=digit)

    digits = ctypes.c_int64.in_dll(library, "digits")
    digits.value = 0
    jax.jit(program)()
    jax.effects_barrier()
    assert digits.value == 122


@pytest.mark.parametrize(("target", "counted"), [("Count", [5, 6, 7]), ("CountInTwos", [6, 8, 10])])
def test_state_lasts_as_long_as_its_program(library, target, counted):
    live = ctypes.c_int64.in_dll(library, "live_states")
    compiled = braze.compile(jax.jit(lambda: call(target, INTEGER, first=5)).lower().as_text(), "host")
    assert [int(np.asarray(compiled()[0])) for _ in range(3)] == counted
    assert live.value == 1
    del compiled
    gc.collect()
    assert live.value == 0


def test_a_future_from_the_thread_pool(on_host):
    assert jax.jit(lambda x: call("Later", x, x) + 1)(4) == 9
    with pytest.raises(jax.errors.JaxRuntimeError, match="Later failed: zero"):
        call("Later", INTEGER, 0).block_until_ready()


def test_scratch_memory(on_host):
    np.testing.assert_array_equal(call("ByScratch", np.zeros(9, "i"), jnp.arange(9)), np.arange(9))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("Internal", "Internal is built on XLA's internals"),
        ("Direct", "registered for CUDA, but not for the CPU"),
        ("Legacy", "register it with api_version=1"),
        ("Absent", r"no FFI handler is registered.*test_ffi.py:\d+"),
    ],
)
def test_what_cannot_run_is_explained(on_host, target, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda x: call(target, x, x))(1).block_until_ready()


def test_an_export_for_the_cpu_calls_lapack():
    script = """
        import jax, numpy as np
        x = np.float32([[4, 2], [2, 10]])
        print(*np.ravel(jax.export.export(jax.jit(jax.numpy.linalg.cholesky), platforms=["cpu"])(x).call(x)))
    """
    assert output_of(script, BRAZE_DEVICE="host") == ["2.0 0.0 1.0 3.0"]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["Direct", "Captured"])
def test_a_handler_for_cuda_stays_in_the_graph_if_it_may(library, target):
    from braze.devices.cuda.driver.api import entry_point

    def step(_, x):
        return call(target, x, x + 1, function=entry_point("cuMemcpyDtoDAsync")) * 2

    program, x = jax.jit(lambda x, trips: jax.lax.fori_loop(0, trips, step, x)), put(np.arange(1000))
    calls = ctypes.c_int64.in_dll(library, "digits")
    calls.value = 0
    for trips in (20, 3, 10):
        np.testing.assert_array_equal(program(x, trips), (np.arange(1000) + 2) * 2**trips - 2)
    assert calls.value == 33 if target == "Direct" else calls.value <= 6
