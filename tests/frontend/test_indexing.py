"""Gathers, scatters and dynamic slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import check, check_text, lowered, nodes, program, run, sample
from jax import lax

from braze.ir import ops

X = sample((5, 6))


def spelled(shape, element):
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def random_access(seed):
    """A gather and the scatter with the same dimension numbers, with some starts out of bounds."""
    rng = np.random.default_rng(seed)
    operand = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    roles = rng.choice(["window", "collapsed", "batching"], len(operand))
    windows, collapsed, batching = (
        np.flatnonzero(roles == role).tolist() for role in ("window", "collapsed", "batching")
    )
    sizes = [int(rng.integers(1, extent + 1)) if axis in windows else 1 for axis, extent in enumerate(operand)]
    indexed = [int(axis) for axis in rng.permutation(windows + collapsed) if rng.random() < 0.8]

    extents = [operand[axis] for axis in batching] + rng.integers(1, 4, rng.integers(0, 3)).tolist()
    order = rng.permutation(len(extents)).tolist()
    batch = [extents[each] for each in order]
    is_implicit = len(indexed) == 1 and rng.random() < 0.5
    vector_axis = len(batch) if is_implicit else int(rng.integers(len(batch) + 1))
    index_shape = batch if is_implicit else [*batch[:vector_axis], len(indexed), *batch[vector_axis:]]
    along = [order.index(each) + (order.index(each) >= vector_axis) for each in range(len(batching))]

    offsets = sorted(rng.permutation(len(batch) + len(windows))[: len(windows)].tolist())
    shape = list(batch)
    for offset, axis in zip(offsets, windows):
        shape.insert(offset, sizes[axis])
    element, dtype = [("i32", np.int32), ("i64", np.int64), ("ui32", np.uint32), ("i8", np.int8)][seed % 4]
    indices = np.asarray(rng.integers(-1 if element[0] == "i" else 0, 4, index_shape), dtype)

    whole, part, index = spelled(operand, "f32"), spelled(shape, "f32"), spelled(index_shape, element)
    body = f"""%g = "stablehlo.gather"(%x, %i) {{slice_sizes = array<i64: {str(sizes)[1:-1]}>,
          dimension_numbers = #stablehlo.gather<offset_dims = {offsets}, collapsed_slice_dims = {collapsed},
            operand_batching_dims = {batching}, start_indices_batching_dims = {along}, start_index_map = {indexed},
            index_vector_dim = {vector_axis}>}} : ({whole}, {index}) -> {part}
        %s = "stablehlo.scatter"(%x, %i, %u) ({{
          ^bb0(%a: tensor<f32>, %b: tensor<f32>):
            %c = stablehlo.add %a, %b : tensor<f32>
            stablehlo.return %c : tensor<f32>
          }}) {{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {offsets},
            inserted_window_dims = {collapsed}, input_batching_dims = {batching},
            scatter_indices_batching_dims = {along}, scatter_dims_to_operand_dims = {indexed},
            index_vector_dim = {vector_axis}>}} : ({whole}, {index}, {part}) -> {whole}"""
    text = program(f"%x: {whole}, %i: {index}, %u: {part}", body, f"%g, %s : {part}, {whole}")
    return text, sample(operand), indices, sample(shape, seed=1)


@pytest.mark.parametrize("seed", range(32))
def test_random_dimension_numbers(seed):
    check_text(*random_access(seed))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int64, np.uint64])
def test_extreme_indices_are_clamped_or_dropped(dtype):
    def function(x, index):
        taken = lax.gather(x, index, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 6), mode="clip")
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return taken, lax.scatter(x, index, jnp.zeros((2, 6), x.dtype), numbers, mode="promise_in_bounds")

    index = np.array([[np.iinfo(dtype).max - 1], [2]], dtype)
    taken, cleared = run(lowered(function, X, index), X, index)
    np.testing.assert_array_equal(taken, X[[4, 2]])
    np.testing.assert_array_equal(cleared, X * (np.arange(5) != 2)[:, None])


@pytest.mark.parametrize("start", [-9, 1, 9])
def test_dynamic_slices(start):
    def function(x, i):
        corners = (i, i), (np.int32(start), i), (np.int32(start), np.int32(1))
        sliced = [lax.dynamic_slice(x, corner, (2, 3)) for corner in corners]
        return sliced, [lax.dynamic_update_slice(x, -x[:rows, :3], each) for each in corners for rows in (0, 2, 5)]

    check(function, X, np.int32(start))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_indices_known_when_compiling(mode):
    def function(x):
        rows = jnp.arange(4)
        choices = rows, rows * 2, rows - 2, 3 - rows, rows // 2, np.array([4, 0, 0, 7]), (rows * 100).astype(np.int8)
        return [(x.at[each, rows].get(mode=mode), x.at[each, :2].add(1, mode=mode)) for each in choices]

    check(function, X)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, labels: x.at[jnp.arange(5), labels].add(1),
        jax.vmap(lambda row, label: row.at[label].add(1)),
        jax.grad(lambda x, labels: jnp.take_along_axis(x, labels[:, None], 1).sum()),
    ],
)
def test_one_index_for_each_row_is_one_start_and_unique(update):
    labels = np.int32([0, 5, -1, 2, 2])
    check(update, X, labels)
    (scatter,) = nodes(lowered(update, X, labels), ops.Scatter)
    assert scatter.op.unique and scatter.op.map.starts == (6,)


def test_colliding_and_overlapping_windows_are_not_unique():
    def overlapping(x):
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter_add(x[0], jnp.arange(3)[:, None], x[:3, :2], numbers)

    for function in (overlapping, lambda x: x.at[x[0].astype(int)].add(1)):
        check(function, X)
        assert not nodes(lowered(function, X), ops.Scatter)[0].op.unique


def test_starts_vary_only_along_the_batch():
    (gather,) = nodes(lowered(lambda x, rows: x[rows], X, np.int32([1, 2, 3])), ops.Gather)
    assert gather.operands[1].op.map.footprint == 3


def test_setting_needs_no_combiner():
    (scatter,) = nodes(lowered(lambda x, rows: x.at[rows].set(0), X, np.int32([1, 2])), ops.Scatter)
    assert scatter.op.combiner is None


@pytest.mark.parametrize("starts", [[-1, 1, 4], [4, 4, 4]])
def test_a_scatter_drops_a_window_that_is_partly_outside(starts, device):
    def add(x, starts):
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        return lax.scatter_add(x, starts[:, None], jnp.ones((3, 3), x.dtype), numbers, mode="drop")

    arguments = np.zeros(6, np.float32), np.int32(starts)
    wanted = [0, 1, 1, 1, 0, 0] if 1 in starts else [0] * 6
    for source in lowered(add, *arguments), lowered(lambda x, _: add(x, arguments[1]), *arguments):
        assert run(source, *arguments, device=device)[0].tolist() == jax.jit(add)(*arguments).tolist() == wanted
