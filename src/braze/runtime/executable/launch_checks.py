"""What makes a launch or a copy impossible. The compiler asks when it emits one, and each device when it loads one."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from braze.errors import DeviceError, InvalidProgramError
from braze.runtime.executable.kernel import (
    Argument,
    Contract,
    Extent3,
    KernelSpec,
    LoaderSpec,
    WorkDimensions,
    describe_arguments,
)
from braze.runtime.executable.parameters import WORD_BYTES, Address, PackingFunction, Scalar, field_size
from braze.runtime.executable.thunks import CopyThunk
from braze.runtime.target import Target

# The same on every GPU from Turing on.
MAX_GROUPS = (2**31 - 1, 65535, 65535)
MAX_ITEMS = (1024, 1024, 64)


def check_dimensions(spec: KernelSpec, target: Target) -> None:
    if problem := _dimension_problem(spec.work, spec.scratch_bytes, spec.cooperative, target):
        raise DeviceError(f"{target.device} cannot launch {spec.name}: it has {problem}")


@lru_cache(1024)
def _dimension_problem(work: WorkDimensions, scratch_bytes: int, cooperative: bool, target: Target) -> str | None:
    if not _within(work.groups, MAX_GROUPS, least=0) or (target.device != "cuda" and work.group_count > MAX_GROUPS[0]):
        return f"{work.groups} groups, but the limit is {MAX_GROUPS}"
    if work.item_count > target.max_group_items:
        return f"groups of {work.item_count} items, but the limit is {target.max_group_items}"
    if not _within(work.items, MAX_ITEMS):
        return f"groups of {work.items} items, but each extent must be from 1 to {MAX_ITEMS}"
    if min(work.cluster) < 1 or any(groups % size for groups, size in zip(work.groups, work.cluster)):
        return f"clusters of {work.cluster}, which do not divide its {work.groups} groups"
    if math.prod(work.cluster) > (most := target.cluster_blocks):
        return f"clusters of {work.cluster} groups, but the limit on {target.architecture} is {most} in all"
    if not 0 <= scratch_bytes <= target.max_scratch_bytes:
        return f"{scratch_bytes} bytes of scratch, but the limit is {target.max_scratch_bytes}"
    if cooperative and not target.is_gpu and work.group_count > 1:
        return "groups that wait for each other, which only a GPU can run"
    return None


def _within(extents: Extent3, limits: Extent3, least: int = 1) -> bool:
    return all(least <= extent <= limit for extent, limit in zip(extents, limits, strict=True))


def check_kernel(loader: LoaderSpec, spec: KernelSpec, target: Target) -> None:
    """Raise unless the launch gives the kernel what it takes."""
    if loader.packing is None:
        if (given := len(spec.buffers) + len(spec.tensor_maps) + len(spec.scalars)) != loader.arity:
            parts = f"buffers: {len(spec.buffers)}, scalars: {len(spec.scalars)}"
            raise InvalidProgramError(f"{spec.name} takes {loader.arity} arguments, but is given {given} ({parts})")
    elif not isinstance(loader.packing, PackingFunction):
        for field in (field for fields in loader.packing for field in fields):
            if isinstance(field, Address) and field.buffer >= len(spec.buffers):
                raise InvalidProgramError(f"{spec.name} packs {field}, but is given {len(spec.buffers)} buffers")
            if isinstance(field, Address) and field.offset > (size := spec.buffers[field.buffer].size):
                raise InvalidProgramError(f"{spec.name} packs {field}, but that buffer has {size} bytes")
            if isinstance(field, Scalar) and field.index >= len(spec.scalars):
                raise InvalidProgramError(f"{spec.name} packs {field}, but is given {len(spec.scalars)} scalars")
    if contract := loader.contract:
        if contract.arguments is not None and loader.packing is not None:
            raise InvalidProgramError(f"{spec.name} comes from the builder, so its arguments cannot be packed")
        if problem := next(_breaches(contract, spec, target), None):
            raise InvalidProgramError(f"{spec.name} {problem}")
        if contract.parameter_sizes is not None:
            check_parameters(loader, spec, contract.parameter_sizes)


def check_parameters(loader: LoaderSpec, spec: KernelSpec, sizes: Sequence[int]) -> None:
    """`sizes` are those of the parameters that the code really has. What a function packs is checked as it does."""
    if len(sizes) != loader.arity:
        raise InvalidProgramError(f"{spec.name} has {len(sizes)} parameters, but its spec says {loader.arity}")
    if loader.packing is None:  # a narrow scalar is the start of its word
        given = [WORD_BYTES] * len(spec.buffers) + [min(size, WORD_BYTES) for size in sizes[len(spec.buffers) :]]
        check_sizes(spec.name, given, sizes)
    elif not isinstance(loader.packing, PackingFunction):
        check_sizes(spec.name, [sum(map(field_size, fields)) for fields in loader.packing], sizes)


def check_sizes(name: str, given: Sequence[int], sizes: Sequence[int]) -> None:
    if len(given) != len(sizes):
        raise InvalidProgramError(f"{name} takes {len(sizes)} arguments, but is given {len(given)}")
    for index, (found, size) in enumerate(zip(given, sizes)):
        if found != size:
            raise InvalidProgramError(f"Parameter {index} of {name} has {size} bytes, but is given {found}")


def _breaches(contract: Contract, spec: KernelSpec, target: Target) -> Iterator[str]:
    work = spec.work
    if contract.device != target.device:
        yield f"is a kernel for {contract.device}, and cannot run on {target.device}"
    if contract.items not in (None, work.items):
        yield f"needs groups of {contract.items} items, but is given {work.items}"
    if contract.cluster not in (None, work.cluster):
        yield f"needs clusters of {contract.cluster}, but is given {work.cluster}"
    if spec.scratch_bytes < contract.scratch_bytes:
        yield f"needs {contract.scratch_bytes} bytes of scratch, but is given {spec.scratch_bytes}"
    if contract.cooperative and not spec.cooperative:
        yield "is cooperative, but its launch is not"
    if contract.arguments is not None:
        if work.groups[1:] != (1, 1):
            yield f"numbers its groups along x alone, but is given {work.groups}"
        yield from broken_promises(contract.arguments, spec)


def broken_promises(promises: Sequence[Argument], spec: KernelSpec) -> Iterator[str]:
    if len(promises) != len(spec.buffers):
        yield f"takes {len(promises)} buffers, but is given {len(spec.buffers)}"
    facts = describe_arguments(spec.buffers, spec.invariant)
    for index, (promise, fact, buffer) in enumerate(zip(promises, facts, spec.buffers)):
        if promise.written != fact.written:
            yield f"takes buffer {index} to {'write' if promise.written else 'read'}, but is given it for the opposite"
        if fact.alignment < promise.alignment:
            place = f"buffer {index} at offset {buffer.offset}"
            yield f"is given {place}, which is not aligned to {promise.alignment} bytes"
        if fact.size < promise.size:
            yield f"needs {promise.size} bytes in buffer {index}, but is given {fact.size}"
        if promise.exclusive and not fact.exclusive:
            other = next(i for i, each in enumerate(spec.buffers) if i != index and each.size and each.overlaps(buffer))
            yield f"{'writes' if fact.written else 'reads'} buffer {index}, which overlaps buffer {other}"


def copy_problems(copy: CopyThunk) -> Iterator[str]:
    if copy.source.size != copy.destination.size:
        yield f"reads {copy.source.size} bytes but writes {copy.destination.size}"
    if copy.source.overlaps(copy.destination):
        yield "overlaps its source"
