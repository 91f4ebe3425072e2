"""The launch of a kernel that Triton has compiled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from braze.codegen.machines.base import WorkItem
from braze.compiler.emitter_context import Composite, Context
from braze.errors import BrazeError
from braze.ir.sizes import ceil_div
from braze.native.builder import Value, constant
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.parameters import WORD_BYTES, Address
from braze.runtime.executable.thunks import KernelThunk
from braze.runtime.target import WARP

_FILL_ITEMS, _WIDEST_STORE = 256, 16


class TritonKernel(NamedTuple):
    name: str
    cubin: bytes
    warps: int
    scratch_bytes: int
    global_scratch_bytes: int
    """The global memory that each block needs as a workspace."""
    cluster: int = 1


def zero_fill(context: Context, part: Slice) -> KernelThunk:
    width = math.gcd(part.size, _WIDEST_STORE)

    def body(item: WorkItem, bytes: Value) -> None:
        f = item.function
        group, place = (f.cast("zext", number, "i64") for number in (item.group, item.item))
        offset = f.mul(f.add(f.mul(group, _FILL_ITEMS), place), width)
        with f.when(f.compare("ult", offset, part.size)):
            item.store(f.splat(constant("i8", 0), width), f.offset(bytes, offset), width)

    work = WorkDimensions.of(ceil_div(part.size // width, _FILL_ITEMS), _FILL_ITEMS)
    return context.build("zeros", body, work, [], [part])


def launch(
    context: Context, composite: Composite, kernel: TritonKernel, grid: Sequence[int], parameters: Sequence[Any]
) -> KernelThunk:
    """A parameter is a slice, or the bytes of a scalar. After them a kernel takes memory for each of its groups, and
    for a profiler that is never on.
    """
    if kernel.scratch_bytes > (most := context.target.max_scratch_bytes):
        raise BrazeError(f"The kernel {kernel.name} needs {kernel.scratch_bytes} bytes of shared memory, of {most}")
    work = WorkDimensions.of([grid[0] * kernel.cluster, *grid[1:]], WARP * kernel.warps, kernel.cluster)
    null, size = bytes(WORD_BYTES), kernel.global_scratch_bytes * work.group_count
    parameters = [*parameters, context.temporary(size) if size else null, null]
    buffers = [each for each in parameters if isinstance(each, Slice)]
    packing, scalars = None, []
    if parameters[: len(buffers)] == buffers:  # as in Braze's own kernels, whose nodes are the quickest to patch
        scalars = [int.from_bytes(data, "little", signed=True) for data in parameters[len(buffers) :]]
    else:
        packing = tuple((Address(buffers.index(each)) if isinstance(each, Slice) else each,) for each in parameters)
    read = {array.slice for array in composite.operands} - {array.slice for array in composite.results}
    invariant = frozenset(index for index, buffer in enumerate(buffers) if buffer in read)
    loader = LoaderSpec("cubin", kernel.cubin, kernel.name, len(parameters), packing=packing)
    spec = KernelSpec(kernel.name, work, tuple(buffers), invariant, tuple(scalars), kernel.scratch_bytes)
    return context.thunk(context.number(loader, lambda: spec.name), spec)
