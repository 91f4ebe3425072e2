"""One launch of a kernel, as the data that every device runs. See docs/toolkit/specs.md."""

import numpy as np

from braze.codegen.interface import KernelTable
from braze.compiler.targets import resolve_target
from braze.devices import open_device
from braze.errors import InvalidProgramError
from braze.ir.types import TensorType, unpacked_type
from braze.runtime.call import call
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import (
    ALIGNMENT,
    Argument,
    KernelSpec,
    LoaderSpec,
    Slice,
    WorkDimensions,
    describe_arguments,
)
from braze.runtime.executable.kernel_call import launch_spec
from braze.runtime.executable.thunks import KernelThunk
from braze.runtime.target import Target

__all__ = [
    "ALIGNMENT",
    "Argument",
    "KernelSpec",
    "Slice",
    "WorkDimensions",
    "check",
    "describe_arguments",
    "launch_spec",
    "run",
    "slices_of",
]


def slices_of(*arrays: np.ndarray) -> list[Slice]:
    """The slices to give `run`, in which array `n` is allocation `n`."""
    return [Slice(index, 0, array.nbytes) for index, array in enumerate(arrays)]


def check(kernel: LoaderSpec, spec: KernelSpec, target: Target | str | None = None) -> None:
    """Raise unless the launch suits the kernel and the target, as the compiler does. It needs no GPU."""
    table = KernelTable(resolve_target(target))
    table.thunk(table.number(kernel, lambda: spec.name), spec)


def run(kernel: LoaderSpec, spec: KernelSpec, *arrays: np.ndarray, device: str | None = None) -> list[np.ndarray]:
    """Launch once, without JAX, on copies of `arrays`. Returns those copies."""
    opened, given = open_device(device), [np.asarray(array) for array in arrays]
    check(kernel, spec, opened.target)
    for buffer in spec.buffers:
        if not 0 <= buffer.allocation < len(given):
            raise InvalidProgramError(f"{spec.name} uses allocation {buffer.allocation}, but has {len(given)} arrays")
        slices_of(*given)[buffer.allocation].part(buffer.offset, buffer.size)
    types = tuple(unpacked_type(TensorType(array.shape, array.dtype)) for array in given)
    in_place = tuple((index, index) for index in range(len(types)))
    executable = Executable(
        spec.name, opened.target, types, types, (KernelThunk(0, spec),), (kernel,), aliases=in_place
    )
    copies = call(opened.load(executable), opened, [array.view(type.dtype) for array, type in zip(given, types)])
    return [copy.view(array.dtype) for copy, array in zip(copies, given)]
