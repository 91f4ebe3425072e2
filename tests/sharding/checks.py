"""Sharded programs on four devices. `test_programs.py` runs this file in a process that has them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz import sharded as fuzzer
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.backend import get_backend, get_compile_options
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import braze

ROWS, BOTH, ALL = P("x"), P("x", "y"), P(("x", "y"))


def numbers(*shape):
    """Small whole ones, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def mesh(kind=AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind)))


def agrees(function, *arguments, out=None, tolerance=0):
    """Each argument is an array and its spec. Gives the compiled program's text."""
    expected = jax.jit(function)(*(array for array, _ in arguments))
    with mesh():
        placed = [jax.device_put(*argument) for argument in arguments]
        compiled = jax.jit(function, out_shardings=out).lower(*placed).compile()
        found = compiled(*placed)
    for result, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(result, np.float64), np.asarray(wanted, np.float64), tolerance, tolerance)
    return compiled.as_text()


def collectives(text):
    return re.findall(r"\b(all_gather|all_reduce|all_to_all|permute|reduce_scatter) of (.*?) in ", text)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(fuzzer, "MESHES", ((2,), (3,), (4,), (2, 2)))
    fuzzer.check(seed)


def test_a_stencil_exchanges_only_its_edges():
    def smooth(u):
        return u.at[1:-1].set(u[:-2] + u[2:] - jnp.roll(u, 1, 0)[1:-1])

    text = agrees(lambda u: jnp.pad(u[:-2] + u[2:], ((1, 1), (0, 0))) + jnp.roll(u, 1, 0), (numbers(64, 8), ALL))
    assert {kind for kind, _ in collectives(text)} == {"permute"}
    assert max(int(rows) for _, types in collectives(text) for rows in re.findall(r"\[(\d+),8\]", types)) <= 2
    agrees(smooth, (numbers(64, 8), ALL))


def test_a_convolution_and_its_gradients_exchange_halos():
    def loss(image, kernel):
        return (lax.conv_general_dilated(image, kernel, (2, 1), "SAME") ** 2).sum()

    image, kernel = (numbers(2, 2, 32, 8), P(None, None, ("x", "y"))), (numbers(2, 2, 3, 3), P())
    text = agrees(jax.grad(loss, (0, 1)), image, kernel)
    assert [types for kind, types in collectives(text) if kind != "permute"] == ["float32[2,2,3,3]"]


def test_a_sharded_vocabulary_stays_where_it_is():
    def loss(table, tokens):
        return (table[tokens] ** 2).sum()

    text = agrees(jax.grad(loss), (numbers(256, 8), ALL), (np.arange(0, 256, 50), P()), out=ALL)
    assert [types for _, types in collectives(text)] == ["float32[6,8]"]


def test_an_update_at_a_dynamic_place_needs_no_collective():
    update = partial(lax.dynamic_update_slice_in_dim, axis=0)
    assert not collectives(agrees(update, (numbers(32, 4), ALL), (numbers(5, 4), P()), (np.int32(6), P())))


def test_small_sums_share_one_collective():
    text = agrees(lambda *arrays: [each.sum(0) for each in arrays], *[(numbers(8, n), ALL) for n in (2, 3, 5)])
    assert [types for _, types in collectives(text)] == ["float32[2], float32[3], float32[5]"]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
def test_large_sums(dtype):
    a, b = numbers(257, 8).astype(dtype), numbers(8, 1100).astype(dtype)
    for out in P(), P(None, ("x", "y")):
        agrees(jnp.matmul, (a, P(None, ("x", "y"))), (b, ALL), out=out)


def test_attention_and_factorisations_need_no_collective_by_batch_or_head():
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn").astype(np.float32).sum()

    q, k = (numbers(2, 64, heads, 32).astype(jnp.bfloat16) / 4 for heads in (4, 2))
    spec = P("x", None, "y")
    assert not collectives(agrees(jax.grad(attend, (0, 1, 2)), (q, spec), (k, spec), (k, spec), tolerance=0.05))
    squares = numbers(4, 8, 8) + 30 * np.eye(8, dtype=np.float32)
    factor = lambda a: (jnp.linalg.eigvalsh(a @ a.mT), jnp.linalg.inv(a), lax.top_k(a, 2))  # noqa: E731
    assert not collectives(agrees(factor, (squares, ALL), tolerance=1e-3))


def test_manual_collectives_in_a_loop_and_a_branch():
    def each(v):
        ring = lambda _, w: w + lax.ppermute(w, "x", [(0, 1), (1, 0)])  # noqa: E731
        v = lax.fori_loop(0, 2, ring, v)
        return lax.cond(lax.axis_index("x") == 0, lambda: lax.psum(v, "y"), lambda: lax.pmin(v, "y"))

    with mesh():
        found = jax.jit(jax.shard_map(each, in_specs=BOTH, out_specs=ROWS))(np.array([[1.0, 2], [3, 4]]))
    assert found.tolist() == [[20], [8]]


