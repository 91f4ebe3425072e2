"""`jax.nn.dot_product_attention(implementation="cudnn")`, against JAX's own implementation in float64."""

from functools import partial

import attention_programs as programs
import jax
import numpy as np
import pytest
from attention_programs import inputs, with_gradients
from compiled_functions import compiled, error, in_float64, library_thunks, run
from imported_programs import sample
from pjrt_support import braze_device, output_of

from braze.ir.types import BF16
from braze.runtime.libraries.attention import Sdpa

LENGTHS = {"query_seq_lengths": np.int32([24, 17]), "key_value_seq_lengths": np.int32([9, 24])}
CASES = {
    "causal": ({"is_causal": True, "scale": 0.25}, inputs()),
    "window": ({"is_causal": True, "local_window_size": (5, 0)}, inputs(key_heads=2)),
    "bias": ({"is_causal": True}, (*inputs(key_heads=2), sample((1, 4, 24, 24), BF16))),
    "mask": ({"mask": sample((2, 1, 24, 24)) > -0.5}, inputs()),
    "lengths": (LENGTHS, inputs()),
}


@pytest.fixture(autouse=True)
def as_the_default_backend(monkeypatch):
    braze_device()
    monkeypatch.setattr("braze.jax_compat.attention.is_default", lambda: True)


def check(device, function, arguments):
    fused = partial(function, "cudnn")
    executable = compiled(fused, arguments, device.target, generate_products=False)
    calls = [thunk.call for thunk in library_thunks(executable.thunks, Sdpa)]
    assert bool(calls) == device.target.is_gpu
    wanted = in_float64(partial(function, "xla"), arguments)
    for index, pair in enumerate(zip(run(executable, device, arguments), wanted, strict=True)):
        assert error(*pair) < 5e-3, f"result {index}, of {calls}"
    return calls


@pytest.mark.parametrize(
    ("device", "name"),
    [(device, name) for device in ("host", "sim") for name in CASES]
    + [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("causal", "lengths")],
    indirect=["device"],
)
def test_with_gradients(device, name):
    settings, arguments = CASES[name]

    def function(implementation, *given):
        attend = partial(jax.nn.dot_product_attention, implementation=implementation, **settings)
        return with_gradients(attend, len(arguments))(*given)

    check(device, function, (sample(programs.SHAPE, BF16, 3), *arguments))


@pytest.mark.parametrize("device", ["host", "sim"], indirect=True)
def test_the_residual_under_vmap(device):
    def function(implementation, *given):
        return jax.vmap(partial(jax.nn.dot_product_attention, implementation=implementation, return_residual=True))(
            *given
        )

    check(device, function, inputs(shape=(3, *programs.SHAPE)))


def test_dropout_is_refused_by_name():
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    with pytest.raises(NotImplementedError, match="with dropout"):
        compiled(partial(dot_product_attention, dropout_rate=0.1), inputs(), None)


def test_through_the_plugin():
    script = """
        import jax, jax.numpy as jnp
        x = jnp.ones((1, 4, 2, 8), jnp.bfloat16)
        print(jax.grad(lambda v: jax.nn.dot_product_attention(x, x, v, implementation="cudnn").sum())(x).sum())
    """
    assert output_of(script, JAX_PLATFORMS="braze") == ["64"]


def test_a_backward_pass_in_pieces(gpu, monkeypatch):
    def function(implementation, *given):
        return with_gradients(partial(jax.nn.dot_product_attention, implementation=implementation), 3)(*given)

    monkeypatch.setattr("braze.passes.attention.calls._MOST_WORKSPACE", 1)
    assert check(gpu, function, (sample(programs.SHAPE, BF16, 3), *inputs(key_heads=2)))[1].cuts == (2, 2)
