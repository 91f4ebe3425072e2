import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pjrt_support import braze_device, put

from braze.ir.types import TensorType, dtype_named
from braze.pjrt.abi import ELEMENT_TYPES

DTYPES = [dtype_named(name) for name in ELEMENT_TYPES.values() if hasattr(jnp, name)]


identity = jax.jit(lambda x: x)


def bytes_in_use():
    gc.collect()
    return braze_device().memory_stats()["bytes_in_use"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_survives_a_round_trip(dtype):
    host = np.arange(-7, 8).reshape(3, 5).astype(dtype)
    try:
        jax.device_put(host)
    except jax.errors.JaxRuntimeError:
        pytest.skip("this jaxlib does not know the type")
    with jax.enable_x64():
        for original in (host, host.T):
            array = put(original)
            assert array.on_device_size_in_bytes() == TensorType(host.shape, dtype).nbytes
            # JAX itself cannot pass integers of one bit to a program.
            for result in map(np.asarray, [array] if dtype.name.endswith("int1") else [array, identity(array)]):
                assert (result.dtype, result.shape) == (dtype, original.shape)
                assert result.tobytes() == original.tobytes()


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float4_e2m1fn"])
def test_narrow_types_mean_the_same_on_both_sides(name):
    host = np.arange(-8, 8).astype(dtype_named(name))
    wide = jax.jit(lambda x: x.astype(np.float32))(put(host))
    np.testing.assert_array_equal(wide, host.astype(np.float32))
    np.testing.assert_array_equal(jax.jit(lambda x: x.astype(host.dtype))(wide), host)


VIEWS = {
    "reversed": lambda x: x[::-1, :, ::-1],
    "stepped": lambda x: x[:, ::2, 1:],
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (5, 4)),
    "unit axis": lambda x: x[1:2],
    "scalar": lambda x: x[1, 1, 1, ...],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_host_data(view):
    host = view(np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    np.testing.assert_array_equal(np.asarray(put(host)), host, strict=True)


def test_host_data_may_change_after_it_is_put():
    host = np.ones(1 << 16, np.float32)
    array = put(host)
    host[:] = 0
    assert np.asarray(array).all()


def test_threads_may_read_one_array_at_once():
    host, barrier = np.arange(1 << 22, dtype=np.int32), threading.Barrier(3)

    def read(array):
        barrier.wait()
        return np.array_equal(array, host)

    with ThreadPoolExecutor(3) as threads:
        for _ in range(5):
            assert all(threads.map(read, [put(host)] * 3))


def test_a_copy_outlives_its_original():
    original = put(np.arange(5, dtype=np.int32))
    copy = jax.device_put(original, may_alias=False)
    assert copy.unsafe_buffer_pointer() != original.unsafe_buffer_pointer()
    original.delete()
    put(np.zeros(5, np.int32))
    assert copy.tolist() == [0, 1, 2, 3, 4]


def test_arrays_move_between_backends():
    there = put(jnp.arange(4))
    back = jax.device_put(there, jax.devices("cpu")[0])
    assert (there.device, back.device, back.tolist()) == (braze_device(), jax.devices("cpu")[0], [0, 1, 2, 3])


def test_memory_is_released_by_deleting_and_by_dropping():
    before = bytes_in_use()
    deleted, dropped = put(np.zeros(1024, np.uint8)), put(np.zeros(2048, np.uint8))
    assert bytes_in_use() == before + 3072
    deleted.delete()
    del dropped
    assert deleted.is_deleted()
    assert bytes_in_use() == before
    statistics = braze_device().memory_stats()
    assert statistics["peak_bytes_in_use"] >= before + 3072
    assert statistics["peak_bytes_in_use"] >= statistics["largest_alloc_size"] >= 2048
    assert statistics["bytes_reserved"] >= statistics["bytes_in_use"]


def test_tokens_pass_through_programs():
    def step(x, token):
        return x + 1, jax.lax.after_all(token)

    x, token = jax.jit(lambda x: (x, jax.lax.create_token()))(put(np.int32(1)))
    x, token = jax.jit(step)(x, token)
    token.block_until_ready()
    assert x == 2
