"""Types of under eight bits share bytes on the device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import braze
from braze.ir.packing import packed, unpacked
from braze.ir.types import BF16, TensorType, dtype_named

INT4, UINT2, FLOAT4 = map(dtype_named, ["int4", "uint2", "float4_e2m1fn"])
every_width = pytest.mark.parametrize("dtype", [INT4, UINT2], ids=str)


def codes(shape, dtype, seed=0):
    """Random bits."""
    return np.random.default_rng(seed).integers(0, 2 ** jax.dtypes.itemsize_bits(dtype), shape, np.uint8).view(dtype)


def assert_same(found, wanted):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()


def assert_as_with_bytes(function, place, *arguments, **options):
    """The reference is stock JAX on `int8`, whose results wrap round to the same low bits."""
    wide = jax.jit(function)(*(each.astype(np.int8) if each.dtype.kind == "V" else each for each in arguments))
    found = jax.jit(function, **options)(*map(place, arguments))
    for result, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(wide), strict=True):
        assert_same(result, np.asarray(wanted).astype(result.dtype))


def test_the_first_element_takes_the_low_bits():
    assert packed(np.array([[1, -2, 3]], INT4)).tolist() == [0xE1, 0x03]
    assert packed(np.array([1, 2, 3, 0, 3], UINT2)).tolist() == [0b00111001, 0b11]


@every_width
def test_packing_is_undone_across_its_chunks(dtype):
    array = codes((3, 100_003), dtype)
    assert_same(unpacked(packed(array), TensorType(array.shape, dtype)), array)


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
def test_an_array_takes_only_its_bits(place, name):
    dtype, host = dtype_named(name), place(0).sharding.with_memory_kind("pinned_host")
    for array in (*(codes(shape, dtype) for shape in [(), (0, 3), (7,), (300, 1001)]), codes((6, 5), dtype)[::-1].T):
        pinned = jax.device_put(place(array), host)
        for placed in place(array), pinned, jax.device_put(pinned, place(0).sharding):
            assert placed.on_device_size_in_bytes() == -(-array.size * jax.dtypes.itemsize_bits(dtype) // 8)
            assert_same(placed, array)


MOVES = {
    "sum": lambda x: x + x[::-1],
    "transpose": lambda x: x.T,
    "odd slice": lambda x: x[1:, 3:-2],
    "concatenation": lambda x: jnp.concatenate([x[:, :3], x, x[:, :2]], 1),
    "reduction": lambda x: (x.astype(jnp.int32).sum(0), x.astype(jnp.int32).max(1).astype(x.dtype)),
    "gather": lambda x: x[x[:, 0].astype(jnp.int32) % 5],
    "update": lambda x: lax.dynamic_update_slice(x, x[-3:, -5:], (x[0, 0].astype(jnp.int32) % 4, 1)),
    "colliding sums": lambda x: x.at[:, x[0].astype(jnp.int32) % 3].add(x),
    "loop": lambda x: lax.scan(lambda h, row: (jnp.roll(h, 1) + row, h), x[0], x),
    "branch": lambda x: lax.cond(x[0, 0].astype(jnp.int32) > 0, lambda: x[::-1], lambda: x.at[1].set(x[0])),
    "sort": lambda x: lax.sort(x),
}


@pytest.mark.parametrize(("dtype", "shape"), [(INT4, (9, 13)), (INT4, (520, 512)), (UINT2, (515, 517))], ids=str)
@pytest.mark.parametrize("name", MOVES)
def test_kernels_leave_neighbours_alone(place, name, dtype, shape):
    assert_as_with_bytes(MOVES[name], place, codes(shape, dtype))


def test_every_way_to_load_and_store_is_assembled():
    def function(odd, even):
        return [MOVES[name](x) for name in ("transpose", "update", "colliding sums", "loop") for x in (odd, even)]

    text = jax.jit(function).lower(codes((515, 517), UINT2), codes((520, 512), INT4)).as_text()
    ptx = b"".join(kernel.ptx for kernel in braze.compile(text, "sm_75").saved.executable.kernels)
    assert b"global.and.b32" in ptx and b"cas.b32" in ptx


@pytest.mark.parametrize("batch", [1, 32])
def test_a_product_loads_packed_weights_a_word_or_more_at_a_time(batch):
    types = [((batch, 4096), BF16), ((4096, 14336), INT4), ((32, 1, 14336), BF16)]
    text = jax.jit(layer).lower(*(jax.ShapeDtypeStruct(*each) for each in types)).as_text()
    executable = braze.compile(text, "sm_90").saved.executable
    assert not executable.arena_bytes
    assert not any(re.search(rb"ld\.global\S*\.[bus]8\b", kernel.ptx) for kernel in executable.kernels)


@every_width
def test_one_of_colliding_updates_wins_whole(place, dtype):
    updates = np.resize(np.array([1, 2], dtype), (4096, 3))
    found = jax.jit(lambda x, at, new: x.at[at].set(new))(place(np.zeros((3, 3), dtype)), np.ones(4096, int), updates)
    first, middle, last = np.asarray(found).astype(int).tolist()
    assert first == last == [0, 0, 0] and set(middle) <= {1, 2}


@every_width
def test_a_donated_cache_is_updated_where_it_is(place, dtype):
    update = jax.jit(lambda cache, row, at: cache.at[at].set(row), donate_argnums=0)
    wanted, row = codes((1000, 101), dtype), codes(101, dtype, 1)
    cache = place(wanted)
    address, memory = cache.unsafe_buffer_pointer(), update.lower(cache, row, 7).compile().memory_analysis()
    cache, wanted[7] = update(cache, row, 7), row
    assert cache.unsafe_buffer_pointer() == address and memory.temp_size_in_bytes < 1024
    assert_same(cache, wanted)


@every_width
def test_constants_are_packed(place, dtype):
    table, at = codes((64, 1023), dtype), place(np.array([63, 1]))
    compiled = jax.jit(lambda at: jnp.asarray(table)[at]).lower(at).compile()
    assert int(re.search(r"constants: (\d+)", compiled.as_text())[1]) <= table.size // 2 + 256
    assert_same(compiled(at), table[[63, 1]])


def test_eager_operations_and_bitcasts(place):
    x = codes((5, 2), INT4)
    assert_same(place(x)[3, 1] + place(x)[0, 0], x[3, 1] + x[0, 0])
    assert_same(words := lax.bitcast_convert_type(place(x), jnp.uint8), packed(x))
    assert_same(lax.bitcast_convert_type(words, FLOAT4), x.view(FLOAT4))


@every_width
def test_a_callback_gets_and_gives_a_byte_for_each_element(place, dtype):
    x = codes((3, 5), dtype)
    call = jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x)[::-1], x, x.T.reshape(3, 5)))
    assert_same(call(place(x)), x.T.reshape(3, 5)[::-1])


@pytest.mark.parametrize("width", [6, 7])
def test_rows_are_offloaded_whether_or_not_they_end_with_a_byte(place, width):
    def function(rows):
        moved = lax.scan(lambda _, row: (None, jax.device_put(row + row, jax.memory.Space.Host)), None, rows)[1]
        return lax.scan(lambda h, row: (h + jax.device_put(row, jax.memory.Space.Device), h), rows[0], moved)[1]

    x = codes((9, width), INT4)
    wide = x.astype(int)
    assert_same(jax.jit(function)(place(x)), (wide[0] + 2 * (wide.cumsum(0) - wide)).astype(INT4))


def layer(x, weights, scales):
    wide = (weights.astype(BF16).reshape(len(scales), 128, -1) * scales).reshape(weights.shape)
    return jnp.tanh(x @ wide)


def decode(x, stacked, scales):
    def step(x):
        return lax.scan(lambda x, own: (layer(x, *own), None), x, (stacked, scales))[0]

    return lax.while_loop(lambda x: x[0, 0] < 0.5, lambda x: layer(step(x), stacked[0], scales[0]), x)


@pytest.mark.parametrize("batch", [1, 32])
def test_weights_are_never_unpacked_into_memory_while_decoding(batch):
    types = [((batch, 4096), BF16), ((8, 4096, 4096), INT4), ((8, 32, 1, 4096), BF16)]
    memory = braze.explain(jax.jit(decode), *(jax.ShapeDtypeStruct(*each) for each in types), target="sm_90").memory
    assert memory["inputs"] < 0.52 * 8 * 4096**2 and memory["temporaries"] < 4096**2 // 3


@pytest.mark.parametrize("batch", [1, 32])
def test_a_product_with_packed_weights(place, batch):
    x = (codes((batch, 512), INT4).astype(np.float32) / 64).astype(BF16)
    weights, scales = codes((512, 1024), INT4, 1), (codes((4, 1, 1024), UINT2).astype(np.float32) / 16).astype(BF16)
    wanted = np.tanh(
        x.astype(float) @ (weights.astype(float).reshape(4, 128, -1) * scales.astype(float)).reshape(512, -1)
    )
    np.testing.assert_allclose(jax.jit(layer)(place(x), weights, scales).astype(np.float32), wanted, atol=0.01)


@pytest.mark.parametrize(("dtype", "result"), [(INT4, np.int32), (FLOAT4, np.float32)], ids=str)
def test_a_product_of_two_packed_matrices(place, dtype, result):
    left, right = codes((256, 512), dtype), codes((384, 512), dtype, 1)
    product = jax.jit(lambda a, b: lax.dot(a, b.T, preferred_element_type=result))(place(left), right)
    np.testing.assert_array_equal(product, left.astype(float) @ right.astype(float).T)
