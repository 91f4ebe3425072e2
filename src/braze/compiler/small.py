"""The short way from a small program to an executable: no plan, and a kernel that other shapes have left behind."""

from braze.codegen.assembly import KernelCache, assemble_kernels
from braze.codegen.generic.kernel import launch_of
from braze.codegen.generic.recipe import is_small, separate
from braze.compiler.optimiser import optimise
from braze.compiler.options import Options
from braze.ir.flops import count_arithmetic
from braze.ir.graph import Module
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.thunks import KernelThunk
from braze.runtime.target import Target


def compile_small(module: Module, target: Target, options: Options, cache: KernelCache | None) -> Executable | None:
    """None if the program needs a plan, as one does whose results overwrite its arguments."""
    if not (
        options.tuning.fuse
        and not (module.aliases or module.partitioning or module.host_arrays)
        and is_small(module.graph)
    ):
        return None
    separated = separate(optimise(module.graph, target, options))
    if not (launch := separated and launch_of(separated)):
        return None
    kernel, spec = launch
    known = cache.find(kernel.text) if cache else None
    flops, transcendentals = count_arithmetic(module.graph)
    return Executable(
        module.name,
        target,
        module.parameters,
        module.results,
        (KernelThunk(0, spec),),
        (known,) if known else assemble_kernels([(spec.name, kernel)], target, cache),
        donated=module.donated,
        layouts=module.layouts,
        flops=flops,
        transcendentals=transcendentals,
    )
