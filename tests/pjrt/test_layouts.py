"""Arrays that are not row-major."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from pjrt_support import braze_device, output_of, put

import braze
from braze.compiler import compile_source
from braze.compiler.targets import resolve_target
from braze.errors import InvalidProgramError

X = np.arange(6, dtype=np.float32).reshape(2, 3)
COLUMNS = 1, 0


def in_order(order, like):
    return Format(Layout(order), like.sharding)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.int4], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 1, 5), (2, 0, 3)], ids=str)
def test_an_array_keeps_its_values_in_every_order(place, shape, dtype):
    x = (np.arange(np.prod(shape)) % 7 * (1 + 2j if dtype is np.complex64 else 1)).astype(dtype).reshape(shape)
    for order in itertools.permutations(range(3)):
        array = jax.device_put(x, in_order(order, place(0)))
        assert array.format.layout.major_to_minor == order
        np.testing.assert_array_equal(array, x)
        doubled = array + array
        assert doubled.format.layout.major_to_minor == (0, 1, 2)
        np.testing.assert_array_equal(doubled, x + x)


def test_a_function_takes_gives_and_overwrites_column_major_arrays(place):
    columns, x = in_order(COLUMNS, place(0)), np.arange(300 * 1000, dtype=np.float32).reshape(300, 1000)
    step = jax.jit(lambda x, y: (x + y, x - y), in_shardings=(columns, None), out_shardings=(columns, None))
    donating = jax.jit(lambda x: x + 1, out_shardings=columns, donate_argnums=0)
    for given in x, jax.device_put(x, columns):
        total, difference = step(given, 2 * x)
        assert (total.format.layout.major_to_minor, difference.format.layout.major_to_minor) == (COLUMNS, (0, 1))
        np.testing.assert_array_equal(difference, -x)
        address = total.unsafe_buffer_pointer()
        total = donating(donating(total))
        assert total.unsafe_buffer_pointer() == address
        np.testing.assert_array_equal(total, 3 * x + 2)
    np.testing.assert_array_equal(donating(place(x)), x + 1)


def test_a_layout_goes_with_an_array_to_host_memory_and_to_other_backends(place):
    array = jax.device_put(X, in_order(COLUMNS, place(0)))
    host = array.sharding.with_memory_kind("pinned_host")
    offloaded = jax.jit(lambda x: x, out_shardings=Format(Layout(COLUMNS), host))(place(X))
    for pinned in offloaded, jax.device_put(array, host):
        np.testing.assert_array_equal(pinned, X)
        np.testing.assert_array_equal(jax.device_put(pinned, array.sharding) + 1, X + 1)
        np.testing.assert_array_equal(jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device) + 1)(pinned), X + 1)
    np.testing.assert_array_equal(jax.device_put(array, jax.devices("cpu")[0]), X)
    foreign = jax.device_put(X, in_order(COLUMNS, jax.device_put(0, jax.devices("cpu")[0])))
    np.testing.assert_array_equal(place(foreign) + 1, X + 1)


def test_a_compiled_function_tells_its_layouts_and_refuses_others():
    columns = in_order(COLUMNS, put(0))
    array = jax.device_put(X, columns)
    compiled = jax.jit(lambda x, y: (x + y, y), out_shardings=(columns, Format(Layout.AUTO))).lower(array, X).compile()
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), braze_device().client, [braze_device()]
    )
    for function in compiled, loaded:
        formats = *function.input_formats[0], *function.output_formats
        assert [each.layout.major_to_minor for each in formats] == [COLUMNS, (0, 1), COLUMNS, (0, 1)]
        np.testing.assert_array_equal(function(array, X)[0], 2 * X)
        with pytest.raises(ValueError, match="layouts that disagree"):
            function(put(X), X)
        with pytest.raises(JaxRuntimeError, match=r"Argument 1 .* major_to_minor=\(0, 1\), but has \(1, 0\)"):
            function(array, array)


def test_tiles_are_refused_but_the_width_of_packed_elements_is_not():
    with pytest.raises(JaxRuntimeError, match="does more than order its axes"):
        jax.device_put(X, Format(Layout((0, 1), ((2, 2),)), put(0).sharding))
    narrow = put(X.astype(jnp.int4))
    assert jax.jit(lambda x: x + x, out_shardings=narrow.format)(narrow).tolist() == [[0, 2, 4], [6, -8, -6]]


def test_without_jax_s_backend_every_array_is_row_major():
    columns = in_order(COLUMNS, put(0))
    text = jax.jit(lambda x: x + x[0], in_shardings=columns).lower(X).as_text()
    np.testing.assert_array_equal(braze.compile(text, "host")(X)[0], X + X[0])
    with pytest.raises(InvalidProgramError, match="not an order of the axes"):
        compile_source(text.replace("{0,1}", "{0,2}"), resolve_target("host"))


def test_the_memory_is_column_major_and_arrays_from_before_are_unaffected():
    script = """
        import jax, numpy as np
        from jax.experimental.layout import Format, Layout
        from jax.sharding import NamedSharding, PartitionSpec as P

        x, double = np.arange(8, dtype=np.float32).reshape(2, 4), jax.jit(lambda x: 2 * x)
        before = double(x)
        shared = np.from_dlpack(jax.device_put(x, Format(Layout((1, 0)), before.sharding)))
        print(shared.strides, (shared == x).all(), (double(before) == 4 * x).all(), (np.asarray(before) == 2 * x).all())

        columns = Format(Layout((1, 0)), NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), P(None, "x")))
        sharded = jax.jit(lambda x: x + x.sum(), out_shardings=columns)(jax.device_put(x, columns))
        print(sharded.format.layout.major_to_minor, (np.asarray(double(sharded)) == 2 * x + 56).all())
        print((np.asarray(jax.device_put(sharded, jax.devices()[1]) + 0) == x + 28).all())
    """
    lines = output_of(script, BRAZE_DEVICE="host", BRAZE_DEVICE_COUNT="2")
    assert lines == ["(4, 8) True True True", "(1, 0) True", "True"]
