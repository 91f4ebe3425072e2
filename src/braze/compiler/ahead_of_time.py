"""`braze.compile`."""

import os
from dataclasses import replace
from typing import Any

from braze.compiler.options import Options
from braze.compiler.pipeline import Compilation, compilation_of
from braze.compiler.python_settings import tuned_for_compiling
from braze.compiler.sources import read_program
from braze.compiler.targets import needed_features, resolve_target
from braze.errors import UnsupportedError
from braze.runtime.executable.executable import Saved
from braze.runtime.target import Target
from braze.standalone.compiled import Compiled
from braze.standalone.files import blaming, read_file


def compile(source: Any, target: str | Target | None = None) -> Compiled:
    """Compile StableHLO text or bytecode, HLO text or a proto, a `jax.export` artifact, or the `Path` of any of them.

    `target` is a name such as "sm_90", which needs no GPU, or "host". The default is this machine's device.
    """
    if isinstance(source, os.PathLike):
        with blaming(source):
            return compile(read_file(source), target)
    machine = resolve_target(target)
    compilation, names = compile_program(source, machine)
    if partitioning := compilation.executable.partitioning:
        raise UnsupportedError(f"a program for several devices ({partitioning.devices}), except through JAX")
    return Compiled(Saved(compilation.executable, names, needed_features(machine)))


@tuned_for_compiling()
def compile_program(source: Any, target: Target) -> tuple[Compilation, tuple[str, ...]]:
    """Compiles a program and keeps its PTX. Also returns the names of its inputs."""
    module, names = read_program(source)
    has_nccl = bool(module.partitioning) and target.device == "cuda"
    return compilation_of(module, replace(target, keeps_ptx=True, has_nccl=has_nccl), Options.from_environment()), names
