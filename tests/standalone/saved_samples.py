"""Samples of the saved format. Run this file to write those of a new version; it never replaces any."""

import dataclasses
import re
import types
import typing
from pathlib import Path

import numpy as np

from braze.ir.types import BF16
from braze.runtime.executable import migrations
from braze.runtime.executable.file_format import records, serialise
from braze.runtime.executable.kernel import Symbol

SAMPLES = Path(__file__).parents[1] / "samples"
TARGETS = ("x86-64", "sm_75", "sm_90")
LEAVES = {int: -(2**70), float: 0.1, bool: True, str: "é", bytes: b"\0\xff", np.dtype: BF16, type(None): None}
LEAVES[Symbol] = None  # it cannot be saved


def example(hint):
    """A value of any annotation. An annotation that has none is also one that cannot be serialised."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return arguments[-1]
    if origin in (typing.Union, types.UnionType):
        return example(arguments[0])
    if origin in (tuple, frozenset):
        return origin(example(argument) for argument in arguments if argument is not ...)
    if hint in LEAVES:
        return LEAVES[hint]
    hints = typing.get_type_hints(hint)
    return hint(*(example(hints[name]) for name in records()[hint]))


def _spelled(hint):
    """The same in every version of Python, and wherever a class lives."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType, typing.Literal):
        return " | ".join(sorted(map(repr if origin is typing.Literal else _spelled, arguments)))
    if origin:
        return f"{origin.__name__}[{', '.join(map(_spelled, arguments))}]"
    return "..." if hint is ... else re.sub("^NoneType$", "None", hint.__name__)


def schema():
    """A line for each field of each class that a file can hold."""
    lines = []
    for record, names in records().items():
        hints = typing.get_type_hints(record)
        if dataclasses.is_dataclass(record):
            defaults = {each.name: each.default for each in dataclasses.fields(record)}
        else:
            defaults = record._field_defaults
        for name in names:
            default = defaults.get(name, dataclasses.MISSING)
            line = f"{record.__name__}.{name}: {_spelled(hints[name])}"
            lines.append(line if default is dataclasses.MISSING else f"{line} = {default!r}")
    return sorted(lines)


def _program(x, weights, trips):
    """It has kernels, library calls, loops, a branch, constants and a donation."""
    import jax
    import jax.numpy as jnp

    def layer(_, x):
        return jnp.tanh(jnp.matmul(x, weights.astype(x.dtype), precision="highest"))

    x = jax.lax.fori_loop(0, 4, layer, jax.lax.fori_loop(0, trips, layer, x + np.linspace(0, 1, x.shape[1])))
    return jax.lax.cond(trips > 1, jnp.sin, jnp.cos, x), x.sum(axis=1).cumsum()


def inputs():
    """By a formula, which no release of NumPy will change."""
    waves = np.sin(np.arange(512 * 512, dtype=np.float64) ** 2 % 1009).reshape(512, 512)
    return {"x": waves[:128].astype(np.float32), "weights": (waves / 16).astype(BF16), "trips": 2}


def expected():
    x, weights, trips = (np.asarray(value, np.float64) for value in inputs().values())
    x = x + np.linspace(0, 1, x.shape[1])
    for _ in range(int(trips) + 4):
        x = np.tanh(x @ weights)
    return np.sin(x), x.sum(axis=1).cumsum()


def write():
    import jax

    import braze

    source = jax.jit(_program, donate_argnums=0).lower(*inputs().values()).as_text(debug_info=True)
    compiled = {target: braze.compile(source, target) for target in TARGETS}
    (folder := SAMPLES / str(migrations.version())).mkdir(parents=True)
    (folder / "schema.txt").write_text("\n".join(schema()) + "\n")
    (folder / "records.braze").write_bytes(serialise(tuple(map(example, records()))))
    for target, executable in compiled.items():
        executable.save(folder / f"{target}.braze")


if __name__ == "__main__":
    write()
