"""A JAX function as the program that the backend would be given, whether or not Braze is the backend."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from braze.jax_compat import private_names
from braze.jax_compat.plugin import PLATFORM, register_capabilities


def lower(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[str, list[np.ndarray] | None]:
    """The program, and a value for each of its parameters; None if some argument is only a shape.

    A function that is already jitted keeps its static and donated arguments.
    """
    jax.devices()  # which makes the platform known to JAX
    register_capabilities()
    jitted: Any = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    lowered = jitted.trace(*arguments).lower(lowering_platforms=(PLATFORM,))
    with private_names():
        from jax._src.pjit import _infer_params

        _, given = _infer_params(jitted._fun, jitted._jit_info, tuple(arguments), {})
        values = [*lowered._lowering.const_args, *given]
        kept = [values[index] for index in sorted(lowered._lowering.compile_args["kept_var_idx"])]
        tokens = [np.zeros(0, bool)] * len(lowered._lowering.compile_args["ordered_effects"])
    is_abstract = any(isinstance(value, jax.ShapeDtypeStruct) for value in kept)
    return lowered.as_text(debug_info=True), None if is_abstract else tokens + list(map(_in_numpy, kept))


def _in_numpy(value: Any) -> np.ndarray:
    dtype = jax.typeof(value).dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(value))
    return np.asarray(value, dtype)
