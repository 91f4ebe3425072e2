"""Updates cost what they change: the results are JAX's, and no plan holds a second copy of the large array."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, imported, run, shaped
from graphs import assert_identical, numbers
from jax import lax

from braze.compiler import Options
from braze.compiler.optimiser import optimise
from braze.cost.tuning import Tuning
from braze.ir import ops
from braze.passes import simplify
from braze.runtime.executable.thunks import CopyThunk, leaves, sequences
from braze.runtime.target import H100

ROWS, WIDTH = 40, 130


def looped(step):
    return lambda rows: lax.fori_loop(1, ROWS, step, rows)


def guarded(i, rows):
    return jnp.where(rows[i - 1, 0] < 2, rows.at[i].set(1 - rows[i - 1]), rows)


def guarded_by_column(i, rows):
    return jnp.where(rows[i - 1] < 0, rows, rows.at[i].add(rows[i - 1]).at[i // 2, 3].set(7))


def three_ways(i, rows):
    choice = rows[i - 1, :, None] % 3
    ways = [lambda c: c.at[i].set(5), lambda c: c, lambda c: c.at[i - 1].add(1)]
    return jax.vmap(lambda k, column: lax.switch(k[0], ways, column), (0, 1), 1)(choice, rows)


def colliding(i, rows):
    return jnp.where(rows[i, 1] > 0, rows.at[rows[i, :5] % ROWS].add(1), rows)


def sparse_sums(i, rows):
    zeros = jnp.zeros_like(rows)
    return zeros.at[i // 2].set(rows[i]) + rows - zeros.at[i - 1].add(2)


def pushes(stacks):
    def push(state):
        stack, count = state
        return stack.at[count].set(count), count + 1

    return jax.vmap(lambda stack: lax.while_loop(lambda s: s[1] < 3 * s[0][-1], push, (stack, 0))[0])(stacks)


def history_gradient(rows):
    def step(history, i):
        return history.at[i].set(history[i - 1] - history[i // 2] * rows[i]), None

    return jax.grad(lambda first: lax.scan(step, first, jnp.arange(1, 8))[0].sum())(rows)


PROGRAMS = {
    "a guard on one element": (looped(guarded), np.float32),
    "a guard for each column": (looped(guarded_by_column), np.int32),
    "a guard on colliding updates": (looped(colliding), np.int32),
    "sparse sums": (looped(sparse_sums), np.int32),
    "a mapped while loop": (pushes, np.int32),
    "the gradient of a history": (history_gradient, np.float32),
}


def whole_passes_in_loops(function, array):
    graph = optimise(imported(function, [array]), H100, Options())
    bodies = [node.op.body for node in graph.all_nodes() if isinstance(node.op, ops.While)]
    assert bodies
    nodes = [node for body in bodies for node in body.all_nodes() if isinstance(node.op, ops.Elementwise | ops.Gather)]
    return [node for node in nodes if node.results[0].type.size >= array.size // 2]


def check(device, function, *arrays):
    found = run(compiled(function, arrays, device.target), device, arrays)
    for got, wanted in zip(found, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_iteration_touches_only_what_it_changes(name, device):
    function, dtype = PROGRAMS[name]
    check(device, function, array := numbers(ROWS, WIDTH, dtype=dtype))
    assert not whole_passes_in_loops(function, array)


def test_a_mapped_switch_between_updates(device):
    check(device, looped(three_ways), numbers(ROWS, WIDTH, dtype=np.int32))


def test_an_update_that_is_also_read_keeps_its_value(device):
    def function(rows, i):
        updated = rows.at[i].set(9)
        return jnp.where(i > 5, updated, rows), updated.sum(0)

    check(device, function, numbers(ROWS, WIDTH), np.int32(3))


def test_without_rewrites_adding_zeros_makes_negative_zeros_positive(device):
    function = looped(lambda i, rows: rows + jnp.zeros_like(rows).at[i // 2].set(1))
    array = np.full((ROWS, WIDTH), -0.0, np.float32)
    (found,) = run(compiled(function, [array], device.target, algorithm_rewrites=False), device, [array])
    assert found[0, 0] == 1 and not np.signbit(found).any()


def decode(cache, x, at):
    def layer(x, rows):
        rows = lax.dynamic_update_slice(rows, x[None], (at, 0))
        return (x + rows.sum(0)) % 7, rows

    return lax.scan(layer, x, cache, reverse=True)


def decode_in_the_carry(cache, x, at):
    def layer(index, state):
        cache, x = state
        rows = cache[index].at[at].add(x + cache[index][0]).at[1, 2].set(3)
        return cache.at[index].set(rows), (x + rows.sum(0)) % 7

    return lax.fori_loop(0, len(cache), layer, (cache, x))


def decode_reading_the_old_rows(cache, x, at):
    def layer(x, old):
        rows = old.at[at].set(x)
        return (x + (rows * old).sum(0)) % 7, rows

    return lax.scan(layer, x, cache)


@pytest.mark.parametrize("function", [decode, decode_in_the_carry, decode_reading_the_old_rows])
@pytest.mark.parametrize("at", [5, 1000])
def test_a_cache_is_updated_layer_by_layer(function, at, device):
    check(device, function, numbers(5, ROWS, WIDTH), numbers(WIDTH), np.int32(at))


def test_no_layer_of_a_scanned_cache_is_copied():
    arrays = numbers(5, 400, WIDTH), numbers(WIDTH), np.int32(0)
    assert compiled(decode, arrays, H100).arena_bytes < arrays[0][0].nbytes


COUNT = 300
LEFT_OUT = {
    "itself": lambda x, i: x.at[i].set(0).sum(),
    "its mirror image": lambda x, i: x.at[COUNT - 1 - i].set(-9).max(),
    "its neighbour": lambda x, i: x.at[(i + 1) % COUNT].mul(3).sum(),
    "one that the data names": lambda x, i: jnp.abs(x.at[x[i].astype(int)].add(1)).sum(),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_an_update_of_a_broadcast_that_is_reduced_is_never_stored(name, device):
    def function(x):
        return jax.vmap(LEFT_OUT[name], (None, 0))(x, jnp.arange(COUNT))

    check(device, function, x := numbers(COUNT))
    assert compiled(function, [x], device.target).arena_bytes < COUNT * COUNT


def test_the_nearest_other_point_stores_no_distances(device):
    def function(x):
        return jnp.abs(x[:, None] - x).at[jnp.diag_indices(len(x))].set(jnp.inf).min(1)

    executable = compiled(function, [x := numbers(700) * 1000 + np.arange(700, dtype=np.float32)], device.target)
    assert_identical(run(executable, device, [x]), [np.asarray(function(x))])
    assert executable.arena_bytes < x.size**2


@pytest.mark.parametrize(
    ("left", "right"), [((1, 50, 30), (70, 30, 2)), ((70, 3, 30), (1, 30, 50)), ((1, 4, 5), (1, 5, 6))]
)
def test_a_matrix_that_a_batch_shares_makes_one_product(left, right, device):
    def function(a, b):
        return lax.batch_matmul(*(jnp.broadcast_to(side, (70, *side.shape[1:])) for side in (a, b)))

    check(device, function, *(arrays := [numbers(*left), numbers(*right)]))
    products = [node for node in simplify(imported(function, arrays)).nodes if isinstance(node.op, ops.Dot)]
    assert [node.results[0].shape[0] for node in products] == [1]


def compacted(rows):
    """Keeps the first positive elements of each row, and their places. The others are sent to the end."""
    index = jnp.where(rows > 0, jnp.cumsum(rows > 0, -1) - 1, rows.shape[-1] - 1)
    packed = jnp.vectorize(lambda at, row: jnp.full_like(row, -1).at[at].set(row), signature="(n),(n)->(n)")
    return jnp.stack([packed(index, rows), packed(index, lax.broadcasted_iota(int, rows.shape, rows.ndim - 1))])[
        ..., :50
    ]


@pytest.mark.parametrize("shape", [(40_000,), (130, 300)])
def test_a_compaction_writes_only_the_part_that_is_kept(shape, device):
    check(device, compacted, rows := numbers(*shape, dtype=np.int32))
    graph = optimise(imported(compacted, [rows]), H100, Options())
    assert [node.results[0].shape[-1] for node in graph.nodes if isinstance(node.op, ops.Scatter)] == [50, 50]


@pytest.mark.parametrize(("channels", "segments", "count"), [((3,), 300, 70_000), ((2, 70), 500, 2100)])
@pytest.mark.parametrize("reduction", [jax.ops.segment_sum, jax.ops.segment_max])
def test_each_block_bins_one_slice_of_a_batch_of_segments(reduction, channels, segments, count, gpu):
    function = jnp.vectorize(lambda x, ids: reduction(x, ids, segments), signature="(n),(n)->(s)")
    arrays = numbers(*channels, count), np.random.default_rng(0).integers(-2, segments + 2, count, np.int32)
    target = replace(gpu.target, max_scratch_bytes=3000, cores=4)
    executable = replace(compiled(function, arrays, target), target=gpu.target)
    np.testing.assert_array_equal(run(executable, gpu, arrays)[0], function(*arrays))
    assert max(thunk.spec.scratch_bytes for thunk in executable.thunks) >= 4 * segments


def test_the_gradient_of_a_long_history_runs_in_loop_kernels():
    """Its indices are the same for every column, and are computed again instead of being stacked."""

    def loss(first):
        def step(history, i):
            return history.at[i].set(jnp.sin(history[i // 3])), None

        return lax.scan(step, jnp.zeros((3000, 2048)).at[0].set(first), jnp.arange(1, 3000))[0].sum()

    executable = compiled(jax.grad(loss), [numbers(2048)], H100)
    assert not any(sequences(thunk) for thunk in executable.thunks)


def test_the_gradient_of_a_history_copies_no_history_between_kernels(device):
    def loss(first, gain):
        def step(history, i):
            return history.at[i].set(history[i - 1] - gain * history[i // 2]), None

        return lax.scan(step, jnp.zeros((40, 512)).at[0].set(first), jnp.arange(1, 40))[0].sum()

    function, arguments = jax.grad(loss, (0, 1)), (numbers(512), numbers(512, seed=1) % 2)
    executable = compiled(function, arguments, device.target, tuning=Tuning(loop_scope="graph"))
    copies = [thunk for thunk in leaves(executable.thunks) if isinstance(thunk, CopyThunk)]
    assert all(thunk.source.size < 40 * 512 for thunk in copies)
    for got, wanted in zip(run(executable, device, arguments), function(*arguments)):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("run_length", [3, 37, 500, 9000])
@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [(jax.ops.segment_sum, np.float32), (jax.ops.segment_sum, np.int16), (jax.ops.segment_min, jnp.bfloat16)],
)
def test_a_warp_merges_runs_of_equal_indices(reduction, dtype, run_length, gpu):
    ids = np.arange(20_001, dtype=np.int32) // run_length
    ids[::41], ids[5::300] = -1, 2
    check(gpu, lambda x, ids: reduction(x, ids, 70_000), numbers(len(ids), dtype=dtype), ids)


SCATTERED_WHERE_MADE = {
    "nonzero": lambda x: jnp.nonzero(x > 3, size=900)[0],
    "a compaction": lambda x: jnp.zeros(900).at[jnp.where(x > 2, jnp.cumsum(x > 2) - 1, 900)].set(x),
    "two compactions": lambda x: compacted(x.astype(int)),
}


@pytest.mark.parametrize("length", [3001, 70_001])
@pytest.mark.parametrize("name", SCATTERED_WHERE_MADE)
def test_a_scan_scatters_its_results_itself(name, length, gpu):
    check(gpu, function := SCATTERED_WHERE_MADE[name], x := numbers(length))
    kernels = [thunk.spec.name for thunk in compiled(function, [x], gpu.target).thunks if hasattr(thunk, "spec")]
    assert not [name for name in kernels if name.startswith("braze_scatter")]


TABLE = np.array([[0, 2, 2], [3, 9, 2]])
THROUGH_TABLES = {
    "add": lambda x, u: jnp.zeros_like(x).at[:, TABLE].add(u),
    "maximum of a base": lambda x, u: x.at[:, TABLE].max(u),
    "set": lambda x, u: x.at[:, np.array([3, 0, 1])].set(u[:, 0]),
    "the batch last": lambda x, u: x.T.at[TABLE].add(u.transpose(1, 2, 0)),
    "two tables": lambda x, u: x.reshape(-1, 2, 2).at[:, TABLE % 2, TABLE // 2 % 2].add(u),
}


@pytest.mark.parametrize("name", THROUGH_TABLES)
def test_a_scatter_through_a_constant_table_becomes_gathers(device, name):
    function, arguments = THROUGH_TABLES[name], [numbers(300, 4), numbers(300, 2, 3)]
    graph = optimise(imported(function, arguments), H100, Options())
    assert not any(isinstance(node.op, ops.Scatter) for node in graph.nodes)
    np.testing.assert_array_equal(
        *run(compiled(function, arguments, device.target), device, arguments), jax.jit(function)(*arguments)
    )


def test_a_basis_that_gains_columns_is_carried_transposed(device):
    def step(k, basis):
        column = jnp.roll(basis[..., k - 1], 1) + basis.sum(-1) % 3
        return basis.at[..., k].set(column).at[..., k // 2].add(1)

    def function(basis):
        return lax.fori_loop(1, 5, step, basis)

    arguments = [numbers(2, 1 << 13, 5, dtype=np.int32)]
    (loop,) = (
        node
        for node in optimise(imported(function, arguments), H100, Options()).nodes
        if node.op.graphs and isinstance(node.op, ops.While)
    )
    assert (5, 2, 1 << 13) in [result.shape for result in loop.results]
    np.testing.assert_array_equal(
        *run(compiled(function, arguments, device.target), device, arguments), function(*map(jnp.asarray, arguments))
    )


def test_a_huge_basis_is_not_copied_to_transpose_it():
    def function(basis):
        return lax.fori_loop(1, 64, lambda k, basis: basis.at[:, k].set(jnp.sin(basis[:, k - 1])), basis)

    assert compiled(function, [shaped(1 << 22, 64)], H100).arena_bytes < 256 << 20
