"""Kernels that users write with the builder that the compiler's own are lowered with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from braze.codegen.assembly import KernelCache
from braze.codegen.llvm.indices import Indices
from braze.codegen.machines import machine_for
from braze.codegen.machines.base import Prototype, WorkItem
from braze.codegen.thread_maps import ThreadMap, dimensions
from braze.errors import InvalidProgramError
from braze.native.builder import Module, Value, constant
from braze.runtime.executable.kernel import Argument, Contract, KernelSpec, LoaderSpec, WorkDimensions
from braze.runtime.executable.launch_checks import check_dimensions
from braze.runtime.executable.parameters import WORD_BYTES
from braze.runtime.target import Target

_SCALAR_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}
_MOST_UNROLLED = 8


def usual_items(target: Target) -> int:
    return min(128, target.max_group_items)


def kernel_prototype(
    name: str, arguments: Sequence[Argument], scalars: int, work: WorkDimensions, shared_bytes: int, cooperative: bool
) -> Prototype:
    work = WorkDimensions.of(work.groups, work.items, work.cluster)
    if any(extents[1:] != (1, 1) for extents in (work.groups, work.items, work.cluster)):
        raise InvalidProgramError(f"The builder numbers groups and items along x alone, but {name} has {work}")
    written = tuple(argument.written for argument in arguments)
    threads, cluster = work.item_count, work.cluster[0]
    return Prototype(name, written, scalars, threads, shared_bytes, cluster, cooperative, facts=tuple(arguments))


def build_kernel(
    prototype: Prototype, body: Callable[..., object], scalar_types: Sequence[str], target: Target, cache: KernelCache
) -> LoaderSpec:
    """`body(item, *buffers, *scalars)` emits the code of one thread. The cache knows it by its LLVM IR."""
    if unknown := [type for type in scalar_types if type not in _SCALAR_BYTES]:
        raise InvalidProgramError(f"The type of a scalar is one of {', '.join(_SCALAR_BYTES)}, not {unknown[0]!r}")
    cluster = (prototype.cluster, 1, 1)
    work = WorkDimensions(cluster, (prototype.threads, 1, 1), cluster)
    check_dimensions(KernelSpec(prototype.name, work, (), frozenset(), (), prototype.shared_bytes), target)

    machine, module = machine_for(target), Module()
    with machine.kernel(module, prototype) as item:
        body(item, *item.buffers, *(_typed(item, *pair) for pair in zip(item.scalars, scalar_types, strict=True)))
    if not (loader := cache.find(text := f"{prototype}\n{module}")):
        try:
            (loader,) = machine.compile(module, [prototype])
        except RuntimeError as error:  # from LLVM's parser or its verifier
            problem = " ".join(str(error).split())
            raise InvalidProgramError(f"The body of {prototype.name} is not valid LLVM IR: {problem}") from None
        cache.keep([text], [loader])

    buffers = len(prototype.written)
    contract = Contract(
        target.device,
        target.architecture,
        parameter_sizes=(WORD_BYTES,) * buffers + tuple(_SCALAR_BYTES[type] for type in scalar_types),
        floats=frozenset(index for index, type in enumerate(scalar_types, buffers) if type[0] != "i"),
        items=work.items,
        cluster=cluster,
        scratch_bytes=prototype.shared_bytes,
        cooperative=prototype.cooperative,
        arguments=prototype.arguments,
    )
    return replace(loader, contract=contract)


def _typed(item: WorkItem, word: Value, type: str) -> Value:
    bits = item.function.cast("trunc", word, f"i{8 * _SCALAR_BYTES[type]}")
    return item.function.cast("bitcast", bits, type)


def each_element(item: WorkItem, thread_map: ThreadMap) -> Iterator[Value]:
    """Yields, from inside the loops and guards that they need, the flat positions that the map gives this thread."""
    function, indices = item.function, Indices(item.function, 64, lambda *_: item.item)
    own, _, _, group, _, _ = dimensions(thread_map.work)
    indices.bind(own.name, item.item)
    indices.bind(group.name, item.group)
    for piece in thread_map.pieces:
        unrolled = [symbol for symbol in piece.symbols[-1:] if symbol.extent <= _MOST_UNROLLED]
        with indices.scope(), ExitStack() as loops:
            for symbol in piece.symbols[: len(piece.symbols) - len(unrolled)]:
                indices.bind(symbol.name, loops.enter_context(function.loop(0, constant("i64", symbol.extent))))
            for step in range(unrolled[0].extent if unrolled else 1):
                point = dict.fromkeys(unrolled, step)
                with indices.scope(), ExitStack() as guards:
                    for excess in (excess.at(point) for excess in piece.excesses):
                        guards.enter_context(function.when(function.compare("sle", indices.value(excess, {}), 0)))
                    yield indices.value(piece.position.at(point), {})
