"""Kernels of your own: describe where one's code is, and call it from JAX. See docs/toolkit/loading.md."""

import ctypes
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, TypeVar

from braze.compiler.targets import resolve_target
from braze.errors import InvalidProgramError
from braze.runtime import registry
from braze.runtime.executable import file_format, images
from braze.runtime.executable.kernel import Argument, Contract, Extents, LoaderSpec, Symbol, WorkDimensions, extent3
from braze.runtime.executable.kernel_call import KernelCall, Number, spelled
from braze.runtime.executable.launch_checks import check_sizes
from braze.runtime.executable.parameters import Address, Packing, PackingFunction, Scalar, declared_packing, field_size
from braze.runtime.target import Target

__all__ = [
    "Address",
    "LoaderSpec",
    "Scalar",
    "call",
    "find",
    "from_builder",
    "from_bytes",
    "from_cubin",
    "from_fatbin",
    "from_ptx",
    "from_symbol",
    "register",
    "to_bytes",
    "unregister",
]

Packer = Sequence[Any] | Callable[[Sequence[int], Sequence[int]], Sequence[Any]] | None
"""An entry for each parameter, or a function from a launch's addresses and scalars to the bytes of each."""
Factory = TypeVar("Factory", bound=Callable[[Target], LoaderSpec])


def from_ptx(ptx: str | bytes, name: str | None = None, *, packing: Packer = None) -> LoaderSpec:
    """The driver compiles it. The text tells the kernel's arity, and its name if it has only one."""
    if not isinstance(ptx, str | bytes):
        raise InvalidProgramError(f"PTX is text, and not a {type(ptx).__name__}")
    image = (ptx.encode() if isinstance(ptx, str) else ptx).rstrip(b"\0")
    entries = images.ptx_entries(image.decode(errors="replace"))
    name = next(iter(entries)) if name is None and len(entries) == 1 else name
    if name is None or name not in entries:
        wanted = "Name one kernel of the PTX" if name is None else f"The PTX has no kernel {name}"
        raise InvalidProgramError(f"{wanted}: it defines {', '.join(entries) or 'none'}")
    return _spec("ptx", image, name, len(entries[name].parameter_sizes or ()), packing, entries[name])


def from_cubin(cubin: bytes, name: str, arity: int | None = None, *, packing: Packer = None) -> LoaderSpec:
    """`name` is the entry's, so a C++ kernel's is mangled. Packing that is declared tells the arity."""
    images.check_cubin(image := _bytes(cubin))
    return _spec("cubin", image, name, arity, packing, Contract("cuda"))


def from_fatbin(fatbin: bytes, name: str, arity: int | None = None, *, packing: Packer = None) -> LoaderSpec:
    """Loads a kernel as `from_cubin` does, from the image of a fatbin that suits the GPU."""
    images.check_fatbin(image := _bytes(fatbin))
    return _spec("fatbin", image, name, arity, packing, Contract("cuda"))


def from_symbol(
    function: Any,
    name: str,
    arity: int | None = None,
    *,
    platform: Literal["host", "cuda"] = "host",
    packing: Packer = None,
    persistent: bool = False,
) -> LoaderSpec:
    """Code that this process has loaded: a ctypes function, a handle or an address. The spec keeps `function` alive.

    For "host" it is `void f(uint64_t *words, int64_t first_group, int64_t end_group)`, and for "cuda" a CUfunction.
    A `persistent` one can be saved, as its name, for any process that has made the same call.
    """
    if platform not in ("host", "cuda"):
        raise InvalidProgramError(f"A symbol is for host or for cuda, and not for {platform!r}")
    symbol = Symbol(name, _address_of(function), function)
    spec = _spec("symbol", b"", name, arity, packing, Contract(platform), None if persistent else symbol)
    known = registry.SYMBOLS.find(name, platform)
    if persistent and not (known and known.address == symbol.address):
        registry.SYMBOLS.add(name, [platform], symbol)
    return spec


def from_builder(
    body: Callable[..., object],
    target: Target | str | None = None,
    *,
    reads: int,
    writes: int,
    scalars: Sequence[str] = (),
    items: int | None = None,
    cluster: int = 1,
    scratch_bytes: int = 0,
    cooperative: bool = False,
    name: str | None = None,
) -> LoaderSpec:
    """Compile the code of one work item, which `body(item, *buffers, *scalars)` emits. `scalars` are LLVM's types.

    `items` defaults to 128 on a GPU. On `host` a group is one item.
    """
    from braze.codegen.names import sanitised
    from braze.codegen.user_kernels import build_kernel, kernel_prototype, usual_items
    from braze.compiler.emitter_context import kernel_cache

    machine, arguments = resolve_target(target), [Argument(False)] * reads + [Argument(True)] * writes
    work = WorkDimensions.of(cluster, usual_items(machine) if items is None else items, cluster)
    entry = sanitised(name or getattr(body, "__name__", ""))
    prototype = kernel_prototype(entry, arguments, len(scalars), work, scratch_bytes, cooperative)
    return build_kernel(prototype, body, scalars, machine, kernel_cache(machine))


