"""Every workload of the main suites, varied in size, in type and by JAX's transformations. It is a suite itself.

A variant is named as in `cumsum.odd`. Some make no sense, such as the gradient of a `while_loop`, and fail when they
are built or traced. `cliffs.py` leaves those out.
"""

import math
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import suites
from workloads.base import Inputs, Workload

__all__ = ["REGISTRY", "Inputs"]

_SMALLEST_EXTENT = 16
"""A smaller number among a workload's sizes is more often a count of layers or heads than an extent."""
_REPEATS = 4


def _resized(change, build, inputs):
    """Builds the workload with the first extent that it asks for changed."""
    ask, pending = inputs.size, [change]

    def edit(size):
        return pending.pop()(size) if pending and type(size) is int and size >= _SMALLEST_EXTENT else size

    inputs.size = lambda *sizes: jax.tree.map(edit, ask(*sizes))
    return build(inputs)


_smaller = partial(_resized, lambda size: size // _REPEATS)


def _is_float(array):
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > 1


def _retyped(build, inputs):
    """Float32 arguments become bfloat16, unless the largest argument is of another type. Then all become float32."""
    function, arguments = build(inputs)
    floats = list(filter(_is_float, jax.tree.leaves(arguments)))
    dtype = jnp.bfloat16 if max(floats, key=np.size).dtype == np.float32 else np.float32
    return function, jax.tree.map(lambda array: array.astype(dtype) if _is_float(array) else array, arguments)


def _repeated(transform, build, inputs):
    """Runs a smaller workload on several copies of its first argument. The others are shared."""
    function, (first, *shared) = _smaller(build, inputs)
    copies = jax.tree.map(lambda array: np.broadcast_to(array, (_REPEATS, *np.shape(array))), first)
    return lambda copies, *shared: transform(lambda first: function(first, *shared), copies), (copies, *shared)


def _differentiated(build, inputs):
    function, arguments = _smaller(build, inputs)
    leaves, structure = jax.tree.flatten(arguments)
    floats = tuple(index for index, leaf in enumerate(leaves) if _is_float(leaf))

    def loss(*leaves):
        results = filter(_is_float, jax.tree.leaves(function(*structure.unflatten(leaves))))
        return sum(jnp.square(result.astype(np.float32)).sum() for result in results)

    return jax.grad(loss, floats), tuple(leaves)


VARIATIONS = {
    "smaller": partial(_resized, lambda size: size // 8),
    "larger": partial(_resized, lambda size: 2 * size),
    "odd": partial(_resized, lambda size: size * 3 // 4 | 1),
    "retyped": _retyped,
    "vmap": partial(_repeated, lambda function, copies: jax.vmap(function)(copies)),
    "scan": partial(_repeated, jax.lax.map),
    "grad": _differentiated,
}
_UNCHECKED = ("retyped", "grad")
"""A workload's tolerance says nothing of these results."""


def _build(vary, workload, inputs):
    jax.config.update("jax_enable_x64", False)  # An earlier workload may have changed these.
    jax.config.update("jax_default_matmul_precision", None)
    return vary(workload.build, inputs)


REGISTRY = {}
for _suite in reversed(suites.MAIN):
    with suppress(ModuleNotFoundError):
        for _workload in suites.registry_of(_suite).values():
            for _kind, _vary in VARIATIONS.items():
                _name = f"{_workload.name}.{_kind}"
                _tolerance = math.inf if _kind in _UNCHECKED else _workload.tolerance
                REGISTRY[_name] = Workload(_name, _workload.group, partial(_build, _vary, _workload), _tolerance)
