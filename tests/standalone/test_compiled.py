import copy
import gc
import pickle
import re
import weakref
from contextlib import suppress
from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from standalone.programs import WEIGHTS, X, assert_layer, forms, text_of

import braze
from braze.devices import open_device
from braze.errors import BrazeError, DeviceError, UnsupportedError
from braze.ir.types import BF16, TensorType
from braze.runtime.arrays import DeviceArray
from braze.runtime.memory.dlpack import SharedArray


@pytest.fixture(scope="module")
def layer():
    return braze.compile(forms()["text"], "host")


class Foreign:
    """An array that can be read only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class View:
    """Part of an array on a device, as another library would lend it."""

    def __init__(self, array, first, shape, strides):
        self.array, self.first, self.shape, self.strides = array, first, shape, strides
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None):
        start = self.array.address + 4 * self.first
        return Strided(self.array, start, TensorType(self.shape, self.array.dtype), self.strides).capsule(
            self.__dlpack_device__()
        )


class Strided(SharedArray):
    @property
    def __array_interface__(self):
        return super().__array_interface__ | {"strides": tuple(4 * stride for stride in self.strides)}


def test_inputs_by_position_name_or_tree(layer):
    assert_layer(layer(X, weights=WEIGHTS))
    assert_layer(layer(arg1=WEIGHTS, arr_0=X))
    assert_layer(layer({"b": [WEIGHTS], "a": X, "c": None}))


def test_inputs_in_any_layout(layer):
    assert_layer(layer(np.asfortranarray(X), WEIGHTS.astype(">f4")))
    assert_layer(layer(Foreign(X[::-1]), Foreign(np.asfortranarray(WEIGHTS))), X[::-1])


def test_scalars_and_narrow_types():
    scale = braze.compile(text_of(lambda x, by, n: x * by + n, X.astype(BF16), BF16.type(1), 1), "host")
    (result,) = scale(jnp.ones(X.shape, BF16), 2, 3)
    assert result.dtype == BF16 and (result == 5).all()
    with pytest.raises(BrazeError, match=r"expects int32\[\] for n, but was given float64\[\]"):
        scale(X.astype(BF16), 2, 3.5)
    with pytest.raises(BrazeError, match="for n: Python int"):
        scale(X.astype(BF16), 2, 2**40)


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ([X], {}, "jit_layer takes 2 inputs (x: float32[6,8], weights: float32[8,4]), but was given 1"),
        ([X, WEIGHTS, X], {}, "but was given 3"),
        ([X], {"w": WEIGHTS}, "weights: float32[8,4]), and none is called 'w'"),
        ([], {"x": X}, "but was not given weights: float32[8,4]"),
        ([X], {"x": X}, "but was given x twice"),
        ([X.T, WEIGHTS], {}, "jit_layer expects float32[6,8] for x, but was given float32[8,6]"),
        ([X, WEIGHTS.astype(float)], {}, "expects float32[8,4] for weights, but was given float64[8,4]"),
        ([X, "weights"], {}, "for weights: a str is neither"),
    ],
)
def test_wrong_inputs_say_what_was_expected(layer, arrays, named, message):
    with pytest.raises(BrazeError, match=re.escape(message)):
        layer(*arrays, **named)


def test_results_stay_on_the_device_and_are_never_overwritten(device, monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)
    step = braze.compile(text_of(lambda x: 2 * x, X, donate_argnums=0), device.target)
    gc.collect()
    DeviceArray(device, TensorType((), X.dtype))
    in_use = device.pool.statistics().bytes_in_use
    (first,) = step.on_device(X)
    (second,) = step.on_device(Foreign(first))
    np.testing.assert_array_equal([first, second, *step(second)], [2 * X, 4 * X, 8 * X])

    whole = DeviceArray.holding(device, np.arange(99, dtype=np.float32))
    np.testing.assert_array_equal(step(View(whole, 1, X.shape, (8, 1)))[0].ravel(), 2 * np.arange(1, 49))
    np.testing.assert_array_equal(step(View(whole, 5, X.shape, (-1, 6)))[0][::-1].T.ravel(), 2 * np.arange(48))
    del first, second, whole, step
    gc.collect()
    DeviceArray(device, TensorType((), X.dtype))
    assert device.pool.statistics().bytes_in_use <= in_use


def test_a_shared_result_outlives_its_array(layer):
    sums = np.from_dlpack(layer.on_device(X, WEIGHTS)[0])
    layer(-X, WEIGHTS)
    np.testing.assert_array_equal(sums, layer(X, WEIGHTS)[0])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_result_outlives_it(layer, duplicate):
    sums = duplicate(layer.on_device(X, WEIGHTS)[0])
    layer(-X, WEIGHTS)
    np.testing.assert_array_equal(sums, layer(X, WEIGHTS)[0])


def test_a_copy_of_borrowed_memory_keeps_it_until_it_has_ended():
    device, x = open_device("host"), X.copy()
    array = DeviceArray.holding(device, SharedArray(x, x.ctypes.data, TensorType(x.shape, x.dtype)))
    given, x = weakref.ref(x), None
    assert given() is not None
    np.testing.assert_array_equal(array, X)
    DeviceArray(device, array.type)
    assert given() is None


@pytest.mark.parametrize("failure", [KeyboardInterrupt, DeviceError])
def test_a_call_that_cannot_wait_keeps_its_inputs_until_it_has_ended(monkeypatch, failure):
    program, x = braze.compile(text_of(jnp.sum, X), "host"), X.copy()
    fence = open_device("host").fence()
    with monkeypatch.context() as patch, suppress(failure):
        patch.setattr(type(fence), "wait", Mock(side_effect=failure))
        program(x)
    given, x = weakref.ref(x), x.copy()
    assert given() is not None
    open_device("host").fence().wait()
    program(x)
    assert given() is None


def test_an_executable_and_a_refusal_can_go_to_another_process(layer):
    layer(X, WEIGHTS)
    received, refusal = pickle.loads(pickle.dumps([layer, UnsupportedError("this", "f.py:1")]))
    assert_layer(received(X, WEIGHTS))
    assert (type(refusal), str(refusal)) == (UnsupportedError, "Braze cannot compile this (at f.py:1)")


def test_rng_draws_anew_without_jax():
    draw = braze.compile(
        """func.func @main(%low: tensor<f32>, %high: tensor<f32>) -> tensor<9xf32> {
          %shape = stablehlo.constant dense<9> : tensor<1xi64>
          %x = stablehlo.rng %low, %high, %shape, distribution = UNIFORM
            : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<9xf32>
          return %x : tensor<9xf32>
        }""",
        "host",
    )
    assert len({*draw(0, 1)[0], *draw(0, 1)[0]}) == 18


@pytest.mark.parametrize(("target", "message"), [("sm_91", "it may be cuda, sm_75"), ("sm_90:x", "number of cores")])
def test_unknown_targets(target, message):
    with pytest.raises(BrazeError, match=message):
        braze.compile(forms()["text"], target)
