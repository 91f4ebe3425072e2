"""`jax.experimental.buffer_callback`."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback
from pjrt_support import jax_device, put

import braze
from braze.devices import open_device
from braze.errors import DeviceError

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["host", "sim"])
def x(request):
    return jax.device_put(X, jax_device(open_device(request.param)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.complex64, np.int8])
def test_results_are_written_in_place_in_a_loop(x, dtype):
    def add(_, out, first, *, second):
        assert out["sum"].writeable and not np.asarray(first).flags.writeable
        np.add(first, second, out=np.asarray(out["sum"]))

    x = x.astype(dtype)
    call = buffer_callback(add, {"sum": x})
    program = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: call(y, second=x)["sum"], x)).lower(x).compile()
    gc.collect()
    np.testing.assert_array_equal(program(x), (4 * X).astype(dtype))


def test_an_alias_shares_memory_also_through_dlpack(x):
    def negate(_, out, given):
        assert np.shares_memory(np.from_dlpack(given), out)
        np.asarray(out)[0] *= -1

    result = jax.jit(lambda x: buffer_callback(negate, x, input_output_aliases={0: 0})(x) + x)(x)
    np.testing.assert_array_equal(result, X * [[0], [2]])


def test_an_exception_is_raised_and_the_device_goes_on(x):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)A callback failed.*no CUDA stream"):
        buffer_callback(lambda context, *_: context.stream, x)(x).block_until_ready()
    np.testing.assert_array_equal(x + 1, X + 1)


def test_a_program_whose_function_is_gone_is_refused(x):
    text = jax.jit(buffer_callback(lambda *_: None, x)).lower(x).as_text()
    jax.clear_caches()
    gc.collect()
    with pytest.raises(DeviceError, match="only in the process that traced it"):
        braze.compile(text, "host")(X)


@pytest.mark.gpu
@pytest.mark.parametrize("capturable", [False, True])
def test_work_on_the_stream(capturable):
    from braze.devices.cuda.driver.api import cuda

    calls = []

    def copy(context, out, given):
        calls.append(out.shape)
        addresses = (each.__cuda_array_interface__["data"][0] for each in (out, given))
        cuda.cuMemcpyDtoDAsync(*addresses, X.nbytes, context.stream)

    call = buffer_callback(copy, X, command_buffer_compatible=capturable)
    program = jax.jit(lambda x, trips: jax.lax.fori_loop(0, trips, lambda _, y: call(y + 1) * 2, x))
    np.testing.assert_array_equal(program(put(X), 10), (X + 2) * 1024 - 2)
    assert len(calls) <= 2 if capturable else len(calls) == 10
