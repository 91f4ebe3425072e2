"""Loads and stores of types that share bytes in a buffer.

A vector that starts and ends with a byte moves as plain words. Any other element is picked out of its byte, and is
written with atomics, since another thread may be writing its neighbour.
"""

import math
from functools import partial, reduce

from braze.codegen import elementwise
from braze.codegen.llvm.atomics import update_atomically, word_holding
from braze.codegen.machines.base import WorkItem
from braze.ir.types import DType, elements_per_byte
from braze.native.builder import Function, Value, constant, element_type, vector, vector_width


class Words:
    """Converts between a vector of whole bytes' worth of elements, and the words that hold it packed."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._origins: dict[Value, Value] = {}
        """The words that each vector was taken from, so that packing it again costs nothing."""

    @staticmethod
    def type_for(dtype: DType, count: int) -> str:
        bits = count * 8 // elements_per_byte(dtype)
        return vector(f"i{math.gcd(bits, 32)}", bits // math.gcd(bits, 32))

    def unpacked(self, words: Value, dtype: DType) -> Value:
        f, word, width = self._function, element_type(words.type), 8 // elements_per_byte(dtype)
        bits, count = int(word[1:]), vector_width(words.type)
        places = [divmod(start, bits) for start in range(0, bits * count, width)]
        spread = f.splat(words, len(places)) if count == 1 else f.shuffle(words, words, [at for at, _ in places])
        shifted = f.binary("lshr", spread, f.pack([constant(word, shift) for _, shift in places]))
        elements = elementwise.from_memory(f, f.cast("trunc", shifted, "i8"), dtype)
        self._origins[elements] = words
        return elements

    def packed(self, elements: Value, dtype: DType) -> Value:
        if elements in self._origins:
            return self._origins[elements]
        f, count, per_byte = self._function, vector_width(elements.type), elements_per_byte(dtype)
        bits, type = elementwise.to_memory(f, elements, dtype), self.type_for(dtype, count)

        def field(index: int) -> Value:
            taken = (
                f.extract(bits, index) if count == per_byte else f.shuffle(bits, bits, range(index, count, per_byte))
            )
            return f.binary("shl", taken, index * 8 // per_byte)

        return f.emit(type, f"bitcast {reduce(partial(f.binary, 'or'), map(field, range(per_byte)))} to {type}")


def locate(f: Function, base: Value, index: Value, dtype: DType) -> tuple[Value, Value]:
    """The byte that holds an element, and its first bit there as an i8."""
    per_byte = elements_per_byte(dtype)
    within = f.cast("trunc", f.binary("and", index, per_byte - 1), "i8")
    return f.offset(base, f.binary("lshr", index, per_byte.bit_length() - 1)), f.mul(within, 8 // per_byte)


def store_element(item: WorkItem, address: Value, bit: Value, dtype: DType, element: Value, may_collide: bool) -> None:
    """Clearing the element's zeros and setting its ones waits for nothing, and a thread that repeats it does no harm.

    But that would mix two different values, so a store that may collide is a compare-and-swap.
    """
    if may_collide:
        return update_atomically(item, address, dtype, element, None, lambda _: element, bit)
    f, mask = item.function, 2 ** (8 // elements_per_byte(dtype)) - 1
    word, shift = word_holding(f, address, bit)
    ones = f.binary("shl", f.cast("zext", elementwise.to_memory(f, element, dtype), "i32"), shift)
    item.atomic("and", word, f.binary("or", f.binary("xor", f.binary("shl", mask, shift), -1), ones))
    item.atomic("or", word, ones)