def test_pmap():
    assert jax.pmap(lambda x: x / lax.psum(x, "i"), "i")(np.array([1.0, 1, 2, 4])).tolist() == [0.125, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("groups", [[[2], [3, 0, 1]], [[0], [1, 3], [2]]], ids=str)
def test_an_all_reduce_among_groups_of_different_sizes(groups):
    def each(x):
        return [reduce(v, "i", axis_index_groups=groups) for reduce, v in ((lax.psum, x * (1 + 2j)), (lax.pmax, x))]

    x = numbers(4, 5)
    sums, maxima = map(np.asarray, jax.pmap(each, "i")(x))
    for group in groups:
        assert (sums[group] == x[group].sum(0) * (1 + 2j)).all() and (maxima[group] == x[group].max(0)).all()


def test_an_unreduced_product_is_summed_only_when_asked():
    a, b = numbers(4, 8), numbers(8, 4)
    with mesh(AxisType.Explicit):
        product = partial(jnp.matmul, out_sharding=P("x", unreduced={"y"}))
        arguments = jax.device_put(a, BOTH), jax.device_put(b, P("y"))
        compiled = jax.jit(lambda a, b: product(a, b) + product(a, b)).lower(*arguments).compile()
        assert not collectives(compiled.as_text())
        np.testing.assert_array_equal(jax.reshard(compiled(*arguments), P()), 2 * a @ b)


def test_donated_shards_are_overwritten():
    with mesh():
        x = jax.device_put(numbers(4, 4), BOTH)
        before = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
        y = jax.jit(lambda x: x + x.sum(), donate_argnums=0)(x)
    assert x.is_deleted() and [shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards] == before


def test_a_callback_is_made_once_with_the_whole_array_but_by_each_device_in_a_shard_map():
    shapes = []

    def double(x):
        shapes.append(x.shape)
        return np.asarray(x) * 2

    def call(x):
        return jax.pure_callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with mesh():
        x = jax.device_put(numbers(4, 4), BOTH)
        for function in call, jax.shard_map(call, in_specs=BOTH, out_specs=BOTH, check_vma=False):
            np.testing.assert_array_equal(jax.jit(function)(x), 2 * numbers(4, 4))
    assert shapes == [(4, 4), *[(2, 2)] * 4]


def test_a_callback_that_fails_on_one_device_fails_the_call_and_no_later_one():
    def check(x):
        assert np.asarray(x).item() != 3, "no threes"
        return x

    def each(x):
        return lax.psum(jax.pure_callback(check, jax.ShapeDtypeStruct((1,), x.dtype), x), ("x", "y"))

    with mesh():
        total = jax.jit(jax.shard_map(each, in_specs=ALL, out_specs=P(), check_vma=False))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no threes"):
            total(np.arange(4)).tolist()
        assert total(np.arange(4, 8)).tolist() == [22]


def test_custom_partitioning_gets_the_layouts_that_it_asks_for_and_is_never_stale():
    for scale in 2, 3:
        total = custom_partitioning(lambda x: x.sum(0))

        def partition(mesh, arguments, result, scale=scale):
            by_rows, whole = jax.NamedSharding(mesh, P(("y", "x"))), jax.NamedSharding(mesh, P())
            return mesh, lambda x: scale * lax.psum(x.sum(0), ("x", "y")), whole, (by_rows,)

        total.def_partition(partition=partition, sharding_rule="i j -> j")
        with mesh():
            found = jax.jit(total)(jax.device_put(numbers(8, 4), BOTH))
        np.testing.assert_array_equal(found, scale * numbers(8, 4).sum(0))


def test_the_sharding_of_an_intermediate_can_be_inspected():
    seen = []

    def function(x):
        jax.debug.inspect_array_sharding(x.T, callback=lambda sharding: seen.append(sharding.shard_shape((4, 8))))
        return x

    with mesh():
        jax.jit(function)(jax.device_put(numbers(8, 4), ROWS))
    assert seen == [(4, 4)]


def test_an_export_for_a_mesh_can_be_called():
    with mesh():
        x = jax.device_put(numbers(4, 4), BOTH)
        exported = jax.export.export(jax.jit(lambda x: lax.with_sharding_constraint(x @ x, ROWS)))(x)
        np.testing.assert_array_equal(
            jax.export.deserialize(exported.serialize()).call(x), numbers(4, 4) @ numbers(4, 4)
        )


@pytest.mark.parametrize("spec", [BOTH, P(None, "x", "y"), P(None, None, ("x", "y"))])
def test_operations_that_shardy_describes(spec):
    def function(x):
        spectrum = jnp.fft.rfft2(x)
        narrow = lax.bitcast_convert_type(x, jnp.uint8)
        rest = jnp.fft.irfft(spectrum), jnp.fft.ifft(x).imag, jnp.clip(x, -1, x.max()), lax.approx_max_k(x, 2)[0]
        return spectrum.real, narrow, lax.bitcast_convert_type(narrow, jnp.int32), jnp.argsort(x, 1), *rest

    agrees(function, (numbers(4, 8, 8), spec), tolerance=1e-4)


@pytest.mark.parametrize(
    "name", ["bool", "int4", "uint8", "float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu", "float16"]
)
def test_narrow_types_move_unchanged(name):
    def function(x, index):
        return x[index], x[1:, :5][::-1], lax.dynamic_slice_in_dim(x, index[0], 3), jnp.concatenate([x, x[:1]])

    agrees(function, ((2 ** abs(numbers(64, 8) // 2)).astype(name), ALL), (np.array([5, 63, 17]), P()), out=P())


@pytest.mark.parametrize("shape", [(12, 3), (12, 4)])
def test_shards_of_a_packed_type_may_end_within_a_byte(shape):
    agrees(lambda x: (x, jnp.roll(x, 1, 0), x.T + x.T), (numbers(*shape).astype(jnp.int4), ALL), out=P())


def test_a_look_up_keeps_the_sign_of_zero_and_what_is_not_finite():
    table = np.resize(np.array([-0.0, np.inf, 0.0, np.nan, -np.inf], np.float32), (256, 1))
    with mesh():
        found = jax.jit(lambda table, index: table[index])(jax.device_put(table, ALL), np.arange(100, 105))
    assert str(found.ravel().tolist()) == "[-0.0, inf, 0.0, nan, -inf]"


def test_grouped_products_need_no_collective_by_batch_or_by_column():
    sizes = np.array([[3, 0, 13], [8, 4, 4]], np.int32)
    arguments = (numbers(2, 16, 8), ROWS), (numbers(2, 3, 8, 4), P("x", None, None, "y")), (sizes, ROWS)
    assert not collectives(agrees(jax.vmap(lax.ragged_dot), *arguments))


def test_replicas_count_as_ranks():
    text = """module attributes {mhlo.num_replicas = 4 : i32} {
      func.func @main(%x: tensor<1xui32>) -> tensor<1xui32> {
        %sent = "stablehlo.collective_broadcast"(%x) {replica_groups = dense<[[2, 0, 1]]> : tensor<1x3xi64>}
          : (tensor<1xui32>) -> tensor<1xui32>
        %id = stablehlo.replica_id : tensor<ui32>
        %ids = stablehlo.reshape %id : (tensor<ui32>) -> tensor<1xui32>
        %sum = stablehlo.add %sent, %ids : tensor<1xui32>
        return %sum : tensor<1xui32>
    }}"""
    options = get_compile_options(num_replicas=4, num_partitions=1, device_assignment=np.arange(4)[:, None])
    program = get_backend().compile_and_load(text, jax.devices(), options)
    with mesh():
        x = jax.device_put(np.arange(10, 50, 10, np.uint32), ALL)
    (shards,) = program.execute_sharded([x]).disassemble_into_single_device_arrays()
    assert [shard.item() for shard in shards] == [30, 31, 32, 3]


@pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="JAX ignores the setting")
def test_the_older_partitioner_is_refused():
    with mesh():
        x = jax.device_put(numbers(4, 4), BOTH)
        jax.config.update("jax_use_shardy_partitioner", False)
        try:
            with pytest.raises(Exception, match="jax_use_shardy_partitioner=False"):
                jax.jit(lambda x: x + 1)(x)
        finally:
            jax.config.update("jax_use_shardy_partitioner", True)


def fully_sharded_layers():
    """A function of three layers and its arguments, whose weights are each gathered from four devices."""

    def layers(x, *weights):
        for weight in weights:
            x = lax.with_sharding_constraint(jnp.tanh(x @ weight), ALL)
        return x

    shapes = (16384, 1024), *[(1024, 1024)] * 3
    return layers, *(jax.ShapeDtypeStruct(shape, np.float32, sharding=ALL) for shape in shapes)


def test_explain_shows_that_each_gather_starts_a_layer_ahead():
    with mesh():
        found = braze.explain(*fully_sharded_layers(), target="sm_90")
    work = [step for step in found.steps if step.kind == "collective" or step.operations > 1e9]
    assert [step.kind == "collective" for step in work] == [True, True, False, True, False, False]
    assert (work[0].name, work[0].bytes, found.received_bytes) == ("all_gather", 3 << 20, 9 << 20)
    nvlink, network = found.estimates
    assert (
        nvlink.computing < nvlink.seconds < nvlink.computing + nvlink.communicating and nvlink.seconds < network.seconds
    )
    assert "Each of 4 devices receives 9.44 MB in a run\nEstimate over NVLink at 450 GB/s" in str(found)


def test_a_part_cannot_be_compiled_to_run_without_jax():
    with mesh():
        function, *arguments = fully_sharded_layers()
        with pytest.raises(NotImplementedError, match="several devices"):
            braze.compile(jax.jit(function).lower(*arguments).as_text(), "host")
