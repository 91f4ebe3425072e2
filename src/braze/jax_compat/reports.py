"""`as_text()` and `cost_analysis()` of a compiled function.

PJRT would have the text be HLO, which jaxlib then also parses at every compilation. So these go around it.
"""

from collections.abc import Callable
from typing import Any

from braze.jax_compat import divert, private_names
from braze.jax_compat.plugin import is_braze
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.reports import costs, listing


def register_reports(executable_with: Callable[[str], Executable]) -> None:
    """`executable_with` takes a fingerprint."""

    def is_ours(loaded: Any) -> bool:
        return is_braze(loaded.client)

    def answer(report: Callable[[Executable], object]) -> Callable[[Any], object]:
        return lambda loaded: report(executable_with(loaded.fingerprint.decode()))

    with private_names():
        from jaxlib._jax import LoadedExecutable

        divert(LoadedExecutable, "get_hlo_text", is_ours, answer(listing))
        divert(LoadedExecutable, "cost_analysis", is_ours, answer(costs))
