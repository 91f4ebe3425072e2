"""The platform of an export that names none.

It is lowered for Braze, since JAX's rules for `cuda` call XLA's libraries. If Braze stands for a GPU and the result is
plain StableHLO, it is labelled `cuda`, so that XLA can run it too.
"""

import threading
from dataclasses import replace
from functools import wraps
from typing import Any

import jax

from braze.jax_compat import divert, private_names
from braze.jax_compat.plugin import PLATFORM, is_default

with private_names():
    from jax._src import stages, xla_bridge
    from jax._src.export import _export


class _ResolvedName(str):
    """What JAX makes of "gpu", and so the default platform. Its type tells it from a "cuda" that the user wrote."""


_DEFAULT = _ResolvedName("cuda")
_exporting = threading.local()


def _is_for_the_default(*_: Any, lowering_platforms: Any = None, **__: Any) -> bool:
    return [type(name) for name in lowering_platforms or ()] == [_ResolvedName] and is_default()


def _lower_for_braze(traced: Any, **options: Any) -> Any:
    lowered = traced.lower(**options | {"lowering_platforms": (PLATFORM,)})
    _exporting.default = id(lowered)
    return lowered


def _needs_braze(exported: Any) -> bool:
    own_calls = (target for target in _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE if target.startswith(PLATFORM))
    return any(target.encode() in exported.mlir_module_serialized for target in own_calls)


def _labelled(exported: Any) -> Any:
    def export_gradient(primal: Any) -> Any:
        return exported._get_vjp(replace(primal, platforms=(_DEFAULT,)))

    return replace(exported, platforms=(PLATFORM if _needs_braze(exported) else "cuda",), _get_vjp=export_gradient)


def _is_on_host() -> bool:
    return is_default() and jax.default_backend() == "cpu"


def register_exports() -> None:
    """JAX may be in the middle of choosing an export's platform, which is why that step is left as it is on a GPU."""
    with private_names():
        export_lowered, names = _export._export_lowered, xla_bridge._alias_to_platforms["gpu"]

    @wraps(export_lowered)
    def export(lowered: Any, *rest: Any, **named: Any) -> Any:
        is_for_the_default = vars(_exporting).pop("default", None) == id(lowered)
        exported = export_lowered(lowered, *rest, **named)
        return _labelled(exported) if is_for_the_default else exported

    _export._export_lowered, names[names.index("cuda")] = export, _DEFAULT
    divert(stages.Traced, "lower", _is_for_the_default, _lower_for_braze)
    for module in (_export, jax.export):
        divert(module, "default_export_platform", _is_on_host, lambda: PLATFORM)
