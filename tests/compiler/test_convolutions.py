"""Convolutions and their gradients, in a library and in generated kernels."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, in_float64, library_thunks, run, shaped
from imported_programs import sample
from jax import lax

from braze.compiler.pipeline import Options, optimise
from braze.devices.cpu import numpy_convolution
from braze.errors import DeviceError
from braze.ir.types import BF16, F16, F32, F64
from braze.passes import library
from braze.passes.convolution import library_calls
from braze.passes.convolution import lower as convolutions
from braze.passes.expansion import piecewise
from braze.passes.library import LibraryOp
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.contraction import Contraction
from braze.runtime.libraries.convolution import Conv
from braze.runtime.target import H100

NHWC = ("NHWC", "HWIO", "NHWC")
TOLERANCES = {BF16: 6e-3, F16: 8e-4, F32: 1e-6, F64: 1e-14}

CASES = {
    "same": (BF16, (2, 9, 8, 16), (3, 3, 16, 8), [1, 1], "SAME", {"dimension_numbers": NHWC}),
    "stem": (BF16, (2, 16, 16, 3), (7, 7, 3, 8), [2, 2], "SAME", {"dimension_numbers": NHWC}),
    "few channels": (F16, (2, 4, 30), (6, 2, 3), [2], [(-1, 2)], {"rhs_dilation": [3], "feature_group_count": 2}),
    "shortcut": (BF16, (2, 8, 8, 8), (1, 1, 8, 16), [2, 2], "SAME", {"dimension_numbers": NHWC}),
    "channels first": (F16, (2, 5, 9, 10), (6, 5, 3, 2), [2, 1], [(0, 1), (2, 0)], {"rhs_dilation": [1, 2]}),
    "one axis, cut": (F32, (2, 3, 17), (4, 3, 2), [2], [(-1, -2)], {"rhs_dilation": [2]}),
    "three axes": (BF16, (2, 8, 5, 6, 7), (8, 8, 2, 3, 3), [1, 2, 1], "SAME", {}),
    "groups": (BF16, (2, 8, 7, 7), (12, 4, 3, 3), [1, 2], "SAME", {"feature_group_count": 2}),
    "batch groups": (F32, (4, 2, 9), (6, 2, 3), [1], [(2, 1)], {"batch_group_count": 2}),
    "float64": (F64, (2, 3, 7), (2, 3, 3), [1], "SAME", {}),
    "transposed": (BF16, (2, 8, 5, 5), (8, 8, 3, 4), [1, 1], [(2, 1), (2, 2)], {"lhs_dilation": [2, 2]}),
    "transposed, apart": (F32, (2, 3, 6), (2, 3, 2), [1], [(1, 1)], {"lhs_dilation": [2]}),
    "transposed, long": (F32, (2, 3, 30), (2, 3, 35), [1], [(3, 4)], {"lhs_dilation": [2]}),
    "small image": (F32, (2, 4, 3, 2), (6, 2, 9, 8), [1, 2], [(7, 8), (6, 7)], {"feature_group_count": 2}),
    "spaced and strided": (F32, (2, 3, 7), (2, 3, 3), [3], [(1, 1)], {"lhs_dilation": [2], "rhs_dilation": [2]}),
}


def with_gradients(strides, padding, **settings):
    def function(image, kernel):
        convolve = partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **settings)
        result, pullback = jax.vjp(convolve, image, kernel)
        pattern = np.random.default_rng(0).integers(-3, 4, result.shape)
        return result, pullback(pattern.astype(result.dtype))

    return function


def check(device, function, arguments, generate, tolerance):
    with jax.enable_x64():
        executable = compiled(function, arguments, device.target, generate_products=generate)
    calls = [thunk.call for thunk in library_thunks(executable.thunks, Conv | Contraction)]
    results = run(executable, device, arguments)
    for index, (got, wanted) in enumerate(zip(results, in_float64(function, arguments), strict=True)):
        assert error(got, wanted) <= tolerance, f"result {index}, of {calls}"
    assert [r.tobytes() for r in run(executable, device, arguments)] == [r.tobytes() for r in results], calls
    return calls


@pytest.mark.parametrize("generate", [False, True], ids=["library", "generated"])
@pytest.mark.parametrize("name", CASES)
def test_a_convolution_and_its_gradients(device, name, generate):
    dtype, image, kernel, strides, padding, settings = CASES[name]
    arguments = sample(image, dtype), sample(kernel, dtype)
    calls = check(device, with_gradients(strides, padding, **settings), arguments, generate, TOLERANCES[dtype])
    assert len(calls) == (0 if generate or (dtype == F64 and device.target.is_gpu) else 3)


PATCHES = {
    "tiles of an image": (BF16, (2, 24, 24, 3), (8, 8, 3, 16), [8, 8], "VALID"),
    "a long stride": (F32, (3, 21, 20, 4), (8, 8, 4, 16), [4, 4], "SAME"),
    "few channels": (F16, (2, 12, 13, 3), (3, 3, 3, 32), [2, 2], "SAME"),
}


@pytest.mark.parametrize("name", PATCHES)
def test_patches_that_overlap_little_are_multiplied_as_matrices(gpu, name, monkeypatch):
    monkeypatch.setitem(convolutions._SMALL, True, 0)
    dtype, image, kernel, strides, padding = PATCHES[name]
    function = with_gradients(strides, padding, dimension_numbers=NHWC)
    assert not check(gpu, function, (sample(image, dtype), sample(kernel, dtype)), None, TOLERANCES[dtype])


NARROW = {
    "positions": (BF16, (2, 5, 16, 16), (3, 3, 16, 16), [1, 1], "SAME", 1),
    "strided": (F32, (2, 6, 24, 8), (3, 5, 8, 16), [2, 2], "SAME", 1),
    "cut and long": (F32, (2, 4, 18, 8), (2, 7, 8, 8), [1, 1], [(1, 0), (-1, 4)], 1),
    "odd channels": (F16, (2, 4, 12, 5), (3, 2, 5, 9), [1, 3], [(0, 0), (1, -1)], 1),
    "groups": (BF16, (2, 7, 7, 128), (3, 3, 4, 128), [1, 1], "SAME", 32),
    "uneven groups": (F16, (2, 8, 8, 18), (3, 3, 3, 30), [2, 2], "SAME", 6),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_convolution_packs_its_neighbours_into_channels(gpu, name, monkeypatch):
    monkeypatch.setattr(library_calls, "_WORTH_PACKING", 0)
    monkeypatch.setattr(library, "TF32_PAYS", 0)
    dtype, image, kernel, strides, padding, groups = NARROW[name]
    function = with_gradients(strides, padding, dimension_numbers=NHWC, feature_group_count=groups)
    arguments = sample(image, dtype), sample(kernel, dtype)
    calls = check(gpu, function, arguments, False, max(TOLERANCES[dtype], 1e-3))
    assert [call.filter[-1] >= 2 * kernel[2] for call in calls].count(True) == 2 + (dtype == F32 or groups > 1)

    arguments[0][0, 2, 3, 1] = np.inf
    found = run(compiled(function, arguments, gpu.target, generate_products=False), gpu, arguments)[0]
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(in_float64(function, arguments)[0]))


def test_the_patches_of_a_spaced_image_are_not_stored():
    function = partial(lax.conv_transpose, strides=[2], padding="SAME")
    assert compiled(function, [shaped(8, 8192, 512), shaped(40, 512, 8)], H100).arena_bytes < 512 << 20


DEPTHWISE = {
    "same": (BF16, (2, 6, 8, 16), (5, 5), [1, 1], "SAME", {}),
    "strided": (F32, (2, 9, 12, 17), (3, 3), [2, 2], "SAME", {}),
    "prime and dilated": (F32, (1, 3, 13, 16), (2, 11), [1, 1], [(0, 1), (9, 11)], {"rhs_dilation": [1, 2]}),
    "transposed": (F16, (2, 2, 5, 16), (1, 4), [1, 1], [(0, 0), (2, 2)], {"lhs_dilation": [1, 2]}),
}


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_a_depthwise_convolution_in_strips(gpu, name, layout, monkeypatch):
    monkeypatch.setattr(convolutions, "_LARGE", 0)
    dtype, image, taps, strides, padding, settings = DEPTHWISE[name]
    settings = settings | {"dimension_numbers": (layout, "HWIO", layout), "feature_group_count": image[-1]}
    function = with_gradients(strides, padding, **settings)
    arguments = sample([image["NHWC".index(axis)] for axis in layout], dtype), sample((*taps, 1, image[-1]), dtype)
    assert not check(gpu, function, arguments, None, TOLERANCES[dtype])


def test_strips_take_their_bias_and_activation_along(gpu, monkeypatch):
    monkeypatch.setattr(convolutions, "_LARGE", 0)
    monkeypatch.setattr(piecewise, "_FEWEST_ELEMENTS", 0)

    def layer(image, kernel, bias):
        result = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, NHWC, 16)
        return jax.nn.silu(result + bias) + image

    arguments = sample((2, 3, 28, 16)), sample((5, 5, 1, 16)), sample((16,))
    executable = compiled(layer, arguments, gpu.target)
    assert len(executable.thunks) == 1
    assert error(run(executable, gpu, arguments)[0], in_float64(layer, arguments)[0]) < TOLERANCES[F32]


def test_a_wide_filter_in_strips_that_overhang(gpu, monkeypatch):
    def blur(image, kernel):
        return jax.scipy.signal.convolve(jnp.pad(image, 4, mode="reflect"), kernel, mode="valid")

    monkeypatch.setattr(convolutions, "_LARGE", 0)
    assert not check(gpu, blur, (sample((23, 9), F32), sample((9, 9), F32)), None, TOLERANCES[F32])


@pytest.mark.parametrize("channels", [1, 3])
def test_a_filter_along_any_axis_of_an_image_keeps_its_layout(gpu, channels, monkeypatch):
    def along(axis, image, taps):
        return jnp.apply_along_axis(jnp.convolve, axis, image, taps, mode="valid")

    def blur(image, taps):
        return along(1, along(2, image, taps), taps)

    monkeypatch.setattr(convolutions, "_LARGE", 0)
    arguments = sample((2, 20, 24, channels)), sample((5,))
    executable = compiled(blur, arguments, gpu.target)
    assert not any("transpose" in kernel.entry or "copy" in kernel.entry for kernel in executable.kernels)
    assert error(run(executable, gpu, arguments)[0], in_float64(blur, arguments)[0]) < TOLERANCES[F32]


def test_a_depthwise_convolution_keeps_its_channels_first():
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, [1, 1], "SAME", feature_group_count=64)

    executable = compiled(convolve, (np.zeros((8, 64, 32, 32), F32), np.zeros((64, 1, 5, 5), F32)), H100)
    assert len(executable.thunks) == 1 and not executable.arena_bytes


@pytest.mark.parametrize(
    ("device", "seed"),
    [*(("host", seed) for seed in range(12)), ("sim", 1), ("sim", 3), ("sim", 5)],
    indirect=["device"],
)
def test_random_geometry(device, seed, monkeypatch):
    monkeypatch.setattr(numpy_convolution, "_PATCH_ELEMENTS", 40)
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 1, 2]), rng.choice([1, 1, 2])

    def each(*choices):
        return rng.choices(choices, k=rank)

    image = (2, 2 * groups, *each(6, 7, 11))
    kernel = (3 * groups, 2, *each(1, 2, 3))
    settings = {"lhs_dilation": each(1, 1, 2, 3), "rhs_dilation": each(1, 1, 2), "feature_group_count": groups}
    function = with_gradients(each(1, 1, 2, 3), list(zip(each(-1, 0, 1, 4), each(0, 1, 5))), **settings)
    dtype = F32 if device.target.is_gpu else F64
    check(device, function, (sample(image, dtype), sample(kernel, dtype)), seed % 2 == 0, TOLERANCES[dtype])


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-3), ("highest", 2e-6)])
def test_tf32_is_for_large_convolutions_that_allow_it(device, precision, tolerance):
    function = with_gradients([1, 1], "SAME", dimension_numbers=NHWC, precision=precision)
    calls = check(device, function, (sample((4, 16, 16, 32)), sample((3, 3, 32, 32))), None, tolerance)
    assert len(calls) == 3
    if device.target.is_gpu:
        assert sorted(call.unknown for call in calls) == ["filter", "image", "output"]
        assert {call.tf32 for call in calls} == {precision is None}


def test_a_narrow_convolution_with_a_wide_result_is_not_rounded(device):
    def function(image, kernel):
        return lax.conv(image, kernel, [1], "SAME", preferred_element_type=np.promote_types(image.dtype, F32))

    assert check(device, function, (sample((2, 8, 20), BF16), sample((8, 8, 3), BF16)), False, 1e-6)


def test_gradients_read_channels_last_activations_in_place():
    def function(image, kernel, cotangent):
        convolve = partial(lax.conv_general_dilated, window_strides=[2, 2], padding="SAME", dimension_numbers=NHWC)
        result, pullback = jax.vjp(convolve, image, kernel)
        return result, pullback(cotangent)

    shapes = (32, 28, 28, 64), (3, 3, 64, 128), (32, 14, 14, 128)
    executable = compiled(function, [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes], H100)
    assert len(library_thunks(executable.thunks, Conv)) == 3
    assert len(executable.thunks) == 5  # the filter and its gradient are transposed


def test_a_depthwise_convolution_stores_no_patches():
    function = partial(
        lax.conv_general_dilated, window_strides=[1, 1], padding="SAME", dimension_numbers=NHWC, feature_group_count=64
    )
    arguments = [jax.ShapeDtypeStruct(shape, BF16) for shape in ((32, 56, 56, 64), (5, 5, 1, 64))]
    executable = compiled(function, arguments, H100)
    assert not library_thunks(executable.thunks, Conv)
    assert executable.arena_bytes < 1.2 * executable.parameters[0].nbytes


def test_a_generated_convolution_skips_the_zeros_of_a_dilated_image():
    def function(image, kernel):
        return lax.conv_general_dilated(image, kernel, [1], [(7, 7)], lhs_dilation=[4])

    graph = optimise(imported(function, (sample((1, 1, 100)), sample((1, 1, 32)))), H100, Options())
    assert max(value.type.size for node in graph.nodes for value in node.results) == 8 * graph.results[0].type.size


@pytest.mark.parametrize("generate", [False, True], ids=["library", "generated"])
@pytest.mark.parametrize("place", [0, 2])
def test_an_infinity_reaches_only_the_windows_that_cover_it(device, place, generate):
    function = partial(lax.conv_general_dilated, window_strides=[1], padding=[(0, 1)], lhs_dilation=[2])
    arguments = image, _ = np.ones((1, 2, 3), F32), np.ones((1, 2, 4), F32)
    image[0, 0, place] = np.inf
    (found,) = run(compiled(function, arguments, device.target, generate_products=generate), device, arguments)
    np.testing.assert_array_equal(found, function(*arguments))


def test_the_filter_gradient_of_a_transposed_convolution_multiplies_no_zeros():
    def loss(kernel, image, cotangent):
        return (lax.conv_transpose(image, kernel, [2, 2], "SAME") * cotangent).sum()

    shapes = (4, 4, 256, 128), (64, 32, 32, 256), (64, 64, 64, 128)
    executable = compiled(jax.grad(loss), [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes], H100)
    (thunk,) = library_thunks(executable.thunks, Conv)
    assert thunk.call.strides == (2, 2)


def test_the_second_derivative_of_a_depthwise_convolution_slides_the_small_operand():
    def loss(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC, feature_group_count=48)
        return (y * y).sum()

    function = jax.grad(lambda x, kernel: (jax.grad(loss, 1)(x, kernel) ** 2).sum())
    graph = optimise(imported(function, [sample((16, 40, 40, 48)), sample((3, 3, 1, 48))]), H100, Options())
    assert not any(isinstance(node.op, LibraryOp) for node in graph.nodes)
    assert max(result.type.size for node in graph.nodes for result in node.results) <= 9 * 16 * 42 * 42 * 48


def test_a_buffer_that_is_too_small_is_refused():
    conv = Conv("output", F32, (1, 4, 4, 2), (2, 3, 3, 2), (1, 1), (1, 1), (0, 0), (0, 0))
    thunk = LibraryThunk(conv, (Slice(0, 0, 128), Slice(1, 0, 144)), (Slice(2, 0, 28),))
    with pytest.raises(DeviceError, match="tensor 2 spans 32 bytes"):
        numpy_convolution.numpy_convolution(conv, thunk)
