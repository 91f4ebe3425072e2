"""Kernels for this processor. A block is one thread, and a kernel's entry runs a range of blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from braze.codegen.machines.base import AtomicOperation, Machine, Prototype, WorkItem
from braze.devices.cpu.interpreter import define_entry
from braze.native.builder import Module, Value, constant
from braze.native.jit import compile_object
from braze.runtime.executable.kernel import LoaderSpec


def symbol(prototype: Prototype) -> str:
    """The entry's symbol. The bare name might be that of a function in the C library."""
    return f"kernel.{prototype.name}"


class CpuItem(WorkItem):
    """Atomics, which are the same on `host` and on `sim`."""

    def _atomic_address(self, address: Value, type: str) -> Value:
        return address

    def atomic(self, operation: AtomicOperation, address: Value, value: Value) -> None:
        address = self._atomic_address(address, value.type)
        self.function.emit(value.type, f"atomicrmw {operation} {address}, {value} monotonic")

    def compare_and_swap(self, address: Value, expected: Value, desired: Value) -> Value:
        f, address = self.function, self._atomic_address(address, expected.type)
        outcome = f.emit(f"{{{expected.type}, i1}}", f"cmpxchg {address}, {expected}, {desired} monotonic monotonic")
        return f.emit(expected.type, f"extractvalue {outcome}, 0")


class CpuMachine(Machine):
    optimisation_level = 1

    def compile(self, module: Module, prototypes: Sequence[Prototype]) -> list[LoaderSpec]:
        image = compile_object(module, self.optimisation_level, "" if self.target.is_gpu else self.target.architecture)
        return [LoaderSpec("object", image, symbol(prototype), prototype.arity) for prototype in prototypes]


class _HostItem(CpuItem):
    def __init__(self, module: Module, prototype: Prototype) -> None:
        buffers = [f"ptr {attributes}" for attributes in prototype.pointer_attributes(aliasing=True)]
        parameters = [*buffers, *["i64"] * prototype.scalars, "i32"]
        # Inlined into the entry, the body would be optimised twice.
        self.function = module.function(f"{prototype.name}.group", "void", parameters, "internal", "noinline nounwind")
        *words, self.group = self.function.parameters
        self.buffers, self.scalars = words[: len(buffers)], words[len(buffers) :]
        self.item = constant("i32", 0)
        self.scratch = self.function.stack(f"[{prototype.shared_bytes} x i8]", align=64)

    def barrier(self) -> None:
        """A block of one has nobody to wait for."""

    def shuffle_xor(self, word: Value, mask: int) -> Value:
        raise ValueError("a host kernel has no warps")

    def warp_barrier(self) -> None:
        raise ValueError("a host kernel has no warps")

    def cluster_barrier(self) -> None:
        raise ValueError("the groups of a host kernel cannot wait for each other")

    def grid_barrier(self, counter: Value) -> None:
        raise ValueError("the groups of a host kernel cannot wait for each other")


class HostMachine(CpuMachine):
    @contextmanager
    def kernel(self, module: Module, prototype: Prototype) -> Iterator[WorkItem]:
        if prototype.threads != 1:
            raise ValueError(f"a group on host is one item, but {prototype.name} has {prototype.threads}")
        item = _HostItem(module, prototype)
        yield item
        f = define_entry(module, symbol(prototype))
        words, first, end = f.parameters
        arguments = [f.load_word(words, index, word.type) for index, word in enumerate(item.buffers + item.scalars)]
        with f.loop(first, end) as group:
            f.call(item.function.name, "void", *arguments, f.cast("trunc", group, "i32"))
