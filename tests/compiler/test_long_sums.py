"""Long sums and cumulative sums of terms that are alike, whose rounding errors all lean one way."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from compiled_functions import compiled, error, normal, run

from braze.ir.types import F32, F64


def on_two_cores(device, function, x):
    """Few cores give each thread a long share even of a small array."""
    executable = compiled(function, [x], replace(device.target, cores=2))
    return run(replace(executable, target=device.target), device, [x])


@pytest.mark.parametrize(
    ("shape", "axis"), [((16_000,), 0), ((600_000,), 0), ((1000, 2048), 0), ((6, 16_000), 1), ((16_000, 3), 0)]
)
def test_the_deviation_of_pressures_in_pascals(device, shape, axis):
    x = normal(*shape, mean=101_325, spread=0.1)
    mean, deviation = on_two_cores(device, lambda x: (x.mean(axis), x.std(axis)), x)
    np.testing.assert_allclose(mean, x.mean(axis, F64), rtol=2e-7)
    np.testing.assert_allclose(deviation, x.std(axis, F64), rtol=0.03)


def test_a_sum_of_columns_in_the_pass_that_sums_the_rows(device):
    x = np.full((20_000, 64), 0.1, F32)
    _, columns = on_two_cores(device, lambda x: (x / x.sum(1, keepdims=True), x.sum(0)), x)
    np.testing.assert_allclose(columns, x.sum(0, F64), rtol=5e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 2e-7), (F64, 4e-16)])
@pytest.mark.parametrize(("shape", "axis"), [((2, 600_000), 1), ((9, 2000), 1), ((20_000, 32), 0)])
def test_a_cumulative_sum_does_not_drift(device, shape, axis, dtype, tolerance):
    x = np.full(shape, 0.1, dtype)
    with jax.enable_x64():
        (got,) = on_two_cores(device, lambda x: x.cumsum(axis), x)
    assert error(got, (np.indices(shape)[axis] + 1.0) * x) < tolerance
