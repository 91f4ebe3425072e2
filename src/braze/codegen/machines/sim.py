"""A GPU's kernels, compiled for this processor with calls to the simulator for whatever it checks or emulates."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from braze.codegen.machines.base import AtomicOperation, Prototype, WorkItem
from braze.codegen.machines.host import CpuItem, CpuMachine, symbol
from braze.codegen.machines.sim_tensor_unit import SimulatedHopperUnit, SimulatedWarpUnit
from braze.devices.sim import abi
from braze.devices.sim.abi import Wait
from braze.errors import UnsupportedError
from braze.ir.sizes import ceil_div
from braze.native.builder import Function, Module, Operand, Value, constant, element_type, vector_width
from braze.runtime.target import WARP, Target

# Pointers have the types that they have on a GPU. A plain `ptr` is then the thread's own stack.
_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_SIZES = {"void": 0, "half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8, _GLOBAL: 8, _SHARED: 8}
_MAX_LOCAL_BYTES = 512 << 10
"""The local memory of one thread on a GPU."""
_DIVISIONS = ("sdiv", "srem", "udiv", "urem")


@cache
def _size_of(type: str) -> int:
    if sequence := re.fullmatch(r"[<\[](\d+) x (.+)[>\]]", type):
        return int(sequence[1]) * _size_of(sequence[2])
    if type.startswith("{"):
        return sum(_size_of(field.strip()) for field in type[1:-1].split(","))
    return _SIZES[type] if type in _SIZES else ceil_div(int(type[1:]), 8)


def _alignment(type: str, claimed: int) -> int:
    return claimed or 1 << (_size_of(type) - 1).bit_length()


class _Private(NamedTuple):
    """Where a pointer into a thread's stack came from."""

    array: Value
    size: int
    offset: int | None
    """None if it is not a constant."""


class _CheckedFunction(Function):
    """Checks whatever could crash the process, even if it is emitted without going through the `WorkItem`."""

    def __init__(self, module: Module, prototype: Prototype) -> None:
        super().__init__(module, symbol(prototype), "void", ["ptr", "ptr", "i32", "i32"], "", "nounwind")
        self._prototype = prototype
        self._private: dict[Value, _Private] = {}
        self.local_bytes = 0
        self.frame_bytes = 0
        """An upper bound: in code that is not optimised, any value may get a place of its own on the stack."""

    def __str__(self) -> str:
        words = (self.frame_bytes, self._prototype.cluster, self._prototype.cooperative)
        preamble = ", ".join(str(constant("i64", word)) for word in words)
        return super().__str__().replace("nounwind", f"nounwind prefix [{len(words)} x i64] [{preamble}]", 1)

    def emit(self, type: str, text: str) -> Value:
        self.frame_bytes += 16 + _size_of(type)
        return super().emit(type, text)

    def record(self, build: Callable[..., Value], types: Sequence[str]) -> None:
        """Its checks and the size of its frame need every instruction to be emitted here."""

    def service(self, name: str, result: str, *arguments: Value | int) -> Value:
        values = (argument if isinstance(argument, Value) else constant("i64", argument) for argument in arguments)
        return self.call(name, result, self.parameters[0], *values)

    def real_address(self, service: str, address: Value, type: str, align: int) -> Value:
        number = self.cast("ptrtoint", address, "i64")
        return self.service(service, "ptr", number, _size_of(type), _alignment(type, align))

    def _checked(self, service: str, address: Value, type: str, align: int) -> tuple[Value, int]:
        """The address and alignment with which to make an access."""
        if address.type != "ptr":
            return self.real_address(service, address, type, align), 1
        if address in self._private:
            array, limit, offset = self._private[address]
            size, alignment = _size_of(type), _alignment(type, align)
            if offset is None or not 0 <= offset <= limit - size or offset % alignment:
                self.service(abi.PRIVATE, "void", array, limit, address, size, alignment)
        return address, align

    def load(self, type: str, address: Value, align: int = 0) -> Value:
        return super().load(type, *self._checked(abi.READ, address, type, align))

    def store(self, value: Value, address: Value, align: int = 0) -> None:
        super().store(value, *self._checked(abi.WRITE, address, value.type, align))

    def offset(self, base: Value, index: Value | int, stride: str = "i8") -> Value:
        address = super().offset(base, index, stride)
        if origin := self._private.get(base):
            offset = (
                None if isinstance(index, Value) or origin.offset is None else origin.offset + index * _size_of(stride)
            )
            self._private[address] = origin._replace(offset=offset)
        return address

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        if opcode.startswith(_DIVISIONS) and isinstance(right, Value) and right.ref.startswith("%"):
            undefined = self.compare("eq", right, 0)
            if opcode.startswith("s"):
                lowest = constant(right.type, -(1 << (int(element_type(right.type)[1:]) - 1)))
                overflows = self.binary("and", self.compare("eq", left, lowest), self.compare("eq", right, -1))
                undefined = self.binary("or", undefined, overflows)
            if (count := vector_width(right.type)) > 1:
                undefined = self.call(f"llvm.vector.reduce.or.v{count}i1", "i1", undefined)
            self.service(abi.DIVIDE, "void", undefined)
        return super().binary(opcode, left, right)

    def stack(self, type: str, align: int = 16) -> Value:
        size, slot = _size_of(type), super().stack(type, align)
        self.local_bytes += size
        self.frame_bytes += align + size
        if type.startswith("["):
            self._private[slot] = _Private(slot, size, 0)
            self.module.declare("memset", "ptr", ["ptr", "i32", "i64"])
            self._slots.append(f"%poisoned{len(self._slots)} = call ptr @memset({slot}, i32 {abi.POISON}, i64 {size})")
        return slot


