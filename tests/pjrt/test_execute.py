import ctypes
import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.extend.backend import get_compile_options
from pjrt_support import braze_device, put

from braze.errors import DeviceError, OutOfMemoryError
from braze.jax_compat import mlir
from braze.pjrt import abi
from braze.pjrt.errors import Error
from braze.pjrt.memory import Storage
from braze.pjrt.plugin import installed_plugin
from braze.pjrt.table import Api
from braze.runtime.device import DECLINED, Shortcut

FOUR = np.arange(4, dtype=np.float32)

DOUBLE_IN_PLACE = """
func.func @main(%x: tensor<4xf32> {tf.aliasing_output = 0 : i32}) -> tensor<4xf32> {
  %0 = stablehlo.add %x, %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}
"""


def compile_text(text):
    device = braze_device()
    return device.client.compile_and_load(text, [device], get_compile_options(1, 1))


@partial(jax.jit, donate_argnums=0)
def increment(x):
    return x + 1


def test_a_program_given_as_text():
    (result,) = compile_text(DOUBLE_IN_PLACE).execute([put(FOUR)])
    np.testing.assert_array_equal(result, 2 * FOUR)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="jaxlib compiles on a thread of its own")
@pytest.mark.parametrize(
    ("function", "wanted", "dtype", "is_parsed"),
    [
        (jnp.sqrt, np.sqrt, "float32", False),
        (jnp.sinh, np.sinh, "float32", True),
        (jnp.sqrt, np.sqrt, "complex64", True),
    ],
)
def test_a_module_is_parsed_again_only_if_jaxlib_rewrites_it(function, wanted, dtype, is_parsed, monkeypatch):
    sources, parse = [], mlir._Parser.parse
    monkeypatch.setattr(mlir._Parser, "parse", lambda *given: sources.append(given[1]) or parse(*given))
    monkeypatch.setenv("BRAZE_CACHE_MB", "0")
    lowered = jax.jit(lambda x: function(x)).lower(x := put(FOUR.astype(dtype)))
    text = lowered.as_text(debug_info=True)
    np.testing.assert_allclose(lowered.compile()(x), wanted(FOUR), rtol=1e-6)
    assert bool(sources) == is_parsed and lowered.as_text(debug_info=True) == text


def test_what_a_compiled_function_tells_of_itself():
    def scale(x, y):
        return x * y, y.astype(np.int8)

    arguments = put(FOUR), put(np.float32(3))
    compiled = jax.jit(scale, donate_argnums=0).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.alias_size_in_bytes) == (20, 17, 16)
    assert memory.generated_code_size_in_bytes > 0
    executable = compiled.runtime_executable()
    assert executable.get_output_memory_kinds() == [["device", "device"]]
    assert executable.fingerprint != compile_text(DOUBLE_IN_PLACE).fingerprint
    assert [result.tolist() for result in compiled(*arguments)] == [[0, 3, 6, 9], 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "takes 1 arguments, but got 0"),
        ([FOUR[:3]], r"must be float32\[4\], but is float32\[3\]"),
        ([FOUR.reshape(4, 1)], r"but is float32\[4,1\]"),
        ([FOUR.astype(np.int32)], r"but is int32\[4\]"),
    ],
)
def test_wrong_arguments_are_refused_and_not_consumed(arguments, message):
    arrays = put(arguments)
    with pytest.raises(JaxRuntimeError, match="INVALID_ARGUMENT.*" + message):
        compile_text(DOUBLE_IN_PLACE).execute(arrays)
    assert not any(array.is_deleted() for array in arrays)


