"""Tells JAX the layouts of a compiled function's arrays, which are all row-major, also where it may choose them."""

from collections.abc import Sequence
from typing import Any

from braze.ir.types import TensorType, elements_per_byte
from braze.jax_compat import divert, private_names
from braze.jax_compat.identity import is_on_braze
from braze.jax_compat.plugin import is_braze

with private_names():
    from jax._src import array, core, stages
    from jax._src.layout import Format, Layout


def _row_major(avals: Sequence[Any]) -> list[Any]:
    """A random key is stored as an array of words."""
    ranks = [0 if aval is core.abstract_token else core.physical_aval(aval).ndim for aval in avals]
    return [Layout(tuple(range(rank)), ()) for rank in ranks]


def _is_on_braze(compiled: Any) -> bool:
    """What XLA has compiled for a topology has no client."""
    client = getattr(compiled._executable.xla_executable, "client", None)
    return client is not None and is_braze(client)


def _is_packed(x: Any) -> bool:
    return is_on_braze(x) and not x.is_deleted() and elements_per_byte(x.dtype) > 1


def _packed_size(x: Any) -> int:
    """jaxlib counts a byte for each element, unless the layout names their width."""
    return TensorType(x.sharding.shard_shape(x.shape), x.dtype).nbytes * x.sharding.num_devices


def register_layouts() -> None:
    """They are worked out only on request, so compiling and calling check none."""
    with private_names():
        inputs = stages.Compiled._input_layouts_flat

    def of_inputs(compiled: Any) -> list[Any]:
        executable, constants = compiled._executable, len(compiled._params.const_args)
        layouts, kept = iter(_row_major(executable.in_avals[constants:])), executable._kept_var_idx
        return [next(layouts) if index in kept else None for index, _ in enumerate(inputs(compiled), constants)]

    def of_outputs(compiled: Any) -> list[Any]:
        executable = compiled._executable
        return list(map(Format, _row_major(executable.out_avals), executable._out_shardings))

    with private_names():
        divert(stages.Compiled, "_input_layouts_flat", _is_on_braze, of_inputs)
        divert(stages.Compiled, "_output_formats_flat", _is_on_braze, of_outputs)
        divert(array.ArrayImpl, "on_device_size_in_bytes", _is_packed, _packed_size)
