"""What JAX offers between lowering and calling: costs, layouts, serialised executables and its own cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental.layout import Format, Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from pjrt_support import braze_device, jax_device, output_of, put

from braze.devices import open_device

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def test_a_lowered_function_counts_its_work_as_written():
    costs = jax.jit(lambda x: jnp.exp(x @ x.T)).lower(put(X)).cost_analysis()
    assert costs == {"flops": 2 * 4 * 8 * 4, "transcendentals": 16, "bytes accessed": 2 * X.nbytes + 3 * 64}


def test_automatic_layouts_are_row_major():
    def function(x, unused, key):
        return x.T * 2, jax.random.split(key)

    x, key = put(X), put(jax.random.key(0))
    automatic = Format(Layout.AUTO, x.sharding)
    jitted = jax.jit(function, in_shardings=(automatic, None, None), out_shardings=(automatic, None))
    compiled = jitted.lower(jax.ShapeDtypeStruct(X.shape, X.dtype), x[0], key).compile()
    formats = *compiled.input_formats[0], *compiled.output_formats
    assert [each.layout and each.layout.major_to_minor for each in formats] == [(0, 1), None, (0,), (0, 1), (0, 1)]
    result, _ = compiled(jax.device_put(x, formats[0]), x[0], key)
    assert result.format == formats[3]
    np.testing.assert_array_equal(result, X.T * 2)


def test_a_serialised_executable_keeps_its_constants_loops_and_donations(place):
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x[::-1] + X, x), donate_argnums=0)
    x = place(X + 1)
    loaded = deserialize_and_load(*serialize(function.lower(x).compile()), x.device.client)
    np.testing.assert_array_equal(loaded(x), function(X + 1))
    assert x.is_deleted() and "compiled by Braze" in loaded.as_text()


def test_a_serialised_executable_runs_on_its_own_device_in_another_process(tmp_path):
    start = f"""
        import pickle, jax, numpy as np
        from jax.experimental.serialize_executable import deserialize_and_load, serialize
        path, x = {str(tmp_path / "file")!r}, np.arange(8.0)
        x = jax.device_put(x, jax.devices()[1])
    """
    settings = {"BRAZE_DEVICE": "host", "BRAZE_DEVICE_COUNT": "2"}
    saving = "    pickle.dump(serialize(jax.jit(lambda x: x - x.sum()).lower(x).compile()), open(path, 'wb'))"
    output_of(start + saving, **settings)
    loading = """
        y = deserialize_and_load(*pickle.load(open(path, "rb")), execution_devices=[x.device])(x)
        print(y.device == x.device, y.max())
    """
    assert output_of(start + loading, **settings) == ["True -21.0"]


def test_bytes_that_are_damaged_or_for_another_device_are_refused():
    client, devices = braze_device().client, (braze_device(),)
    simulated = jax_device(open_device("sim"))
    executable = jax.jit(jnp.sin).lower(jax.device_put(X, simulated)).compile().runtime_executable()
    data = simulated.client.serialize_executable(executable)
    with pytest.raises(JaxRuntimeError, match="jit_sin was compiled for sim, not for"):
        client.deserialize_executable(data, devices)
    with pytest.raises(JaxRuntimeError, match="not an executable that Braze serialised"):
        client.deserialize_executable(data[:-1], devices)


def test_jax_s_cache_serves_a_new_process_unless_braze_s_options_differ(tmp_path):
    script = """
        import jax, numpy as np
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("/cache_hits")))
        print(jax.jit(lambda x: (x * 3).sum())(np.arange(4)), sum(hits))
        print(jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(np.float32(2)))
    """
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    runs = [output_of(script, BRAZE_CACHE_MB="0", BRAZE_FUSE=fuse, **settings) for fuse in "110"]
    assert runs == [[f"18 {hits}", "-2.0"] for hits in (0, 1, 0)]
