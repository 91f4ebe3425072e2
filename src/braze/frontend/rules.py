"""The table of all rules. A new family of operations or custom calls is a file with `RULES`, listed here."""

from importlib import import_module

from braze.frontend import control, foreign
from braze.frontend.importer import Rule
from braze.frontend.refusal import Refusal, Remedy
from braze.runtime.foreign.registry import has_handler

_FAMILIES = (
    "attention",
    "batch_norm",
    "bits",
    "callbacks",
    "constants",
    "control",
    "convolution",
    "custom",
    "elementwise",
    "fft",
    "foreign",
    "indexed",
    "linalg",
    "one_device",
    "placement",
    "products",
    "random_bits",
    "reductions",
    "shapes",
    "sorts",
    "windows",
)
RULES: dict[str, Rule] = {
    name: rule for family in _FAMILIES for name, rule in import_module(f"braze.frontend.{family}").RULES.items()
}

_REWRITTEN = {
    Remedy.DEPRECATED: ("broadcast", "cross-replica-sum", "dot", "einsum", "torch_index_select", "unary_einsum"),
    Remedy.DYNAMIC: (
        *(f"dynamic_{name}" for name in ("broadcast_in_dim", "conv", "gather", "iota", "pad", "reshape")),
        "real_dynamic_slice",
    ),
    Remedy.QUANTISED: ("uniform_dequantize", "uniform_quantize"),
}
_REMEDIES = {f"stablehlo.{name}": remedy for remedy, names in _REWRITTEN.items() for name in names}


def rule_for(name: str) -> Rule:
    if name in RULES:
        return RULES[name]
    if name.startswith("chlo."):
        return control.decompose_chlo
    if not name.startswith("@"):
        raise Refusal(f"the operation {name}", _REMEDIES.get(name))
    if has_handler(name[1:]):
        return foreign.foreign_call
    raise Refusal(f"the custom call {name[1:]}, for which no FFI handler is registered")
