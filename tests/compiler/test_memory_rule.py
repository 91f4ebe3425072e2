"""All rewrites together raise a program's peak memory by at most 10% or 256 MB. These programs are only planned."""

import jax
import jax.numpy as jnp
import pytest
from compiled_functions import compiled, shaped
from jax import lax

from braze.compiler import pipeline
from braze.devices.host.target import host_target
from braze.runtime.target import H100

MB = 1 << 20
either_target = pytest.mark.parametrize("target", [H100, host_target()], ids=["gpu", "host"])


@pytest.fixture(autouse=True)
def without_code(monkeypatch):
    monkeypatch.setattr(pipeline, "assemble_kernels", lambda *_: ())


def saliency(x, w):
    """The activations of each layer fit the budget alone, and the gradient needs those of all layers."""

    def net(row):
        for layer in w:
            row = jnp.tanh(row @ layer)
        return row.sum()

    return lax.map(lambda row: jnp.linalg.norm(jax.grad(net)(row)), x)


def many_variances(a, b):
    """Each operand fits the budget alone, and all are normalised at the end."""
    operands = [jnp.sin(a[:, None] * b + shift) for shift in range(4)]
    spread = sum(x.var(0) for x in operands)
    return sum(x / spread for x in operands).sum(1)


def invariant_matrices(x, *weights):
    return lax.fori_loop(0, 9, lambda _, x: sum(jnp.exp(w) @ x for w in weights), x)


PROGRAMS = {
    "lax.map": (saliency, (200_000, 256), (6, 256, 256)),
    "a variance": (lambda a, b: jnp.var(jnp.sin(a[:, None] * b), 0), (20_000,), (20_000,)),
    "several variances": (many_variances, (7000,), (7000,)),
    "invariants": (invariant_matrices, (7000,), *[(7000, 7000)] * 3),
}


@either_target
@pytest.mark.parametrize("name", PROGRAMS)
def test_rewrites_keep_the_memory_that_a_program_has_bounded(name, target):
    function, *shapes = PROGRAMS[name]
    assert compiled(function, [shaped(*shape) for shape in shapes], target).arena_bytes <= 256 * MB


@either_target
def test_a_rewrite_that_fits_is_made_although_another_does_not(target):
    def both(x, w):
        return saliency(x, w), saliency(x[:5000], w)

    assert 10 * MB < compiled(both, [shaped(200_000, 256), shaped(6, 256, 256)], target).arena_bytes < 256 * MB


@either_target
def test_a_large_program_may_grow_by_a_tenth(target):
    def function(x, w, other):
        return invariant_matrices(x, w), other.sum()

    assert compiled(function, [shaped(10_000), shaped(10_000, 10_000), shaped(1 << 30)], target).arena_bytes > 256 * MB
