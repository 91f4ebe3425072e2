"""What JAX decides by the name of the platform. Braze takes the choice for `cuda`, or on `host` the one for `cpu`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from braze.errors import UnsupportedError
from braze.jax_compat import divert, private_names
from braze.jax_compat.identity import BorrowedName, stands_for
from braze.jax_compat.pallas import PALLAS_PRIMITIVES, lower_pallas
from braze.jax_compat.plugin import PLATFORM, is_braze

with private_names():
    from jax._src import dispatch, source_info_util
    from jax._src.export import _export
    from jax._src.interpreters import mlir
    from jax._src.lax.control_flow import conditionals
    from jax.interpreters import mlir as public_mlir

_BORROWED = {"check": "cpu", "debug_callback": "cpu", "debug_print": "cpu", "pbroadcast": "cuda", "spsolve": "cuda"}
"""Primitives that have only rules for particular platforms, and the platform whose rule suits every device."""

Choices = tuple[tuple[str, ...] | None, ...]
"""The platforms of each branch of `lax.platform_dependent`. None is the default."""


def borrowed_platform(context: Any) -> str:
    """ "cuda" or "cpu". A program that is lowered for Braze while another backend is in use is for a GPU."""
    backend = context.module_context.backend
    return stands_for(backend) if backend is not None and is_braze(backend) else "cuda"


def _with_braze(choices: Choices, borrowed: str) -> Choices:
    """On `host`, the branch for `cuda` is still better than none."""
    named = {name for names in choices if names for name in names}
    if PLATFORM in named:
        return choices
    taken = borrowed if borrowed in named or None in choices else "cuda"
    return tuple((*names, PLATFORM) if names and taken in names else names for names in choices)


def _relabelled(exported: Any, borrowed: str) -> Any:
    """An export for `cuda` comes first on `host` too, since Braze generates what one for `cpu` leaves to LAPACK."""
    if PLATFORM in exported.platforms:
        return exported
    taken = "cuda" if "cuda" in exported.platforms else borrowed
    return replace(exported, platforms=tuple(PLATFORM if name == taken else name for name in exported.platforms))


def _adapt(primitive: Any, parameter: str, change: Callable[[Any, str], Any]) -> None:
    """Change one parameter of a primitive whenever it is lowered for Braze."""
    general = mlir._lowerings[primitive]

    def rule(context: Any, *operands: Any, **parameters: Any) -> Any:
        if parameters.get(parameter) is not None:
            parameters[parameter] = change(parameters[parameter], borrowed_platform(context))
        return general.rule(context, *operands, **parameters)

    mlir.register_lowering(primitive, rule, PLATFORM, inline=general.inline)


@cache
def _belongs_to_jax(primitive: Any) -> bool:
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("jax."))
    return any(value is primitive for module in modules for value in list(vars(module).values()))


def _rule_of(platform: str, description: str, context: Any, rules: Any) -> Any:
    """JAX passes a primitive's rules only for the platforms being lowered. Other callers pass all of theirs."""
    if getattr(context.primitive, "name", None) == description and platform not in rules:
        return getattr(mlir._platform_specific_lowerings[platform].get(context.primitive), "rule", None)
    return rules.get(platform)


def _borrows(context: Any, description: str, rules: Any, default: Any, /, *_: Any, **__: Any) -> bool:
    """A library's rule for the platform is its best one. JAX's own are for XLA, so its general ones suit Braze."""
    if PLATFORM in rules or tuple(mlir._platforms_for_eqn(context)) != (PLATFORM,):
        return False
    if description.startswith("platform_index"):  # a branch that the user left out gets JAX's own error
        return False
    if default is None or description in PALLAS_PRIMITIVES:
        return True
    has_rule = _rule_of(borrowed_platform(context), description, context, rules) is not None
    return has_rule and not _belongs_to_jax(context.primitive)


def _with_borrowed_name(rule: Any, platform: str, context: Any, /, *operands: Any, **parameters: Any) -> Any:
    """A rule that serves several platforms asks its context which one this is."""
    module = context.module_context.replace(platforms=BorrowedName([platform]))
    shown = context.replace(module_context=module, platforms=None)
    results = rule(shown, *operands, **parameters)
    context.tokens_out = shown.tokens_out
    return results


def _restore_name(owner: Any, name: str) -> None:
    """Gives Braze's own name back to a function whose first argument is a module's context."""

    def for_braze(module: Any, *rest: Any, **named: Any) -> Any:
        return getattr(owner, name)(module.replace(platforms=(PLATFORM,)), *rest, **named)

    divert(owner, name, lambda module, *_, **__: isinstance(module.platforms, BorrowedName), for_braze)


def _user_line() -> str:
    frame = source_info_util.user_frame(source_info_util.current().traceback)
    return f"{frame.file_name}:{frame.start_line}" if frame else ""


def _borrow_or_refuse(
    context: Any, description: str, rules: Any, default: Any, effects: Any, /, *operands: Any, **parameters: Any
) -> Any:
    """This is decided late, since a primitive's module may be imported at any time."""
    platform = _BORROWED.get(description, borrowed_platform(context))
    if description in PALLAS_PRIMITIVES:
        rule = partial(lower_pallas, default, _user_line())
    elif not (rule := _rule_of(platform, description, context, rules)):
        as_jax_says = f"MLIR translation rule for primitive '{description}' not found for platform {platform}"
        raise UnsupportedError(f"an operation: {as_jax_says}", _user_line())
    elif not _belongs_to_jax(context.primitive):
        rule = partial(_with_borrowed_name, rule, platform)
    return mlir.lower_per_platform(context, description, {PLATFORM: rule}, None, effects, *operands, **parameters)


def register_platform_choices() -> None:
    with private_names():
        _adapt(conditionals.platform_index_p, "platforms", _with_braze)
        _adapt(conditionals.cond_p, "branches_platforms", _with_braze)
        _adapt(_export.call_exported_p, "exported", _relabelled)
        # The general rule of `device_put` drops its memory kind.
        mlir.register_lowering(dispatch.device_put_p, dispatch._tpu_gpu_device_put_lowering, PLATFORM)
        divert(mlir, "lower_per_platform", _borrows, _borrow_or_refuse)
        for owner in (mlir, public_mlir):
            _restore_name(owner, "jaxpr_subcomp")
        _restore_name(mlir.ModuleContext, "get_backend")
