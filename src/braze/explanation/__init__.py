"""`braze.explain`: what the compiler made of a program, why, and how fast it runs."""

import os
from collections.abc import Sequence
from typing import Any

from braze.compiler.ahead_of_time import compile_program
from braze.compiler.targets import resolve_target
from braze.explanation.builder import Inputs, explanation_of
from braze.explanation.report import Explanation
from braze.runtime.target import Target
from braze.standalone.files import blaming, read_file
from braze.standalone.inputs import Signature


def explain(program: Any, /, *arguments: Any, target: str | Target | None = None) -> Explanation:
    """Explain a JAX function on these arguments, or anything that `braze.compile` takes.

    If this machine can run the result, it is run a few times to measure it. Missing arguments are drawn at random.
    """
    if not callable(program):
        return explain_source(program, target, (lambda inputs: _bound(inputs, arguments)) if arguments else None)
    from braze.jax_compat.traced_functions import lower

    code, values = lower(program, arguments)
    return explain_source(code, target, None if values is None else lambda _: values)


def _bound(signature: Signature, arguments: Sequence[Any]) -> list[Any]:
    return list(signature.bind(arguments, {}).values())


def explain_source(source: Any, target: str | Target | None, inputs: Inputs | None, seed: int = 0) -> Explanation:
    machine = resolve_target(target)
    if isinstance(source, os.PathLike):
        with blaming(source):
            return explanation_of(*compile_program(read_file(source), machine), inputs, seed, os.fspath(source))
    return explanation_of(*compile_program(source, machine), inputs, seed)