def _bytes(image: object) -> bytes:
    if not isinstance(image, bytes | bytearray | memoryview):
        raise InvalidProgramError(f"An image is bytes, such as path.read_bytes(), and not a {type(image).__name__}")
    return bytes(image)


def _address_of(function: Any) -> int:
    if hasattr(function, "__int__"):
        address = int(function)
    else:
        address = ctypes.cast(function, ctypes.c_void_p).value or 0 if hasattr(function, "_b_base_") else 0
    if address <= 0:
        raise InvalidProgramError(f"A symbol is a ctypes function, a handle or an address, unlike {function!r}")
    return address


def _spec(
    format: Any,
    image: bytes,
    name: str,
    arity: int | None,
    packer: Packer,
    contract: Contract,
    symbol: Symbol | None = None,
) -> LoaderSpec:
    packing: Packing | PackingFunction | None = None
    if callable(packer):
        packing = PackingFunction(packer)
    elif packer is not None:
        packing = declared_packing(packer)
        sizes = [sum(map(field_size, fields)) for fields in packing]
        arity = len(packing) if arity is None else arity
        check_sizes(name, sizes, contract.parameter_sizes or (sizes + [0] * arity)[:arity])
    if not isinstance(name, str) or not name or not isinstance(arity, int) or arity < 0:
        raise InvalidProgramError(f"A kernel needs a name and its number of parameters, not {name!r} and {arity!r}")
    return LoaderSpec(format, image, name, arity, packing=packing, contract=contract, symbol=symbol)


def to_bytes(spec: LoaderSpec) -> bytes:
    """Refuses a packing function, and a symbol that is not persistent."""
    return file_format.serialise(spec)


def from_bytes(data: bytes) -> LoaderSpec:
    try:
        return file_format.deserialise(_bytes(data), LoaderSpec)
    except file_format.DamagedError as error:
        raise type(error)(f"The kernel cannot be read: {error}") from None


def register(name: str, *platforms: str) -> Callable[[Factory], Factory]:
    """Decorates a function from a `Target` to a spec, for "cuda", "host" and "sim", or for the platforms given.

    It is called once for a target, when a program for that target first needs the kernel.
    """

    def decorate(factory: Factory) -> Factory:
        registry.KERNELS.add(name, platforms, cache(factory))
        return factory

    return decorate


def unregister(name: str) -> None:
    """Removes the kernel for every platform. What JAX has compiled already keeps its kernel."""
    registry.KERNELS.remove(name)


def find(name: str, target: Target | str | None = None) -> LoaderSpec:
    return registry.find_kernel(name, resolve_target(target))


def call(
    kernel: LoaderSpec | str,
    results: Any,
    *operands: Any,
    groups: Extents | None = None,
    cover: int | None = None,
    items: Extents | None = None,
    cluster: Extents | None = None,
    scalars: Sequence[Number] = (),
    scratch_bytes: int | None = None,
    aliases: Mapping[int, int] | None = None,
    cooperative: bool = False,
) -> Any:
    """Launch a kernel, or the one registered under a name, as a JAX operation.

    `results` is an array or a `jax.ShapeDtypeStruct`, or a tree of them, which this returns filled in. The kernel
    gets the address of each operand, then of each result, then `scalars`. `aliases` maps an operand to the result
    that starts as it, and only that result is passed. Give `groups`, or `cover` for enough groups to have that many
    items. `items`, `cluster` and `scratch_bytes` default to what the kernel declares.
    """
    from braze.jax_compat.kernels import call_kernel

    if not isinstance(kernel, LoaderSpec | str):
        raise InvalidProgramError(f"A kernel is a LoaderSpec or a registered name, and not a {type(kernel).__name__}")
    if (groups is None) == (cover is None):
        raise InvalidProgramError("Give a kernel either `groups` or `cover`")
    launch = KernelCall(
        kernel,
        None if groups is None else extent3(groups),
        None if cover is None else extent3([cover])[0],
        None if items is None else extent3(items),
        None if cluster is None else extent3(cluster),
        tuple(map(spelled, scalars)),
        None if scratch_bytes is None else operator.index(scratch_bytes),
        bool(cooperative),
        tuple((operator.index(old), operator.index(new)) for old, new in sorted((aliases or {}).items())),
    )
    return call_kernel(launch, results, operands)
