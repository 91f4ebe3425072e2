"""Updates an element of memory that other threads may be updating too."""

from collections.abc import Callable
from functools import partial, reduce

from braze.codegen import elementwise
from braze.codegen.machines.base import AtomicOperation, WorkItem
from braze.ir.functions import Fn
from braze.ir.types import BF16, F16, F32, DType, Kind, bit_width, kind
from braze.native.builder import Function, Value, constant, vector, vector_width

_BITWISE: dict[Fn | None, AtomicOperation] = {Fn.ADD: "add", Fn.AND: "and", Fn.OR: "or", Fn.XOR: "xor"}
_NATIVE: dict[Kind, dict[Fn | None, AtomicOperation]] = {
    "signed": _BITWISE | {Fn.MAX: "max", Fn.MIN: "min"},
    "unsigned": _BITWISE | {Fn.MAX: "umax", Fn.MIN: "umin"},
    "float": {Fn.ADD: "fadd"},
}
_FLOATS = {F16: "half", BF16: "bfloat", F32: "float"}
_NEGATIVE_ZEROS = 0x8000_8000
_SHORTEST_RUN = 4
"""Merging pays only if two threads this far apart share a position."""


def adds_vectors(item: WorkItem, dtype: DType, count: int, fn: Fn | None) -> bool:
    """Whether one instruction can update `count` neighbouring elements of a buffer."""
    return fn is Fn.ADD and dtype in _FLOATS and vector(_FLOATS[dtype], count) in item.vector_adds


def _add_as_floats(item: WorkItem, address: Value, dtype: DType, count: int, bits: Value) -> None:
    type = vector(_FLOATS[dtype], count)
    item.atomic("fadd", address, item.function.emit(type, f"bitcast {bits} to {type}"))


def is_nonzero(function: Function, value: Value, dtype: DType) -> Value:
    """Whether any vector element of a float has a bit besides its sign."""
    bits = function.cast("bitcast", elementwise.to_memory(function, value, dtype), f"i{8 * dtype.itemsize}")
    joined = reduce(
        partial(function.binary, "or"), (function.extract(bits, element) for element in range(vector_width(bits.type)))
    )
    return function.compare("ne", function.binary("shl", joined, 1), 0)


def merged_across_warp(
    item: WorkItem, position: Value, value: Value, mask: Value, combine: Callable[[Value, Value], Value]
) -> tuple[Value, Value]:
    """Lets threads that update one position pair up, and the pairs likewise. Returns the new value and mask.

    Atomics on one address run one at a time, so a long run of equal indices would otherwise wait for each of them.
    """
    function = item.function

    def meets(distance: int, active: Value) -> Value:
        own = function.select(active, position, constant(position.type, -1))
        return function.binary("and", active, function.compare("eq", own, item.shuffled(own, distance)))

    total, remains = function.variable(value), function.variable(mask)
    with function.when(function.compare("ne", item.ballot(meets(_SHORTEST_RUN, mask)), 0)):
        for distance in (1, 2, 4, 8, 16):
            paired = meets(distance, mask)
            value = function.select(paired, combine(value, item.shuffled(value, distance)), value)
            is_first = function.compare("eq", function.binary("and", item.item, distance), 0)
            mask = function.select(paired, is_first, mask)
        total.set(value)
        remains.set(mask)
    return total.get(), remains.get()


def word_holding(function: Function, address: Value, bit: Value | None) -> tuple[Value, Value]:
    """The aligned word around a byte, and the place in it of that byte or of one of its bits."""
    byte = function.binary("and", function.cast("ptrtoint", address, "i64"), 3)
    word, shift = function.offset(address, function.sub(0, byte)), function.mul(function.cast("trunc", byte, "i32"), 8)
    return word, function.add(shift, function.cast("zext", bit, "i32")) if bit else shift


def update_atomically(
    item: WorkItem,
    address: Value,
    dtype: DType,
    value: Value,
    fn: Fn | None,
    combine: Callable[[Value], Value],
    bit: Value | None = None,
) -> None:
    """`combine` gives the new element from the old; `fn`, if known, is what it does with `value`.

    That is a vector only if the thread `adds_vectors` of its kind. A packed element starts at `bit` of its byte.
    """
    if (count := vector_width(value.type)) > 1:
        _add_as_floats(item, address, dtype, count, elementwise.to_memory(item.function, value, dtype))
        return
    if dtype.itemsize >= 4 and fn in _NATIVE[kind(dtype)]:
        item.atomic(_NATIVE[kind(dtype)][fn], address, value)
        return
    function = item.function
    word, bits = f"i{max(32, 8 * dtype.itemsize)}", f"i{8 * dtype.itemsize}"
    address, shift = word_holding(function, address, bit) if dtype.itemsize < 4 else (address, constant(word, 0))
    width = bit_width(dtype) if bit else 8 * dtype.itemsize
    others = function.binary("xor", function.binary("shl", (1 << width) - 1, shift), -1)
    if adds_vectors(item, dtype, 2, fn):  # adding negative zero leaves the neighbour's value alone
        placed = function.binary("shl", function.cast("zext", value, word), shift)
        pair = function.binary("or", placed, function.binary("and", others, _NEGATIVE_ZEROS))
        _add_as_floats(item, address, dtype, 2, pair)
        return

    seen, retry = (
        function.variable(item.load(word, address, max(4, dtype.itemsize))),
        function.variable(constant("i1", 1)),
    )
    with function.while_(retry.get):
        expected = seen.get()
        old = function.cast("trunc", function.binary("lshr", expected, shift), bits)
        old = elementwise.from_memory(function, function.cast("bitcast", old, elementwise.memory_type(dtype)), dtype)
        new = function.cast("bitcast", elementwise.to_memory(function, combine(old), dtype), bits)
        new = function.binary("shl", function.cast("zext", new, word), shift)
        new = function.binary("or", function.binary("and", expected, others), new)
        with function.when(function.compare("ne", new, expected)):  # most updates of a maximum change nothing
            seen.set(item.compare_and_swap(address, expected, new))
        retry.set(function.compare("ne", seen.get(), expected))
