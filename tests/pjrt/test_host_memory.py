"""Arrays in pinned host memory, and programs that offload to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from pjrt_support import output_of

X = np.arange(6 * 40, dtype=np.float32).reshape(6, 40)
policies, Space = jax.checkpoint_policies, jax.memory.Space
OFFLOAD_HIDDEN = policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["hidden"],
    offload_src="device",
    offload_dst="pinned_host",
)
OFFLOAD_PRODUCTS = policies.offload_dot_with_no_batch_dims("device", "pinned_host")


@pytest.fixture
def host(place):
    return place(0).sharding.with_memory_kind("pinned_host")


def test_an_array_moves_between_memories_and_takes_none_of_the_device_s(place, host, device):
    large = np.arange(1 << 20)
    before = device.pool.statistics().bytes_in_use
    pinned = jax.device_put(large, host)
    assert (
        device.pool.statistics().bytes_in_use <= before and device.host_pool.statistics().bytes_in_use >= pinned.nbytes
    )
    back = jax.device_put(pinned, host.with_memory_kind("device"))
    again = jax.device_put(back + 1, host)
    assert [each.sharding.memory_kind for each in (pinned, back, again)] == ["pinned_host", "device", "pinned_host"]
    np.testing.assert_array_equal(pinned, large)
    np.testing.assert_array_equal(again, large + 1)
    assert jax.device_put(np.float32(3), host).item() == 3


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int8])
def test_a_function_updates_state_that_lives_on_the_host(place, host, dtype):
    def step(state, x):
        state = jax.device_put(state, Space.Device) + x
        return state, state[0]

    step = jax.jit(step, donate_argnums=0, out_shardings=(host, None))
    x = (X % 7).astype(dtype)
    first = state = jax.device_put(x, host)
    for _ in range(5):
        state, row = step(state, place(x))
    assert first.is_deleted() and (state.sharding.memory_kind, row.sharding.memory_kind) == ("pinned_host", "device")
    np.testing.assert_array_equal(state, 6 * x)
    np.testing.assert_array_equal(row, 6 * x[0])
    memory = step.lower(state, place(x)).compile().memory_analysis()
    assert memory.host_argument_size_in_bytes == memory.host_output_size_in_bytes == memory.argument_size_in_bytes


def _scanned(rows, **options):
    def step(carry, row):
        carry = 2 * carry + jax.device_put(row, Space.Device)
        return carry, jax.device_put(carry, Space.Host)

    return jax.lax.scan(step, jnp.zeros(rows.shape[1:]), rows, **options)[1]


def _until_large(rows):
    def step(state):
        index, total = state
        return index + 1, total + jax.device_put(jax.lax.dynamic_index_in_dim(rows, index), Space.Device)

    return jax.lax.while_loop(lambda state: state[1][0, 0] < 200, step, (0, jnp.zeros((1, 40))))[1]


READERS = {
    "scan": _scanned,
    "reversed scan": lambda rows: _scanned(rows, reverse=True),
    "scan of odd length": lambda rows: _scanned(jax.lax.slice_in_dim(rows, 1, 6)),
    "partly unrolled scan": lambda rows: _scanned(rows, unroll=2),
    "unrolled scan": lambda rows: _scanned(rows, unroll=True),
    "scan in a scan": lambda rows: jax.lax.map(_scanned, rows.reshape(6, 5, 8)),
    "batch of scans": lambda rows: jax.vmap(_scanned, in_axes=1)(rows.reshape(6, 5, 8)),
    "loop of unknown length": _until_large,
    "row": lambda rows: jax.device_put(jax.lax.slice_in_dim(rows, 2, 4), Space.Device) + 1,
    "columns": lambda rows: jax.device_put(jax.lax.slice_in_dim(rows, 2, 4, axis=1), Space.Device) + 1,
    "whole": lambda rows: rows,
}


@pytest.mark.parametrize("kind", ["pinned_host", "device"])
@pytest.mark.parametrize("name", READERS)
def test_parts_of_an_array_on_the_host_are_read_and_written(host, name, kind):
    expected = jax.jit(READERS[name])(jax.device_put(X, Space.Host))
    result = jax.jit(READERS[name], out_shardings=host.with_memory_kind(kind))(jax.device_put(X, host))
    assert result.sharding.memory_kind == kind
    np.testing.assert_array_equal(result, expected)


def gradient(policy, scanned, prevent_cse):
    def layer(x, weights):
        hidden = checkpoint_name(x @ weights, "hidden")
        return x + jnp.sin(hidden) @ weights.T, None

    def loss(weights, x):
        saving = jax.checkpoint(layer, policy=policy, prevent_cse=prevent_cse)
        return jax.lax.scan(saving, x, weights, unroll=not scanned)[0].sum()

    return jax.jit(jax.grad(loss))


@pytest.mark.parametrize("policy", [OFFLOAD_HIDDEN, OFFLOAD_PRODUCTS], ids=["names", "products"])
@pytest.mark.parametrize(("scanned", "prevent_cse"), [(True, False), (True, True), (False, True)])
def test_offloading_keeps_the_gradient_and_halves_the_memory(place, policy, scanned, prevent_cse):
    random = np.random.default_rng(0)
    weights, x = (
        random.normal(0, 0.02, (25, 8, 128)).astype(np.float32),
        random.normal(0, 1, (64, 8)).astype(np.float32),
    )
    offloading, keeping = (gradient(each, scanned, prevent_cse) for each in (policy, policies.dots_saveable))
    np.testing.assert_allclose(offloading(place(weights), place(x)), keeping(weights, x), rtol=1e-3, atol=1e-3)
    large = jax.ShapeDtypeStruct((1 << 18, 8), np.float32, sharding=place(x).sharding)
    offloaded, kept = (each.lower(place(weights), large).compile().memory_analysis() for each in (offloading, keeping))
    assert 25 <= offloaded.host_temp_size_in_bytes / (4 * 128 << 18) < 30 and not kept.host_temp_size_in_bytes
    assert 2 * offloaded.temp_size_in_bytes < kept.temp_size_in_bytes


def test_offloading_works_within_a_loop_of_unknown_length(place):
    def descend(policy, weights, x):
        step = gradient(policy, scanned=True, prevent_cse=False)
        return jax.lax.while_loop(
            lambda s: s[0] < x[0, 0], lambda s: (s[0] + 1, s[1] - step(s[1], x) / 64), (0, weights)
        )

    weights, x = np.sin(X[:5].reshape(5, 8, 5)) / 8, np.full((4, 8), 3, np.float32)
    jitted = jax.jit(descend, static_argnums=0)
    expected = jitted(policies.dots_saveable, weights, x)[1]
    np.testing.assert_allclose(jitted(OFFLOAD_PRODUCTS, place(weights), place(x))[1], expected, atol=1e-3)


def test_a_sharded_array_is_offloaded_by_each_device():
    script = """
        import jax, numpy as np
        device = jax.NamedSharding(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i"))
        host = device.with_memory_kind("pinned_host")
        step = lambda x: (x := jax.device_put(x, device) * 2, x - x.sum())
        kept, moved = jax.jit(step, out_shardings=(device, host))(jax.device_put(np.arange(4), host))
        print(kept, moved, *(each.addressable_data(1).sharding.memory_kind for each in (kept, moved)))
    """
    assert output_of(script, BRAZE_DEVICE="sim", BRAZE_DEVICE_COUNT="2") == [
        "[0 2 4 6] [-12 -10  -8  -6] device pinned_host"
    ]
