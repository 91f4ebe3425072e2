"""Keeps a call out of jaxlib's fast path if it moves an array from Braze to another backend.

There jaxlib waits for the download without letting go of the GIL, which the download needs. Its slow path does let go.
It remembers the choice for those devices of the arguments, so other calls of the same function stay fast.
"""

from collections.abc import Callable
from typing import Any

import jax

from braze.jax_compat import private_names
from braze.jax_compat.plugin import is_braze


def _unless_moving(fast_path: Any, arguments: Any) -> Any:
    if fast_path is None:
        return None
    leaves = jax.tree.leaves((arguments, fast_path.const_args))
    arrays: list[Any] = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    clients = {device.client for array in arrays for device in array.sharding.device_set}
    return None if any(map(is_braze, clients - {fast_path.xla_executable.client})) else fast_path


def register_dispatch() -> None:
    with private_names():
        from jax._src import pjit
        from jaxlib import _jax

        fast_path_for, make_caller = pjit._get_fastpath_data, _jax.pjit

    def for_jitted(executable: Any, results: Any, arguments: Any, *rest: Any, **settings: Any) -> Any:
        return _unless_moving(fast_path_for(executable, results, arguments, *rest, **settings), arguments)

    def caller(name: str, function: Any, slow_path: Callable[..., Any], *rest: Any, **settings: Any) -> Any:
        def for_compiled(*arguments: Any, **named: Any) -> Any:
            results, fast_path, *others = slow_path(*arguments, **named)
            return results, _unless_moving(fast_path, (arguments, named)), *others

        return make_caller(name, function, for_compiled if function is None else slow_path, *rest, **settings)

    pjit._get_fastpath_data, _jax.pjit = for_jitted, caller  # type: ignore[assignment]
