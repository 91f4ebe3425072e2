"""Small programs, which one kernel serves at every shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import run
from fuzz.forced_plans import module_of
from fuzz.programs import assert_matches, random_program
from jax import lax

from braze.compiler import Options, compile_cached
from braze.compiler.kernel_cache import kernels_for
from braze.compiler.small import compile_small
from braze.ir.evaluate import evaluate
from braze.ir.graph import Graph
from braze.runtime.cache.store import Store
from braze.runtime.target import H100

SHAPES = [(9, 11), (41, 67), (10, 601)]
"""Their rows and columns are reduced by part of a warp, by a warp and by a group."""

SHARED = {
    "elementwise": lambda x: jnp.tanh(x) * x + 0.25,
    "narrow": lambda x: x.astype(jnp.bfloat16) * 3,
    "boolean": lambda x: (x > 0) & (x < 1),
    "broadcast": lambda x: x - x[0] * x[:, :1],
    "transpose": lambda x: x.T,
    "slice": lambda x: x[1:, 2::2],
    "reverse": lambda x: x[::-1, 1:],
    "iota": lambda x: jnp.tril(x),
    "concatenate": lambda x: jnp.concatenate([x, x[:, :2] * 2, -x], 1),
    "dynamic slice": lambda x: lax.dynamic_slice(x, (x[0, 0].astype(int) * 7, x[1, 1].astype(int)), (2, 3)),
    "gather": lambda x: jnp.take(x.ravel(), (x * 40).astype(int), mode="clip"),
    "two results": lambda x: jnp.modf(x),
    "sum": jnp.sum,
    "row means": lambda x: x.mean(1, keepdims=True),
    "column maxima": lambda x: x.max(0),
    "argmin": lambda x: x.argmin(1),
    "any": lambda x: (x > 2).any(0),
}
OTHERS = {
    "middle axis": (lambda x: x.sum((0, 2)), (3, 4, 5, 6), True),
    "scalar": (lambda x: x * 3 - 1, (), True),
    "one row": (lambda x: x.sum(1), (1, 9), True),
    "complex": (lambda x: lax.complex(x, -x) * 2j, (4, 3), True),
    "padding": (lambda x: lax.pad(x, 7.0, [(1, 2, 1), (-1, 3, 0)]), (4, 5), None),
    "softmax": (jax.nn.softmax, (4, 5), False),
    "centred": (lambda x: x - x.sum(), (4, 5), False),
    "totals in another order": (lambda x: x.sum(1) + x.sum(1)[::-1], (4, 5), False),
    "table": (lambda x: x + np.arange(5.0) ** 2, (5,), False),
    "long sum": (jnp.sum, (20_000,), False),
    "empty": (lambda x: x.sum(1), (3, 0), False),
}


def compiled(function, x, target, **options):
    return compile_cached(jax.jit(function, keep_unused=True, **options).lower(x).as_text(), target)


def is_generic(executable):
    return any("generic" in kernel.entry for kernel in executable.kernels)


def check(function, shape, device):
    x = np.asarray(np.random.default_rng(len(shape)).standard_normal(shape), np.float32)
    executable = compiled(function, x, device.target)
    for got, wanted in zip(run(executable, device, [x]), jax.tree.leaves(function(jnp.asarray(x))), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got.astype(complex), np.asarray(wanted).astype(complex), rtol=1e-5, atol=1e-4)
    return executable


@pytest.mark.parametrize("name", SHARED)
def test_one_kernel_serves_every_shape(gpu, name):
    first, *others = (check(jax.jit(SHARED[name]), shape, gpu) for shape in SHAPES)
    assert is_generic(first) and all(other.kernels == first.kernels for other in others)


@pytest.mark.parametrize("name", OTHERS)
def test_other_small_programs(gpu, name):
    function, shape, generic = OTHERS[name]
    assert generic in (None, is_generic(check(jax.jit(function), shape, gpu)))


def test_wide_constants_keep_their_bits(gpu):
    with jax.enable_x64():
        x = np.arange(3, dtype=np.uint64)
        executable = compiled(lambda x: (x ^ np.uint64(2**64 - 5), x * -0.1), x, gpu.target)
    got = run(executable, gpu, [x])
    assert is_generic(executable)
    assert [each.tobytes() for each in got] == [(x ^ np.uint64(2**64 - 5)).tobytes(), (x * -0.1).tobytes()]


def test_large_and_donated_arrays_are_planned():
    assert not is_generic(compiled(jnp.negative, jax.ShapeDtypeStruct((1 << 20,), np.float32), H100))
    assert not is_generic(compiled(jnp.transpose, np.ones((4, 4), np.float32), H100, donate_argnums=0))


def check_random_values(device, seed):
    """Each value of a random program, as a program of its own. Gives how many of them were generic."""
    graph, arrays = random_program(seed)
    kernels, count = kernels_for(Store.from_environment(), device.target), 0
    for node in graph.nodes[len(arrays) :: 2]:
        part = Graph(graph.parameters, node.results)
        if executable := compile_small(module_of(part), device.target, Options(), kernels):
            wanted = evaluate(part, arrays)
            assert_matches(run(executable, device, arrays), wanted)
            count += 1
    return count


def test_random_programs(gpu):
    assert sum(check_random_values(gpu, seed) for seed in range(4)) > 10
