"""Arrays with more elements than 32 bits can count. Each program makes its data, and counts its right results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, run

from braze.compiler.targets import resolve_target
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.devices.sim.checks import check_executable
from braze.ir.types import BF16, F32, U8
from braze.runtime.target import H100

stored = jax.lax.optimization_barrier
ODD, EVEN = (140_001, 32_003), (69_632, 32_768)
"""Past 2³² and 2³¹. Only the second allows vectors."""
LONG = 9, 250_000_000
ROW = 18_001, 32_003
"""Flattened, past the longest row that can be merged."""


def element(row, column):
    """Below 61, and with no period that divides a power of two."""
    return (row % 59 * 7 + column % 53 * 5 + row // 59) % 61


def grid(shape):
    return [jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1)]


def data(shape, dtype=U8):
    return stored(element(*grid(shape)).astype(dtype))


def pair(found, wanted):
    return (stored(found).astype(jnp.int32) == wanted).sum(-1), found.shape[-1]


def mapped(shape):
    return pair(data(shape) * 3 + data(shape)[::-1], 3 * element(*grid(shape)) + element(*grid(shape))[::-1])


def transposed(shape):
    return pair(data(shape).T, element(*grid(shape[::-1])[::-1]))


def reduced(axis):
    return lambda shape: pair(data(shape).sum(axis, dtype=jnp.uint32), element(*grid(shape)).sum(axis))


def searched(shape):
    row, column = grid(shape)
    return pair(stored((column == row * 3 % shape[1]).astype(U8)).argmax(1), row[:, 0] * 3 % shape[1])


def normalised(shape):
    x = data(shape)
    return pair(x.max(1, keepdims=True) - x, element(*grid(shape)).max(1, keepdims=True) - element(*grid(shape)))


def scanned(axis):
    def program(shape):
        at = grid(shape)
        steps = stored((at[1 - axis] % 251).astype(U8))
        return pair(jax.lax.cumsum(steps, axis), at[1 - axis] % 251 * ((at[axis] + 1) % 256) % 256)

    return program


def scanned_whole(shape):
    row, column = grid(shape)
    counts = jax.lax.cumsum(stored(jnp.ones(shape, U8)).ravel(), 0)
    return pair(counts.reshape(shape), (row * (shape[1] % 256) + column + 1) % 256)


def gathered(shape):
    row, column = grid(shape)
    return pair(data(shape)[stored(shape[0] - 1 - row[:, 0])], element(shape[0] - 1 - row, column))


def picked(shape):
    row = jnp.arange(shape[0])
    return pair(data(shape)[stored(row), stored(row * 5 % shape[1])], element(row, row * 5 % shape[1]))


def scattered(shape):
    row, column = grid(shape)
    places = stored(shape[0] - 1 - row[:, 0] // 2)
    wanted = element(row, column) + jnp.clip(shape[0] - 2 * (shape[0] - 1 - row), 0, 2) * (column % 7)
    return pair(data(shape, BF16).at[places].add(stored((column % 7).astype(BF16))), wanted)


def updated(shape):
    row, column = grid(shape)
    x = jax.lax.dynamic_update_slice(data(shape), jnp.full((2, shape[1]), 99, U8), (stored(shape[0] - 2), 0))
    return pair(x, jnp.where(row >= shape[0] - 2, 99, element(row, column)))


def shuffled(shape):
    """Each of the numbers below its size, once."""
    row, column = grid(shape)
    return stored(((shape[0] - 1 - row) * shape[1] + column * 7 % shape[1]).ravel())


def sorted_whole(shape):
    row, column = grid(shape)
    return pair(jnp.sort(shuffled(shape)).reshape(shape), row * shape[1] + column)


def selected(shape):
    x = shuffled(shape)
    return pair(x[jax.lax.top_k(x, 9)[1]], x.size - 1 - jnp.arange(9))


def selector(depth, width):
    """Multiplying by it picks the term `column % depth`."""
    term, column = grid((depth, width))
    return stored((term == column % depth).astype(BF16))


def outer_product(depth, consume=lambda x: x):
    def program(shape):
        row, column = grid(shape)
        product = data((shape[0], depth), BF16) @ selector(depth, shape[1])
        return pair(consume(product), consume(element(row, column % depth)))

    return program


def inner_product(width):
    def program(shape):
        picks = stored(jnp.eye(shape[1], width, k=width - shape[1], dtype=BF16))
        row, column = grid((shape[0], width))
        return pair(data(shape, BF16) @ picks, element(row, column + shape[1] - width))

    return program


def shallow_product_with_side(shape):
    row, column = grid(shape)
    product = jnp.dot(data((shape[0], 16), BF16), selector(16, shape[1]), preferred_element_type=F32)
    return pair((product + data(shape)).sum(1), (element(row, column % 16) + element(row, column)).sum(1))


CASES = {
    "map": (mapped, ODD),
    "transpose": (transposed, ODD),
    "transpose by vectors": (transposed, EVEN),
    "reduce rows": (reduced(1), ODD),
    "reduce columns": (reduced(0), EVEN),
    "reduce long rows": (reduced(1), LONG),
    "argmax": (searched, ODD),
    "normalise": (normalised, EVEN),
    "normalise long rows": (normalised, (4400, 500_000)),
    "scan rows": (scanned(1), ODD),
    "scan columns": (scanned(0), EVEN),
    "scan one row": (scanned_whole, EVEN),
    "sort one row": (sorted_whole, ROW),
    "select from one row": (selected, ROW),
    "gather rows": (gathered, ODD),
    "gather elements": (picked, ODD),
    "scatter": (scattered, EVEN),
    "deterministic scatter": (scattered, EVEN),
    "update a slice": (updated, ODD),
    "library product": (outer_product(512), EVEN),
    "library operand": (inner_product(16), EVEN),
    "generated product": (outer_product(2), EVEN),
    "generated operand": (inner_product(1), EVEN),
    "shallow product that stores": (outer_product(16, lambda x: abs(x - 30)), EVEN),
    "shallow product that reads": (shallow_product_with_side, ODD),
}


def built(name, target, shape=None):
    program, huge = CASES[name]
    return compiled(lambda: program(shape or huge), (), target, tuning=Tuning(deterministic="deterministic" in name))


def check(name, device, shape=None):
    right, length = run(built(name, device.target, shape), device, ())
    np.testing.assert_array_equal(right, length)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_is_right_on_a_gpu(name):
    device = open_device("cuda")
    check(name, device)
    device.pool.trim()


@pytest.mark.parametrize("name", CASES)
def test_is_right_when_small_and_assembles_when_huge(name):
    check(name, open_device("host"), (71, 40))
    executable = built(name, H100)
    check_executable(executable, H100)
    assert executable.arena_bytes > 2**31


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("shallow")])
def test_a_huge_product_assembles_for_older_gpus(name):
    check_executable(executable := built(name, target := resolve_target("sm_80")), target)
    assert any("sweep" in kernel.entry or "tiled_dot" in kernel.entry for kernel in executable.kernels)


@pytest.mark.parametrize(("name", "kernel"), [("sort one row", "distribute"), ("select from one row", "sort_tiles")])
def test_a_huge_row_is_not_left_to_a_sorting_network(name, kernel):
    assert any(kernel in each.entry for each in built(name, H100).kernels)
