"""Reductions that a cluster of groups finishes or that each group repeats, and scatters that add whole vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, run

from braze.cost.machine import Machine
from braze.cost.tuning import Tuning

# Small clusters, so that `sim` is quick.
EAGER = Tuning(Machine(cluster_us=-1.0), cluster_threads=32, cluster_registers=16)

CLUSTERED = {
    "softmax": (jax.nn.softmax, [(3, 2501)]),
    "skewed rows": (jax.nn.log_softmax, [(9, 2053)]),
    "two results": (lambda x: (x.argmax(-1), x.sum(-1)), [(2, 9000)]),
    "long loop": (lambda x: x / x.sum(), [(60_001,)]),
}


@pytest.mark.parametrize("name", CLUSTERED)
def test_a_cluster_finishes_its_reductions(gpu, name):
    function, shapes = CLUSTERED[name]
    rng = np.random.default_rng(0)
    arguments = [rng.uniform(-0.1, 0.2, shape).astype(np.float32) for shape in shapes]
    executable = compiled(function, arguments, gpu.target, tuning=EAGER)
    assert all(thunk.spec.work.is_clustered for thunk in executable.thunks)
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < 1e-5


@pytest.mark.parametrize("rows", [1, 3])
def test_each_group_computes_a_prologue(gpu, rows):
    def function(x, first, second):
        normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))
        return x + normed @ first, normed @ second

    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((rows, 200), (200, 200), (200, 72))]
    executable = compiled(function, arguments, gpu.target)
    assert len(executable.thunks) == 2
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < 1e-6


@pytest.mark.parametrize(("heads", "queries", "keys"), [(8, 4, 1024), (6, 3, 700)])
def test_a_group_computes_only_its_slice_of_a_prologue(gpu, heads, queries, keys):
    def function(scores, values):
        return jax.nn.softmax(scores) @ values

    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape, np.float32) for shape in ((heads, queries, keys), (heads, keys, 64))]
    executable = compiled(function, arguments, gpu.target, generate_products=True)
    assert len(executable.thunks) == 1
    assert error(run(executable, gpu, arguments)[0], in_float64(function, arguments)[0]) < 1e-6


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("width", [2, 6, 24, 64])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_rows_are_scattered_as_vectors(gpu, dtype, width, is_sorted):
    rng = np.random.default_rng(width)
    rows = rng.integers(-3, 4, (3000, width)).astype(dtype)
    segments = rng.integers(-2, 505, 3000, dtype=np.int32)
    arguments = [rows, np.sort(segments) if is_sorted else segments]

    def function(rows, segments):
        return jax.ops.segment_sum(rows, segments, 500)

    executable = compiled(function, arguments, gpu.target, tuning=Tuning(busy_threads=1))
    np.testing.assert_array_equal(run(executable, gpu, arguments)[0], in_float64(function, arguments)[0])
