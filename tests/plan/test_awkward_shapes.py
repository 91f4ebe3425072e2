"""Large arrays with a short, odd axis get schedules of their own, which small ones are given here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, run

from braze.cost.tuning import Tuning

AS_IF_LARGE = Tuning(smallest_held_domain=0, smallest_ragged_domain=0, fewest_records=0, smallest_tiled_domain=1 << 30)
PROGRAMS = {
    "reversed axes": (jnp.transpose, (3, 301, 7)),
    "channels first": (lambda x: 2 * x.transpose(0, 2, 1), (5, 204, 3)),
    "a short scan": (lambda x: x.cumsum(0), (7, 404)),
    "softmax": (jax.nn.softmax, (301, 10)),
    "argmax": (lambda x: x.argmax(1), (301, 11)),
    "any": (lambda x: (x > 1.5).any(1), (301, 13)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_they_agree_with_stock_jax(gpu, name):
    function, shape = PROGRAMS[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    special, usual = (compiled(function, [x], gpu.target, tuning=tuning) for tuning in (AS_IF_LARGE, Tuning()))
    assert [kernel.image for kernel in special.kernels] != [kernel.image for kernel in usual.kernels]
    np.testing.assert_allclose(run(special, gpu, [x])[0], function(jnp.asarray(x)), 1e-5, 1e-6)


@pytest.mark.parametrize("shape", [(19, 33, 35), (9, 64, 36), (40, 17, 50)])
def test_a_small_ragged_plane_is_transposed_whole(gpu, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    executable = compiled(lambda x: x.mT + 1, [x], gpu.target)
    assert executable.thunks[0].spec.work.group_count == shape[0]
    np.testing.assert_array_equal(run(executable, gpu, [x])[0], x.swapaxes(1, 2) + 1)


def test_a_few_long_sums_of_reused_elements_fill_the_device(gpu):
    def by_feature(x, weights):
        return (weights[..., None] * (x[:, None] - x) ** 2).sum((0, 1))

    random = np.random.default_rng(0)
    arguments = random.standard_normal((900, 8), np.float32), random.random((900, 900), np.float32)
    executable = compiled(by_feature, arguments, gpu.target)
    assert executable.thunks[0].spec.work.group_count >= gpu.target.cores
    wanted = by_feature(*(each.astype(np.float64) for each in arguments))
    np.testing.assert_allclose(run(executable, gpu, arguments)[0], wanted, 1e-5)


@pytest.mark.parametrize("digits", [(32, 4, 2), (17, 5, 3)])
def test_short_axes_make_up_a_row_of_a_transposed_tile(gpu, digits):
    x = np.random.default_rng(0).standard_normal((*digits, 3, 50), np.float32)
    executable = compiled(lambda x: x.transpose(3, 4, 0, 2, 1) + 1, [x], gpu.target)
    assert "transpose" in executable.kernels[0].entry
    np.testing.assert_array_equal(run(executable, gpu, [x])[0], x.transpose(3, 4, 0, 2, 1) + 1)
