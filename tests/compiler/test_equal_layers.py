"""A kernel is emitted once for steps of one structure, which must never join steps that differ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from braze.codegen import thunks
from braze.compiler import compile_source, pipeline
from braze.plan.fusion import keys
from braze.plan.schedules.gpu import GpuScheduler
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.target import H100

LAYERS = [
    lambda x, y, i: x - y,
    lambda x, y, i: y - x,
    lambda x, y, i: x - y.T,
    lambda x, y, i: x - x * y,
    lambda x, y, i: y - x * y,
    lambda x, y, i: x * 2,
    lambda x, y, i: x * 3,
    lambda x, y, i: x - x.sum(0, keepdims=True),
    lambda x, y, i: x - x.sum(1, keepdims=True),
    lambda x, y, i: x - x.max(1, keepdims=True),
    lambda x, y, i: x[i],
    lambda x, y, i: x[i[::-1]],
    lambda x, y, i: x[:, i],
    lambda x, y, i: x.at[i].add(y),
    lambda x, y, i: x.at[i].max(y),
    lambda x, y, i: (x.astype(jnp.bfloat16) * 2).astype(x.dtype),
]


def compiled(repeats):
    def model(*state):
        for layer in LAYERS * repeats:
            state = jax.lax.optimization_barrier((layer(*state), *state[1:]))
        return state[0]

    matrix = np.zeros((64, 64), np.float32)
    return compile_source(jax.jit(model).lower(matrix, matrix, np.zeros(64, np.int32)).as_text(), H100)


def unassembled(kernels, *_):
    return tuple(LoaderSpec("ptx", kernel.text.encode(), name, 0) for name, kernel in kernels)


@pytest.fixture
def emissions(monkeypatch):
    calls, emit = [], thunks.emit_kernel
    monkeypatch.setattr(thunks, "emit_kernel", lambda *arguments: calls.append(1) or emit(*arguments))
    monkeypatch.setattr(pipeline, "assemble_kernels", unassembled)
    return calls


def test_more_equal_layers_emit_nothing_more(emissions):
    compiled(2)
    few = len(emissions)
    compiled(4)
    assert len(emissions) == 2 * few


def test_more_equal_reductions_are_not_scheduled_again(emissions, monkeypatch):
    reductions, schedule = [], GpuScheduler.schedule
    monkeypatch.setattr(
        GpuScheduler, "schedule", lambda *both: reductions.extend(both[1].reductions) or schedule(*both)
    )
    compiled(4)
    assert len(reductions) == 3


def test_the_executable_is_that_of_scheduling_and_emitting_every_step(emissions, monkeypatch):
    shared = compiled(2)
    monkeypatch.setattr(keys.Key, "finished", lambda *_: object())
    assert compiled(2) == shared and len(shared.kernels) > len(LAYERS) // 2


def test_equal_sorts_are_emitted_once_and_others_apart(emissions, monkeypatch):
    def model(x, y):
        for order in [lambda x: x, lambda x: -x, lambda x: x * y, lambda x: x[::-1]] * 3:
            x = jax.lax.optimization_barrier(jnp.sort(order(x)))
        return x

    source = jax.jit(model).lower(*[np.zeros((64, 500), np.int32)] * 2).as_text()
    shared = compile_source(source, H100)
    assert len(emissions) == len(shared.kernels) == 4
    monkeypatch.setattr(keys.Key, "finished", lambda *_: object())
    assert compile_source(source, H100) == shared
