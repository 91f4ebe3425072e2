"""Matmul descriptors on the devices that run on the CPU, against sums over explicit indices."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from devices.handmade import Draft

from braze.devices import open_device
from braze.errors import DeviceError
from braze.ir.types import BF16, F16, F32, F64, I8, I32
from braze.runtime.call import call
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.matmul import Matmul, MatrixLayout

both = pytest.mark.parametrize("name", ["host", "sim"])
START = 3  # elements before each matrix in its array


def layout(dtype, rows, columns, order="row", padding=0, shared=False):
    lines, length = (rows, columns) if order == "row" else (columns, rows)
    return MatrixLayout(dtype, rows, columns, order, length + padding, 0 if shared else lines * (length + padding) + 1)


def positions(layout, batch):
    return START + np.tensordot(layout.strides, np.indices((batch, layout.rows, layout.columns)), 1)


def multiply(name, matmul, arrays, in_place=False):
    """`arrays` are A, B, C, the bias and what D's array holds at first, each flat. Gives D's array."""
    device = open_device(name)
    draft = Draft(device, arrays, arrays[-1:])
    a, b, c, bias, _, d = (
        Slice(whole.allocation, START * array.itemsize, whole.size - START * array.itemsize)
        for whole, array in zip(draft.slices, [*arrays, arrays[-1]])
    )
    operands = [a, b] + [d if in_place else c] * (matmul.beta != 0) + [bias] * matmul.bias
    return call(draft.load(LibraryThunk(matmul, tuple(operands), (d,)), aliases=((0, 4),)), device, arrays)[0]


def check(name, matmul, in_place=False, activation=lambda x: x, rtol=0.0, atol=0.0, largest=4):
    """Small whole numbers make every sum exact, so only an epilogue needs a tolerance."""
    random = np.random.default_rng(0)
    layouts = matmul.a, matmul.b, matmul.d, layout(matmul.d.dtype, 1, matmul.d.columns, shared=True), matmul.d
    places = [positions(each, matmul.batch) for each in layouts]
    arrays = [
        random.integers(-largest, largest, place.max(initial=START) + 1).astype(each.dtype)
        for each, place in zip(layouts, places)
    ]
    if matmul.beta == 0 and matmul.d.dtype != I32:
        arrays[-1][places[-1]] = np.nan
    a, b, c, bias, d = (array[place].astype(F64) for array, place in zip(arrays, places))
    total = matmul.alpha * np.einsum("bik,bkj->bij", a, b) + matmul.beta * (d if in_place else c) + matmul.bias * bias
    expected = arrays[-1].copy()
    expected[places[-1]] = activation(total)
    actual = multiply(name, matmul, arrays, in_place)
    np.testing.assert_allclose(actual.astype(F64), expected.astype(F64), rtol=rtol, atol=atol, equal_nan=False)


@both
@pytest.mark.parametrize("orders", list(itertools.product(["row", "column"], repeat=3)), ids="-".join)
@pytest.mark.parametrize(("dtype", "compute"), [(F32, "f32"), (F64, "f64")])
@pytest.mark.parametrize(("m", "n"), [(5, 3), (1, 3), (5, 1)])
def test_orders_strides_and_scales(name, orders, dtype, compute, m, n):
    a, b, d = (layout(dtype, *shape, order, padding=2) for shape, order in zip([(m, 7), (7, n), (m, n)], orders))
    check(name, Matmul(3, a, b, d, compute, alpha=-0.5))
    for in_place in (False, True):
        check(name, Matmul(3, a, replace(b, batch_stride=0), d, compute, alpha=2.0, beta=-1.5), in_place)


@both
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [
        (1, 1, 1, 1),
        (2, 1, 9, 4),
        (2, 9, 1, 4),
        (2, 3, 4, 0),
        (2, 3, 1, 0),
        (2, 0, 4, 3),
        (0, 2, 2, 2),
        (777, 4, 5, 6),
        (2, 90, 80, 70),
    ],
)
def test_sizes(name, batch, m, n, k):
    for beta in (0.0, 1.0):
        check(name, Matmul(batch, layout(F32, m, k), layout(F32, k, n, "column"), layout(F32, m, n), "f32", beta=beta))


def gelu(x):
    return x / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@both
@pytest.mark.parametrize(("dtype", "rtol"), [(F32, 1e-6), (F16, 2**-10), (BF16, 2**-7)])
@pytest.mark.parametrize(("activation", "reference"), [("relu", lambda x: x.clip(0)), ("gelu", gelu)])
def test_epilogues(name, dtype, rtol, activation, reference):
    a, b, d = layout(dtype, 6, 4), layout(dtype, 4, 5), layout(dtype, 6, 5, padding=1)
    matmul = Matmul(2, a, b, d, "f32", alpha=0.125, beta=0.5, bias=True, activation=activation)
    check(name, matmul, activation=reference, rtol=rtol, atol=3e-7)


@pytest.mark.parametrize(("dtype", "result", "compute"), [(BF16, F32, "f32"), (F16, F32, "f32")])
def test_narrow_operands_are_summed_in_a_wide_type(dtype, result, compute):
    matmul = Matmul(1, layout(dtype, 3, 900), layout(dtype, 900, 4, "column"), layout(result, 3, 4), compute)
    check("sim", matmul, largest=128)


def test_int8_operands_must_be_laid_out_as_on_a_gpu():
    for order, message in ("row", "column-major B"), ("column", "multiples of 16"):
        with pytest.raises(DeviceError, match=message):
            check("sim", Matmul(1, layout(I8, 3, 16), layout(I8, 16, 16, order), layout(I32, 3, 16), "i32"))


def test_tf32_rounds_the_operands():
    signalling_nan = np.array(0x7F800001, np.uint32).view(F32)
    values = np.array([1 + 2**-10, 1 + 2**-12, -(1 + 3 * 2**-12), np.inf, signalling_nan], F32)
    a, one = (np.concatenate([np.zeros(START, F32), part]) for part in (values, np.ones(1, F32)))
    matmul = Matmul(1, layout(F32, 5, 1), layout(F32, 1, 1), layout(F32, 5, 1), "tf32")
    rounded = multiply("sim", matmul, [a, one, a, one, a])[START:]
    np.testing.assert_array_equal(rounded, [1 + 2**-10, 1, -(1 + 2**-10), np.inf, np.nan])


SQUARE = layout(F32, 4, 4)
A, B, D = (Slice(index, 0, 64) for index in range(3))


@pytest.mark.parametrize(
    ("change", "operands", "message"),
    [
        ({"batch": 2}, (A, B), "A spans 132 bytes, but its slice has 64"),
        ({"d": layout(F32, 4, 4, padding=1)}, (A, B), "D spans 76 bytes"),
        ({"bias": True}, (A, B, Slice(0, 0, 12)), "bias spans 16 bytes"),
        ({"bias": True, "d": layout(F32, 4, 4, "column")}, (A, B, A), "not row-major"),
        ({"b": layout(F32, 3, 4)}, (A, B), "multiplies 4x4 by 3x4"),
        ({"a": replace(SQUARE, leading_stride=3)}, (A, B), "leading stride of 3"),
        ({"a": layout(F16, 4, 4)}, (Slice(0, 1, 32), B), "not aligned"),
        ({"beta": 1.0}, (A, B), "a slice for each of A, B, C, D"),
        ({}, (A, D), "writes D over B"),
    ],
)
def test_sim_refuses_a_bad_descriptor(change, operands, message):
    matmul = replace(Matmul(1, SQUARE, SQUARE, SQUARE, "f32"), **change)
    array = np.zeros(16, F32)
    with pytest.raises(DeviceError, match=message):
        Draft(open_device("sim"), [array, array], [array]).load(LibraryThunk(matmul, operands, (D,)))