def test_an_unsupported_operation_is_named_with_its_line():
    def call_foreign_code(x):
        return jax.ffi.ffi_call("someones_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    line = call_foreign_code.__code__.co_firstlineno + 1
    with pytest.raises(JaxRuntimeError, match=rf"UNIMPLEMENTED: .*someones_kernel.*test_execute\.py:{line}"):
        jax.jit(call_foreign_code)(put(FOUR))


def test_a_donated_array_gives_its_memory_to_the_result():
    array = put(FOUR)
    address = array.unsafe_buffer_pointer()
    result = increment(array)
    assert array.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(result, FOUR + 1)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(array)


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_a_donated_array_cannot_be_passed_twice(donated):
    function = jax.jit(lambda x, y, z: (x + 1, y[::-1] * 2, -z), donate_argnums=(*np.ravel(donated).tolist(), 2))
    array, other = put(FOUR), put(FOUR)
    with pytest.raises(RuntimeError, match="also another of its arguments"):
        function(array, array, other)
    results = function(array, array.copy(), other)
    assert [result.tolist() for result in results] == [[1, 2, 3, 4], [6, 4, 2, 0], [0, -1, -2, -3]]


def call(slot, **fields):
    """Call the plugin as jaxlib does, for what JAX has no way to ask."""
    arguments = abi.ARGUMENTS[slot](**fields)
    function = Api.from_address(installed_plugin().api).slots[abi.SLOTS.index(slot)]
    if error := ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(function)(ctypes.addressof(arguments)):
        message = ctypes.string_at(Error.from_address(error).message, Error.from_address(error).message_size)
        call("Error_Destroy", subject=error)
        raise RuntimeError(message.decode())
    return arguments


def read_four(address):
    host = np.empty_like(FOUR)
    installed_plugin().devices[0].download(host.ctypes.data, address, host.nbytes)
    return host.tolist()


@pytest.mark.parametrize("protection", ["non_donatable", "external_reference"])
def test_a_protected_buffer_is_copied_and_not_overwritten(protection):
    storage, pool = Storage(), installed_plugin().devices[0].pool
    gc.collect()
    in_use = pool.statistics().bytes_in_use
    program = abi.Program(0, None, *storage.string(DOUBLE_IN_PLACE.encode()), *storage.string(b"mlir"))
    executable = call("Client_Compile", program=storage.keep(program)).executable
    dims, rank = storage.array([4])
    buffer = call("Client_BufferFromHostBuffer", data=FOUR.ctypes.data, element_type=11, dims=dims, rank=rank).buffer
    address = call("Buffer_UnsafePointer", subject=buffer).value
    options, results = abi.ExecuteOptions(), (ctypes.c_void_p * 1)()
    if protection == "non_donatable":
        options.non_donatable, options.non_donatable_count = storage.array([0])
    else:
        call("Buffer_IncreaseExternalReferenceCount", subject=buffer)
    call(
        "LoadedExecutable_Execute",
        subject=executable,
        options=storage.keep(options),
        argument_lists=storage.array([storage.array([buffer])[0]])[0],
        output_lists=storage.array([ctypes.addressof(results)])[0],
        device_count=1,
        argument_count=1,
    )
    assert read_four(call("Buffer_UnsafePointer", subject=results[0]).value) == [0, 2, 4, 6]
    assert read_four(address) == [0, 1, 2, 3]
    assert call("Buffer_IsDeleted", subject=buffer).value == (protection == "external_reference")
    call("Buffer_Destroy", subject=results[0])
    call("LoadedExecutable_Destroy", subject=executable)
    assert pool.statistics().bytes_in_use == in_use + 256
    if protection == "external_reference":
        call("Buffer_DecreaseExternalReferenceCount", subject=buffer)
        with pytest.raises(RuntimeError, match="deleted or donated"):
            call("Buffer_UnsafePointer", subject=buffer)
    call("Buffer_Destroy", subject=buffer)
    assert pool.statistics().bytes_in_use == in_use


def test_each_result_keeps_its_addresses_whatever_the_order_of_freeing():
    step = jax.jit(lambda state: [x + 1 for x in state])
    state, rng, history = put([FOUR] * 40), random.Random(0), []
    addresses = [set() for _ in state]
    for _ in range(12):
        old, state = state, step(state)
        history.append(state[7])  # one result is kept, as a loss would be
        rng.shuffle(old)
        del old
        for seen, address in zip(addresses, [array.unsafe_buffer_pointer() for array in state]):
            seen.add(address)
    assert [len(seen) for seen in addresses] == [12 if index == 7 else 2 for index in range(40)]


def test_a_steady_call_runs_no_python_of_the_plugin():
    step = jax.jit(lambda state: [x + 1 for x in state])
    state, files = put([FOUR] * 10), set()
    for _ in range(4):
        state = step(state)
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        state = step(state)
    finally:
        sys.setprofile(None)
    assert any("braze/devices" in file for file in files)
    assert not any("braze/pjrt" in file for file in files)


@pytest.mark.parametrize(
    ("failure", "message", "consumed"),
    [
        (OutOfMemoryError("no room"), "RESOURCE_EXHAUSTED: no room", False),
        (DeviceError("it fell off the bus"), "INTERNAL: it fell off the bus", True),
        (KeyError("bug"), "(?s)INTERNAL: Braze failed unexpectedly.*KeyError", True),
    ],
)
def test_a_failed_launch_leaks_nothing(scripted, failure, message, consumed):
    def fail():
        raise failure

    function = jax.jit(lambda x: (x + 1, x.sum()), donate_argnums=0)
    gc.collect()
    in_use = scripted.pool.statistics().bytes_in_use
    array, scripted.before_launch = scripted.put(FOUR), fail
    with pytest.raises(JaxRuntimeError, match=message):
        function(array)
    assert array.is_deleted() == consumed
    assert consumed or array.tolist() == FOUR.tolist()
    array.delete()
    assert scripted.pool.statistics().bytes_in_use == in_use


def test_running_out_of_memory_for_a_result(scripted, monkeypatch):
    function = jax.jit(lambda x: (x + 1, x * 2, jnp.tile(x, 1 << 20)), donate_argnums=0)
    array = scripted.put(FOUR)
    gc.collect()
    scripted.pool.trim()
    in_use = scripted.pool.statistics().bytes_in_use
    monkeypatch.setattr(scripted.pool, "capacity", in_use + (1 << 20))
    with pytest.raises(JaxRuntimeError, match=r"RESOURCE_EXHAUSTED: .*16,777,216 bytes"):
        function(array)
    with pytest.raises(JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        scripted.put(np.zeros(2 << 20, np.uint8))
    assert scripted.pool.statistics().bytes_in_use == in_use
    assert array.tolist() == FOUR.tolist()


def test_an_argument_deleted_during_dispatch_keeps_its_memory_until_the_launch(scripted):
    array, others = scripted.put(FOUR), []

    def interfere():
        array.delete()
        others.append(scripted.put(-FOUR))

    scripted.before_launch = interfere
    np.testing.assert_array_equal(jax.jit(lambda x: x * 3)(array), FOUR * 3)


def test_a_dropped_executable_frees_its_program(scripted, monkeypatch):
    freed, load = threading.Event(), scripted.load

    def watched_load(executable):
        program = load(executable)
        weakref.finalize(program, freed.set)
        return program

    monkeypatch.setattr(scripted, "load", watched_load)
    device = scripted.jax_device
    executable = device.client.compile_and_load(DOUBLE_IN_PLACE, [device], get_compile_options(1, 1))
    assert not freed.is_set()
    del executable
    assert freed.wait(timeout=60)


def test_threads_share_executables_and_arrays():
    shared = put(FOUR)
    accumulate = jax.jit(lambda total, x: total + x, donate_argnums=0)

    def work(start):
        total = put(FOUR * 0 + start)
        for turn in range(200):
            total = accumulate(total, shared)
            if turn % 10 == 0:
                total.block_until_ready()
        return total.tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [(200 * FOUR + start).tolist() for start in range(4)]


def test_a_shortcut_may_launch_decline_or_fail(scripted):
    def fail(status):
        raise DeviceError(f"status {status}")

    statuses, launches = [DECLINED, 0, 719], []
    native = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: statuses.pop(0))
    scripted.shortcut = Shortcut(ctypes.cast(native, ctypes.c_void_p).value, 0, fail)
    scripted.before_launch = lambda: launches.append(len(statuses))
    function, x = jax.jit(lambda x: x * 5), scripted.put(FOUR)
    np.testing.assert_array_equal(function(x), FOUR * 5)
    function(x)
    with pytest.raises((JaxRuntimeError, ValueError), match="status 719"):
        function(x)
    assert launches == [2]


def test_many_calls_in_flight_each_get_their_own_arrays(place):
    add, arrays = jax.jit(jnp.add), [place(FOUR * index) for index in range(7)]
    totals = [arrays[0]]
    for index in range(300):
        totals.append(add(totals[-1], arrays[index % 7]))
    np.testing.assert_array_equal(jax.device_get(totals[1:]), np.outer(np.cumsum(np.arange(300) % 7), FOUR))
