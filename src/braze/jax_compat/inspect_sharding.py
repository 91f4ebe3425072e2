"""`jax.debug.inspect_array_sharding`, whose function the partitioner calls as it compiles."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from braze.jax_compat import private_names

with private_names():
    from jax._src.lib import xla_client

_xla: Any = xla_client
_functions: WeakValueDictionary[bytes, Callable[[Any], None]] = WeakValueDictionary()
"""The callbacks, by the bytes that stand for each in a program. JAX keeps them alive."""


def report_sharding(key: bytes, sharding: str) -> None:
    if function := _functions.get(key):
        function(_xla.HloSharding.from_string(sharding))


def register_inspection() -> None:
    with private_names():
        encode = _xla.encode_inspect_sharding_callback

    def remembering(function: Callable[[Any], None]) -> bytes:
        _functions[key := encode(function)] = function
        return key

    _xla.encode_inspect_sharding_callback = remembering
