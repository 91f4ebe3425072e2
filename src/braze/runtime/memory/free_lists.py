"""The native half of the memory pool: a doubly linked list of free blocks for each size class.

The links are in host memory, since the blocks themselves may be on a GPU. The functions need no GIL:

    take(size_class, wanted) -> block   `wanted` if it is a free block of this class; with null for
                                        `wanted`, the block that was freed last; otherwise null
    release(block)                      makes a block free, unless it is null
    admit(block) -> block               counts a block that is new to the pool as taken
    evict(size_class) -> block          unlinks a free block, if any, that is to leave the pool
"""

import ctypes
from functools import partial

from braze.native.builder import NULL, Function, Module
from braze.native.jit import jit
from braze.native.once import once
from braze.native.records import View, is_clear, is_set, record

Ledger = record("Ledger", "lock bytes_in_use peak_bytes allocations")
SizeClass = record("SizeClass", "ledger:pointer size first:pointer last_used")
Block = record("Block", "size_class:pointer address next:pointer previous:pointer free:flag")


class Lease(ctypes.c_void_p):
    """Python's hold on a `Block`, or null. Dropping it releases the block.

    No Python runs between taking a block and making this, nor in its finaliser, so Ctrl-C cannot lose the block.
    """

    pool: object
    """What keeps the records alive."""

    @property
    def address(self) -> int:
        assert self.value
        return Block.from_address(self.value).address


def _count_as_taken(f: Function, size_class: View, ledger: View) -> None:
    in_use = ledger.increase("bytes_in_use", size_class["size"])
    ledger["peak_bytes"] = f.intrinsic("smax", in_use, ledger["peak_bytes"])
    size_class["last_used"] = ledger.increase("allocations", 1)


def _unlink(f: Function, size_class: View, block: View) -> None:
    before, after = block.follow("previous", Block), block.follow("next", Block)
    link = f.select(is_set(f, before.address), before.field_address("next"), size_class.field_address("first"))
    f.store(after.address, link)
    with f.when(is_set(f, after.address)):
        after["previous"] = before.address
    block["free"] = False


def _emit_take(f: Function) -> None:
    size_class, wanted = View(f, SizeClass, f.parameters[0]), f.parameters[1]
    ledger, taken = size_class.follow("ledger", Ledger), f.variable(NULL)
    with ledger.locked():
        block = View(f, Block, f.select(is_clear(f, wanted), size_class["first"], wanted))
        with (
            f.when(is_set(f, block.address)),
            f.when(is_set(f, block["free"])),
            f.when(f.compare("eq", block["size_class"], size_class.address)),
        ):
            _unlink(f, size_class, block)
            _count_as_taken(f, size_class, ledger)
            taken.set(block.address)
    f.ret(taken.get())


def _emit_release(f: Function) -> None:
    block = View(f, Block, f.parameters[0])
    with f.when(is_clear(f, block.address)):
        f.ret()
    size_class = block.follow("size_class", SizeClass)
    ledger = size_class.follow("ledger", Ledger)
    with ledger.locked():
        first = size_class.follow("first", Block)
        with f.when(is_set(f, first.address)):
            first["previous"] = block.address
        block["next"], block["previous"], block["free"] = first.address, NULL, True
        size_class["first"] = block.address
        ledger["bytes_in_use"] = f.sub(ledger["bytes_in_use"], size_class["size"])


def _emit_admit(f: Function) -> None:
    size_class = View(f, Block, f.parameters[0]).follow("size_class", SizeClass)
    ledger = size_class.follow("ledger", Ledger)
    with ledger.locked():
        _count_as_taken(f, size_class, ledger)
    f.ret(f.parameters[0])


def _emit_evict(f: Function) -> None:
    size_class = View(f, SizeClass, f.parameters[0])
    with size_class.follow("ledger", Ledger).locked():
        block = size_class.follow("first", Block)
        with f.when(is_set(f, block.address)):
            _unlink(f, size_class, block)
    f.ret(block.address)


class FreeLists:
    """The compiled functions: callable from Python, and by their `addresses` from other generated code."""

    def __init__(self) -> None:
        module = Module()
        _emit_take(module.function("take", "ptr", ["ptr", "ptr"]))
        _emit_release(module.function("release", "void", ["ptr"]))
        _emit_admit(module.function("admit", "ptr", ["ptr"]))
        _emit_evict(module.function("evict", "ptr", ["ptr"]))
        self._library = jit(module)
        self.addresses = {name: self._library.address(name) for name in module.functions}
        address = ctypes.c_void_p
        self.take = ctypes.PYFUNCTYPE(Lease, address, address)(self.addresses["take"])
        self.admit = ctypes.PYFUNCTYPE(Lease, address)(self.addresses["admit"])
        self.evict = ctypes.PYFUNCTYPE(address, address)(self.addresses["evict"])
        release = ctypes.PYFUNCTYPE(None, address)(self.addresses["release"])
        # The property binds the lease to the function, as a method would.
        Lease.__del__ = property(partial(partial, release))  # type: ignore[attr-defined]


@once
def free_lists() -> FreeLists:
    return FreeLists()
