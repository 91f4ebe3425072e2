"""The text of a program at each step of its compilation, for `braze dump`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from braze.codegen.tile.ir import TileKernel
from braze.compiler.graph_passes import PASSES
from braze.compiler.optimiser import graphs_after_passes
from braze.compiler.options import Options
from braze.compiler.pipeline import compilation_of
from braze.compiler.plain_passes import Setting
from braze.compiler.sources import read_program
from braze.compiler.targets import resolve_target
from braze.errors import BrazeError
from braze.ir.printer import to_text
from braze.passes.memory_budget import MemoryBudget
from braze.plan.kernels.launches import launch_of, launches_in
from braze.standalone.files import blaming, read_file


def dump_sections(file: Path, target: str | None, only: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields titles and texts. If `only` names passes, just those run, and no kernel is made."""
    by_name = {each.name: each for each in PASSES}
    if unknown := [name for name in only if name not in by_name]:
        raise BrazeError(f"there is no pass {unknown[0]!r}. The passes are {', '.join(by_name)}")
    with blaming(file):
        module, _ = read_program(read_file(file))
    setting, graph = Setting(resolve_target(target), Options.from_environment(), MemoryBudget()), module.graph
    yield "as read", to_text(graph)
    if only:
        for name in only:
            yield f"after {name}", to_text(graph := by_name[name].run(graph, setting))
        return
    for name, result in graphs_after_passes(graph, setting):
        if result != graph:
            yield f"after {name}", to_text(graph := result)
    compilation = compilation_of(module, setting.target, setting.options)
    for number, action in enumerate(launches_in(compilation.assignment.actions), 1):
        yield f"tree of launch {number}", str(launch_of(action).kernel)
    for name, kernel in compilation.emitter.kernels:
        if isinstance(kernel, TileKernel):
            yield f"tile IR of {name}", kernel.text
