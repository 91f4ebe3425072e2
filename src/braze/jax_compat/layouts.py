"""Tells JAX the layouts of a compiled function's arrays, which are row-major unless the user has asked for another."""

from collections.abc import Sequence
from typing import Any

from braze.ir.types import TensorType, elements_per_byte
from braze.jax_compat import divert, private_names
from braze.jax_compat.identity import is_on_braze
from braze.jax_compat.plugin import is_braze

with private_names():
    from jax._src import array, core, stages
    from jax._src.interpreters import pxla
    from jax._src.layout import Format, Layout


def _unless_row_major(asked: Any) -> Any:
    """JAX checks no argument against None, which leaves that to the plugin."""
    is_special = isinstance(asked, Layout) and list(asked.major_to_minor) != sorted(asked.major_to_minor)
    return Layout(asked.major_to_minor, ()) if is_special else None


def _granted(executable: Any, of_inputs: Sequence[Any], of_outputs: Sequence[Any], *_: Any) -> Any:
    return tuple(map(_unless_row_major, of_inputs)), tuple(map(_unless_row_major, of_outputs))


def _spelled_out(layouts: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    """A random key is stored as an array of words."""
    ranks = [0 if aval is core.abstract_token else core.physical_aval(aval).ndim for aval in avals]
    return [layout or Layout(tuple(range(rank)), ()) for layout, rank in zip(layouts, ranks, strict=True)]


def _is_of_braze(executable: Any, *_: Any) -> bool:
    """What XLA has compiled for a topology has no client."""
    client = getattr(executable, "client", None)
    return client is not None and is_braze(client)


def _is_on_braze(compiled: Any) -> bool:
    return _is_of_braze(compiled._executable.xla_executable)


def _is_packed(x: Any) -> bool:
    return is_on_braze(x) and not x.is_deleted() and elements_per_byte(x.dtype) > 1


def _packed_size(x: Any) -> int:
    """jaxlib counts a byte for each element, unless the layout names their width."""
    return TensorType(x.sharding.shard_shape(x.shape), x.dtype).nbytes * x.sharding.num_devices


def register_layouts() -> None:
    """Row-major ones are spelled out only on request, so compiling and calling check none."""
    with private_names():
        inputs = stages.Compiled._input_layouts_flat

    def of_inputs(compiled: Any) -> list[Any]:
        executable, constants = compiled._executable, len(compiled._params.const_args)
        layouts = iter(_spelled_out(executable._xla_in_layouts, executable.in_avals)[constants:])
        kept = executable._kept_var_idx
        return [next(layouts) if index in kept else None for index, _ in enumerate(inputs(compiled), constants)]

    def of_outputs(compiled: Any) -> list[Any]:
        executable = compiled._executable
        layouts = _spelled_out(executable._xla_out_layouts, executable.out_avals)
        return list(map(Format, layouts, executable._out_shardings))

    with private_names():
        divert(stages.Compiled, "_input_layouts_flat", _is_on_braze, of_inputs)
        divert(stages.Compiled, "_output_formats_flat", _is_on_braze, of_outputs)
        divert(pxla, "_get_layouts_from_executable", _is_of_braze, _granted)
        divert(array.ArrayImpl, "on_device_size_in_bytes", _is_packed, _packed_size)
