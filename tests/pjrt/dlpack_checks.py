"""Checks of DLPack, for a process whose default JAX backend is Braze. `library` is NumPy, CuPy or PyTorch."""

import gc
import importlib
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def numbers(library, count, dtype="float32"):
    """An array on the GPU, if Braze is."""
    if library.__name__ == "torch":
        return library.arange(count, device="cuda" if on_gpu() else "cpu").to(getattr(library, dtype))
    return library.arange(count).astype(dtype)


def on_gpu():
    return "cuda" in jax.devices()[0].client.platform_version


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr if on_gpu() else array.ctypes.data


def eventually(condition):
    for _ in range(500):
        gc.collect()
        if condition():
            return True
        time.sleep(0.01)
    return False


def slowly(x):
    """Adds 3000, and takes long enough for another stream to overtake it."""
    return jax.lax.fori_loop(0, 3000, lambda _, x: jnp.roll(x, 1) + 1, x)


def check_a_pinned_array_stays_on_the_host(library):
    if not on_gpu():
        return
    pinned = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    ours = jax.device_put(slowly(jnp.zeros(4096)), pinned)
    np.testing.assert_array_equal(np.from_dlpack(ours), 3000)
    for copy in (None, True):
        again = jax.dlpack.from_dlpack(ours, copy=copy)
        assert again.sharding.memory_kind == "pinned_host"
        assert (again.unsafe_buffer_pointer() == ours.unsafe_buffer_pointer()) == (not copy)
        np.testing.assert_array_equal(again, 3000)


def check_an_import_is_shared_and_never_donated(library):
    theirs = numbers(library, 4096)
    ours = jax.dlpack.from_dlpack(theirs)
    assert ours.device == jax.devices()[0] and ours.unsafe_buffer_pointer() == address(theirs)
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(ours).tolist() == list(range(1, 4097))
    assert theirs.tolist() == list(range(4096))


def check_an_import_keeps_its_owner_alive_and_then_lets_go(library):
    theirs = numbers(library, 64)
    ours, owner = jnp.from_dlpack(theirs), weakref.ref(theirs)
    del theirs
    _reuse = [numbers(library, 64) * 0 for _ in range(4)]
    assert ours.tolist() == list(range(64))
    del ours
    assert eventually(lambda: owner() is None)


def check_views_are_copied(library):
    theirs = numbers(library, 24, "int32")
    views = [theirs[1:], theirs[::3], theirs.reshape(4, 6).T, theirs.reshape(4, 6)[1:, 2:5], theirs[:0], theirs[5]]
    views = views if library.__name__ == "torch" else [*views[:-1], theirs[5:6].reshape(())]
    if library is np:
        views.append(theirs[::-2])
    for view in views:
        assert jnp.from_dlpack(view).tolist() == view.tolist()
    with pytest.raises(ValueError, match="copy=False"):
        jnp.from_dlpack(views[0], copy=False)
    copy = jnp.from_dlpack(theirs, copy=True)
    theirs += 1
    assert copy.tolist() == list(range(24))


def check_types_go_both_ways(library):
    names = ["bool", "uint8", "int16", "float16", "complex64", "float64", "complex128"]
    with jax.enable_x64():
        for name in names + ["bfloat16"] * (library.__name__ == "torch"):
            theirs = numbers(library, 5, name)
            ours = jnp.from_dlpack(theirs)
            back = library.from_dlpack(ours)
            assert ours.dtype.name == name and back.dtype == theirs.dtype
            assert ours.tolist() == back.tolist() == theirs.tolist()
    assert jnp.from_dlpack(numbers(library, 5, "int64")).dtype == np.int32
    with pytest.raises(BufferError, match="int4"):
        jax.device_put(np.zeros(2, jnp.int4)).__dlpack__()


def check_an_export_is_finished_shared_and_outlives_its_array(library):
    def in_use():
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    size = 1 << 18 if on_gpu() else 64
    ours = jax.jit(slowly)(np.zeros(size, np.float32))
    theirs = library.from_dlpack(ours)
    assert address(theirs) == ours.unsafe_buffer_pointer() and float(theirs.min()) == 3000
    jax.jit(jnp.negative, donate_argnums=0)(ours).block_until_ready()
    jnp.zeros(size).block_until_ready()
    assert ours.is_deleted() and float(theirs.min()) == 3000
    gc.collect()
    held = in_use()
    del theirs
    assert eventually(lambda: in_use() <= held - 4 * size)


def check_a_failed_array_is_not_exported(library):
    failed = jax.jit(lambda x: jax.lax.cond(x, lambda: jax.pure_callback(lambda: [][0], x), lambda: x))(np.True_)
    with pytest.raises(Exception, match="IndexError"):
        library.from_dlpack(failed)


def check_side_streams_and_the_array_interface(library):
    if not on_gpu():
        assert not hasattr(jnp.zeros(1), "__cuda_array_interface__")
        return
    stream = (
        library.cuda.stream(library.cuda.Stream())
        if library.__name__ == "torch"
        else library.cuda.Stream(non_blocking=True)
    )
    start, total = np.zeros(1 << 18, np.float32), jax.jit(jnp.min)
    total(start)
    with stream:
        theirs = library.from_dlpack(jax.jit(slowly)(start)) + 0
        large = numbers(library, 1 << 26)
        for _ in range(50):
            large += 1
            theirs += 1
        assert total(jnp.from_dlpack(theirs)) == 3050
    ours = jax.jit(slowly)(start)
    theirs = library.asarray(ours) if library.__name__ == "cupy" else library.as_tensor(ours, device="cuda")
    assert address(theirs) == ours.unsafe_buffer_pointer() and float(theirs.min()) == 3000
    assert jnp.asarray(numbers(library, 6)[::2]).tolist() == [0, 2, 4]
    assert jax.devices("gpu") == jax.devices()


def run_all(name):
    library = importlib.import_module(name)
    first = library.arange(4, device="cpu") if name == "torch" else library.arange(4)
    # This is the process's first use of JAX. With a GPU, an array in main memory goes to the CPU backend.
    assert ("Braze" in repr(jnp.from_dlpack(first).device)) != (on_gpu() and name == "torch")
    for label, check in list(globals().items()):
        if label.startswith("check_"):
            check(library)
            print(label)
