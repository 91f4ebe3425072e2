"""Matrix products and convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import check, check_text, nodes, program, sample
from jax import lax

from braze.ir import ops
from braze.ir.types import BF16, F16, F32, F64, I8, I32

Preset = lax.DotAlgorithmPreset


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.float32, np.complex64])
def test_dimension_numbers(dtype):
    def function(x, y):
        numbers = (([3, 0], [1, 2]), ([2], [0])), (([], []), ([], [])), (([], []), ([0, 2], [2, 0]))
        return [lax.dot_general(x, y, each) for each in numbers]

    check(function, sample((2, 3, 4, 5), dtype), sample((4, 5, 2, 3), dtype))


def only_product(source):
    (node,) = nodes(source, ops.Dot)
    return node.operands[0].dtype, node.op.dtype, node.op.precision


@pytest.mark.parametrize(
    ("precision", "wanted"),
    [
        (None, (F32, F32, "default")),
        ("high", (F32, F32, "tf32")),
        (("default", "highest"), (F32, F32, "full")),
        (Preset.F32_F32_F32, (F32, F32, "full")),
        (Preset.TF32_TF32_F32, (F32, F32, "tf32")),
        (Preset.TF32_TF32_F32_X3, (F32, F32, "full")),
        (Preset.BF16_BF16_F32, (BF16, F32, "default")),
        (Preset.BF16_BF16_F32_X6, (F32, F32, "full")),
        (Preset.F16_F16_F32, (F16, F32, "default")),
        (Preset.F64_F64_F64, (F64, F64, "default")),
    ],
)
def test_precision_and_algorithms(precision, wanted):
    x = sample((4, 4))
    with jax.enable_x64():
        traced = jax.jit(partial(jnp.dot, precision=precision)).trace(x, x)
        assert only_product(traced.lower(lowering_platforms=("cuda",)).as_text()) == wanted


@pytest.mark.parametrize(
    ("names", "dtypes", "wanted"),
    [
        ("i8 i8 i32", (I8, I8), (I8, I32)),
        ("i8 ui8 i32", (I8, np.uint8), (I32, I32)),
        ("i8 bf16 f32", (I8, BF16), (F32, F32)),
        ("bf16 bf16 f32", (BF16, BF16), (BF16, F32)),
        ("bf16 f16 f32", (BF16, F16), (F32, F32)),
        ("f32 f32 bf16", (F32, F32), (F32, F32)),
        ("f32 f32 f64", (F32, F32), (F64, F64)),
        ("f8E4M3FN f8E5M2 f32", (jnp.float8_e4m3fn, jnp.float8_e5m2), (jnp.float8_e4m3fn, F32)),
    ],
)
def test_mixed_types(names, dtypes, wanted):
    left, right, result = (f"tensor<3x3x{name}>" for name in names.split())
    body = f"%r = stablehlo.dot_general %x, %y, contracting_dims = [1] x [0] : ({left}, {right}) -> {result}"
    text = program(f"%x: {left}, %y: {right}", body, f"%r : {result}")
    check_text(text, *(sample((3, 3), dtype) for dtype in dtypes))
    assert only_product(text)[:2] == wanted


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((2, 3, 7), (4, 3, 2), {"window_strides": [2], "padding": [(-1, 3)], "rhs_dilation": [2]}),
        ((2, 4, 5, 4), (6, 2, 2, 3), {"window_strides": [1, 2], "padding": "SAME", "feature_group_count": 2}),
        ((2, 3, 5), (3, 1, 3), {"window_strides": [1], "padding": "VALID", "feature_group_count": 3}),
        ((4, 2, 5), (6, 2, 3), {"window_strides": [1], "padding": [(2, 1)], "batch_group_count": 2}),
        ((1, 2, 3, 3), (2, 2, 3, 2), {"window_strides": [1, 1], "padding": [(2, 1), (0, 0)], "lhs_dilation": [2, 3]}),
        ((3, 4), (2, 4), {"window_strides": [], "padding": []}),
        ((2, 2, 0), (3, 2, 2), {"window_strides": [1], "padding": [(2, 2)]}),
        ((2, 6, 3), (2, 3, 4), {"window_strides": [2], "padding": "SAME", "dimension_numbers": ("NWC", "WIO", "CNW")}),
    ],
)
def test_convolutions_and_their_gradients(image, kernel, settings):
    def function(image, kernel):
        result, pullback = jax.vjp(partial(lax.conv_general_dilated, **settings), image, kernel)
        return result, pullback(result)

    check(function, sample(image, F64), sample(kernel, F64))


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_convolutions_of_other_types(dtype):
    function = partial(lax.conv, window_strides=[1], padding="SAME")
    check(function, sample((2, 3, 5), dtype), sample((2, 3, 2), dtype))


def test_window_reversal():
    image, kernel, result = "tensor<1x2x4x5xf32>", "tensor<3x2x2x3xf32>", "tensor<1x3x3x3xf32>"
    body = f"""%r = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1],
        window = {{reverse = [false, true]}} {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}
        : ({image}, {kernel}) -> {result}"""
    check_text(
        program(f"%x: {image}, %k: {kernel}", body, f"%r : {result}"), sample((1, 2, 4, 5)), sample((3, 2, 2, 3))
    )
