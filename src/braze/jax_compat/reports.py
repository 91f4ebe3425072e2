"""`as_text()` and `cost_analysis()` of a compiled function, and the latter of a lowered one.

PJRT would have the text be HLO, which jaxlib then also parses at every compilation. So these go around it.
"""

from collections.abc import Callable
from typing import Any

from braze.jax_compat import divert, private_names
from braze.jax_compat.plugin import is_braze
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.reports import costs, listing


def register_reports(executable_with: Callable[[str], Executable], costs_of: Callable[[str], object]) -> None:
    """`executable_with` takes a fingerprint, and `costs_of` the text of a program."""

    def is_ours(loaded: Any) -> bool:
        return is_braze(loaded.client)

    def answer(report: Callable[[Executable], object]) -> Callable[[Any], object]:
        return lambda loaded: report(executable_with(loaded.fingerprint.decode()))

    def is_for_us(lowered: Any) -> bool:
        return is_braze(lowered.compile_args["backend"])

    with private_names():
        from jax._src.interpreters.pxla import MeshComputation
        from jaxlib._jax import LoadedExecutable

        divert(LoadedExecutable, "get_hlo_text", is_ours, answer(listing))
        divert(LoadedExecutable, "cost_analysis", is_ours, answer(costs))
        divert(MeshComputation, "cost_analysis", is_for_us, lambda lowered: costs_of(lowered.as_text()))
