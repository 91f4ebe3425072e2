"""Pallas kernels: interpreted on the CPU, and compiled by Triton or Mosaic for a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from pjrt_support import jax_device, output_of, put

import braze
from braze.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
X = np.arange(512, dtype=np.float32).reshape(4, 128)


def skip_without_triton(device):
    if device.target.device == "cuda":
        pytest.importorskip("triton")
    return pytest.importorskip("jax.experimental.pallas.triton")


def add_rows(x, y, **options):
    def kernel(x, y, out):
        out[...] = x[...] * pallas.program_id(0) + y[...]

    row = pallas.BlockSpec((1, 128), lambda i: (i, 0))
    return pallas.pallas_call(kernel, x, grid=(4,), in_specs=[row, row], out_specs=row, **options)(x, y)


@pytest.mark.parametrize("aliases", [{}, {1: 0}])
def test_a_triton_kernel_in_a_loop(device, aliases):
    kernel = partial(
        add_rows, compiler_params=skip_without_triton(device).CompilerParams(), input_output_aliases=aliases
    )
    program = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: kernel(x, y) + 1, x))
    with jax.default_device(jax_device(device)):  # which Pallas asks for its compute capability
        result = program(X)
    np.testing.assert_array_equal(result, X + 3 * (X * np.arange(4)[:, None] + 1))


def test_a_kernel_that_asks_to_be_interpreted(device):
    result = jax.jit(partial(add_rows, interpret=True))(*jax.device_put((X, X), jax_device(device)))
    np.testing.assert_array_equal(result, X * np.arange(1, 5)[:, None])


@pytest.fixture
def mosaic(device):
    if device.target.device == "cuda":
        pytest.importorskip("jax_cuda13_plugin")
    return pytest.importorskip("jax.experimental.pallas.mosaic_gpu")


def test_a_mosaic_kernel(device, mosaic):
    def double(x, out):
        out[...] = 2 * x[...]

    kernel = mosaic.kernel(double, out_type=jax.typeof(X))
    result = jax.jit(lambda x: kernel(kernel(x + 1)) - 1)(jax.device_put(X, jax_device(device)))
    np.testing.assert_array_equal(result, 4 * X + 3)


def test_a_mosaic_kernel_with_asynchronous_copies_needs_a_gpu(device, mosaic):
    def negate(x, out, shared, barrier):
        mosaic.copy_gmem_to_smem(x, shared, barrier)
        mosaic.barrier_wait(barrier)
        out[...] = -shared[...]

    scratch = [mosaic.SMEM(X.shape, jnp.float32), mosaic.Barrier()]
    kernel = mosaic.kernel(negate, out_type=jax.typeof(X), scratch_types=scratch)
    program, x = jax.jit(lambda x: kernel(kernel(x + 1) * 2)), jax.device_put(X, jax_device(device))
    if device.target.device != "cuda":
        with pytest.raises(UnsupportedError, match="on a device other than cuda: Pallas cannot"):
            program(x)
        return
    results = [program(x + step) for step in range(8)]  # each at new addresses, which its tensor maps must follow
    np.testing.assert_array_equal(results, [2 * (X + step + 1) for step in range(8)])


@pytest.mark.gpu
def test_a_saved_mosaic_kernel_runs_without_jax(tmp_path):
    pytest.importorskip("jax_cuda13_plugin")
    mosaic = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")

    def exponential(x, out):
        out[...] = jnp.exp(x[...])  # which needs libdevice

    lowered = jax.jit(mosaic.kernel(exponential, out_type=jax.typeof(X))).lower(put(X))
    braze.compile(lowered.as_text(), "cuda").save(path := tmp_path / "kernel.braze")
    script = f"""
        import sys, braze, numpy as np
        print(braze.load({str(path)!r})(np.ones({X.shape}, "f"))[0].mean().round(3), "jax" in sys.modules)
    """
    assert output_of(script, MOSAIC_GPU_RUNTIME_LIB_PATH=None) == ["2.718 False"]
