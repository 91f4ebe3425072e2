"""On a GPU that drives a display, no loop becomes a kernel that could outlast the watchdog."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from compiled_functions import compiled

from braze.runtime.target import SIMULATED_H100

LOOPS = {
    "short": lambda x: jax.lax.fori_loop(0, 1000, lambda _, x: x * x + 3, x),
    "long": lambda x: jax.lax.fori_loop(0, 10**9, lambda _, x: x * x + 3, x),
    "unknown": lambda x: jax.lax.while_loop(lambda x: x != 0, lambda x: x * 3, x),
}


@pytest.mark.parametrize("watchdog", [False, True])
@pytest.mark.parametrize("length", LOOPS)
def test_only_a_short_loop_is_one_kernel(length, watchdog):
    executable = compiled(LOOPS[length], [np.uint32(1)], replace(SIMULATED_H100, has_watchdog=watchdog))
    has_loop = any(hasattr(thunk, "body") for thunk in executable.thunks)
    assert has_loop == (watchdog and length != "short")