def _region(type: str, region: int, written: bool) -> Value:
    return Value(type, f"inttoptr (i64 {abi.region_start(region, written)} to {type})")


class SimItem(CpuItem):
    function: _CheckedFunction
    vector_adds = ("<2 x float>", "<4 x float>")

    def __init__(self, module: Module, prototype: Prototype, target: Target) -> None:
        self.function = module.functions[symbol(prototype)] = _CheckedFunction(module, prototype)
        _, scalars, self.group, self.item = self.function.parameters
        self.scalars = [self.function.load_word(scalars, index) for index in range(prototype.scalars)]
        self.scratch = _region(_SHARED, abi.SHARED_REGION, written=True)
        self.buffers = [_region(_GLOBAL, *region) for region in enumerate(prototype.written, abi.FIRST_BUFFER_REGION)]
        if prototype.copies:
            first = self._enter_copy(prototype.copies, len(self.buffers))
            skipped = self.function.binary("shl", first, abi.REGION_SHIFT)
            self.buffers = [self.function.offset(buffer, skipped) for buffer in self.buffers]
        self._prototype = prototype
        self._sites: Counter[Wait] = Counter()
        if prototype.accumulators:
            unit = SimulatedHopperUnit if target.has_warpgroup_products else SimulatedWarpUnit
            self.tensor_unit = self._unit = unit(self, prototype.accumulators, self._new_site)

    def wrote_panel(self) -> None:
        self._unit.unfenced.set(1)

    def _new_site(self, wait: Wait) -> int:
        self._sites[wait] += 1
        return wait.site(self._sites[wait])

    def _meet(self, wait: Wait) -> None:
        self.function.service(abi.MEET, "void", self._new_site(wait))

    def in_peer(self, address: Value, rank: Value) -> Value:
        function = self.function
        peer = function.add(function.cast("zext", rank, "i64"), 1)
        return function.offset(address, function.binary("shl", peer, abi.PEER_SHIFT))

    def warp_barrier(self) -> None:
        self._meet(Wait.WARP_BARRIER)

    def barrier(self) -> None:
        self._meet(Wait.BARRIER)

    def cluster_barrier(self) -> None:
        self._meet(Wait.CLUSTER_BARRIER)

    def grid_barrier(self, counter: Value) -> None:
        self._prototype.require_cooperative()
        with self.function.when(self.function.compare("eq", self.item, 0)):
            self.function.service(abi.COUNT, "void", self._atomic_address(counter, "i32"))
        self._meet(Wait.GRID_BARRIER)

    def shuffle_xor(self, word: Value, mask: int) -> Value:
        if not 0 <= mask < WARP:
            raise ValueError(f"a shuffle with the mask {mask} leaves the warp")
        return self.function.service(abi.SHUFFLE, "i32", self._new_site(Wait.SHUFFLE), word, mask)

    def atomic(self, operation: AtomicOperation, address: Value, value: Value) -> None:
        if (count := vector_width(value.type)) == 1:
            return super().atomic(operation, address, value)
        self._atomic_address(address, value.type)  # checks the alignment of the whole
        for element in range(count):
            place = self.function.offset(address, element, element_type(value.type))
            super().atomic(operation, place, self.function.extract(value, element))

    def _atomic_address(self, address: Value, type: str) -> Value:
        if address.type == "ptr":
            raise ValueError("an atomic needs an address in a buffer or in scratch")
        return self.function.real_address(abi.WRITE, address, type, 0)


class SimMachine(CpuMachine):
    optimisation_level = 0  # the checks set the pace of a run, and optimising would take ten times as long

    @contextmanager
    def kernel(self, module: Module, prototype: Prototype) -> Iterator[WorkItem]:
        item = SimItem(module, prototype, self.target)
        yield item
        if item.function.local_bytes > _MAX_LOCAL_BYTES:
            raise UnsupportedError(f"kernel {prototype.name}, whose items need over {_MAX_LOCAL_BYTES} bytes each")
        if item.function.frame_bytes > abi.MAX_FRAME_BYTES:
            raise UnsupportedError(f"kernel {prototype.name}, which is too long to simulate")
