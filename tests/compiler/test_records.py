"""Batches of tiny matrices, each of which one item takes whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, in_float64, normal, run

from braze.cost.tuning import Tuning


def rotate_and_project(rotation, points, camera):
    seen = jnp.einsum("ij,bj->bi", camera, jnp.einsum("bij,bj->bi", rotation, points))
    return seen / jnp.linalg.norm(seen, axis=-1, keepdims=True), (seen * points).sum(-1)


CHAINS = {
    "covariance": (lambda a, p: a @ p @ a.mT + p, [(131, 6, 6), (131, 6, 6)]),
    "two batch axes": (lambda a, b: jnp.tanh(a @ b) @ a, [(7, 19, 3, 5), (7, 19, 5, 3)]),
    "vmap": (jax.vmap(lambda a, x: (a @ x, jnp.trace(a @ a))), [(200, 4, 4), (200, 4)]),
    "two records an item": (lambda x, w: x @ w, [(301, 15), (15, 13)]),
    "a shared matrix": (rotate_and_project, [(150, 3, 3), (150, 3), (3, 3)]),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2e-2)])
def test_a_chain_of_tiny_products_is_one_kernel(gpu, name, dtype, tolerance):
    function, shapes = CHAINS[name]
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    executable = compiled(function, arguments, gpu.target, tuning=Tuning(fewest_records=100, small_domain=0))
    assert len(executable.thunks) == 1
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < tolerance


@pytest.mark.parametrize("count", [131, 132])
def test_items_past_the_last_record_read_within_a_shared_operand(gpu, count):
    def function(shared, a, b):
        return [(shared[:, :, None] * each.T).sum(1).T for each in (a, b)]

    arguments = [np.arange(size * 5, dtype=np.float32).reshape(size, 5) for size in (1, count, count)]
    tuning = Tuning(fewest_records=100, smallest_ragged_domain=0, small_domain=0)
    executable = compiled(function, arguments, gpu.target, tuning=tuning)
    assert any("records" in kernel.entry for kernel in executable.kernels)
    np.testing.assert_array_equal(run(executable, gpu, arguments), function(*arguments))


PARTNERS = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]], np.int32)
SIGNS = np.array([[1, -1, -1, -1], [1, 1, 1, -1], [1, -1, 1, 1], [1, 1, -1, 1]], np.float32)


def quaternion_product(p, q):
    return (SIGNS * jnp.outer(p, q)[PARTNERS[:1], PARTNERS]).sum(-1)


def rotate(q, v):
    conjugate = jnp.concatenate([q[:1], -q[1:]])
    return quaternion_product(quaternion_product(q, jnp.concatenate([jnp.zeros(1), v])), conjugate)[1:]


def rodrigues(w):
    skew = jnp.array([[0, -w[2], w[1]], [w[2], 0, -w[0]], [-w[1], w[0], 0]])
    return jnp.eye(3) + jnp.sin(jnp.linalg.norm(w)) * skew + skew @ skew


def spline(widths, x):
    knots = jnp.concatenate([jnp.zeros(1), jnp.cumsum(jax.nn.softmax(widths))])
    index = jnp.sum(jax.nn.sigmoid(x) > knots[1:-1])
    return (x - knots[index]) * knots[index + 1]


def rotate_by_neighbours(q, v):
    neighbours = jnp.argmax(v, axis=-1) * 40
    return jax.vmap(rotate)(q[neighbours], v)


def in_planes(a, v):
    moved = jnp.stack([jnp.sin(v[:, 0]) * v[:, 1], jnp.exp(v[:, 2]), v[:, 0] * v[:, 2]])
    return moved, jnp.einsum("bij,jb->bi", a, moved)


ITEMS = {
    "constant tables": (jax.vmap(rotate), [(131, 4), (131, 3)]),
    "scatters": (jax.vmap(jax.grad(lambda q, v: jnp.sum(rotate(q, v) ** 2), (0, 1))), [(131, 4), (131, 3)]),
    "concatenations": (jax.vmap(jax.vmap(rodrigues)), [(7, 19, 3)]),
    "an index from data": (jax.vmap(spline), [(150, 5), (150,)]),
    "a long record with an index from data": (
        jax.vmap(lambda a, x: (a @ a).ravel()[jnp.argmax(x)]),
        [(150, 4, 4), (150, 16)],
    ),
    "a gather from another array": (rotate_by_neighbours, [(90, 4), (260, 3)]),
    "planes": (in_planes, [(133, 3, 3), (133, 3)]),
}


def checked(function, shapes, gpu, **tuning):
    arguments = [normal(*shape) for shape in shapes]
    executable = compiled(function, arguments, gpu.target, tuning=Tuning(fewest_records=100, small_domain=0, **tuning))
    for got, wanted in zip(run(executable, gpu, arguments), in_float64(function, arguments), strict=True):
        assert error(got, wanted) < 2e-6
    return executable


@pytest.mark.parametrize("name", ITEMS)
def test_arithmetic_on_small_items_is_one_kernel(gpu, name):
    executable = checked(*ITEMS[name], gpu)
    assert len(executable.thunks) == 1
    assert not executable.kernels[0].spill_bytes


def test_a_sum_over_the_batch_stays_behind(gpu):
    def function(w, v):
        moved = jnp.einsum("bij,bj->bi", jax.vmap(rodrigues)(w), v)
        return moved, jnp.sum(jnp.sin(moved[:, 0] * v[:, 1]) + moved[:, 2] * w[:, 0] + w[:, 1])

    assert len(checked(function, [(300, 3), (300, 3)], gpu).thunks) == 2


def test_a_scatter_across_records_reads_only_its_updates(gpu):
    def function(a, b):
        first, second = a @ b @ a, b @ a @ b
        updates = sum(first[:, row] * second[:, :, row] for row in range(4))
        return jnp.zeros((70, 4)).at[jnp.arange(len(a)) ** 2 % 70].add(updates)

    assert checked(function, [(8001, 4, 4)] * 2, gpu).arena_bytes < 8001 * 16 * 4


def test_kernels_that_differ_only_in_a_table_do_not_share_code(gpu):
    def function(a, b):
        return [(x @ x)[:, table, table[::-1]] @ x for x, table in ((a, PARTNERS), (b[1:], PARTNERS[::-1]))]

    checked(lambda a, b: function(a, jnp.concatenate([b[:1], b])), [(131, 4, 4), (131, 4, 4)], gpu)


def test_inputs_take_registers_only_while_they_are_needed(gpu):
    def function(first, *others):
        for other in others:
            first = first @ other / 4
        return first

    assert len(checked(function, [(131, 4, 4)] * 16, gpu).thunks) == 1
    assert len(checked(function, [(131, 4, 4)] * 16, gpu, record_cost=300).thunks) > 1
