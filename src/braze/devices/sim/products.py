"""The native code of a warp's matrix instructions, `mma.sync` and `ldmatrix`, and of decoding their operands."""

from braze.devices.sim import abi
from braze.devices.sim.routines import define, thread_at
from braze.ir.types import BF16, F16, F32, I8, U8
from braze.native.builder import Function, Module, Value, constant
from braze.native.records import is_set
from braze.runtime.libraries.matmul import E4M3, E5M2
from braze.runtime.target import WARP

_QUAD = 4
_PART_BYTES = 8
"""What each lane gives of a row, or of a column."""


def define_warp_products(module: Module) -> None:
    for each in (_define_decode, _define_mma, _define_load_matrices):
        each(module)


def item_bytes(f: Function, type: Value) -> Value:
    """For a type's number among `PRODUCT_TYPES`."""
    digits = sum(dtype.itemsize << 4 * number for number, dtype in enumerate(abi.PRODUCT_TYPES))
    return f.binary("and", f.binary("lshr", digits, f.mul(type, 4)), 15)


def is_integer_type(f: Function, type: Value) -> Value:
    return f.compare("uge", type, abi.PRODUCT_TYPES.index(I8))


def _define_decode(module: Module) -> None:
    """`decode(address, type)` reads an element as a float."""
    f = module.function("decode", "float", ["ptr", "i64"], "internal", "alwaysinline")
    address, type = f.parameters

    def from_half(bits: Value) -> Value:
        return f.cast("fpext", f.cast("bitcast", bits, "half"), "float")

    def e4m3() -> Value:
        """Its bits fit into those of a half, whose exponent has a bias that is greater by eight."""
        bits = f.cast("sext", f.load("i8", address), "i16")
        number = f.mul(from_half(f.binary("and", f.binary("shl", bits, 7), ~0x4000)), 256)
        return f.select(f.compare("eq", f.binary("and", bits, 0x7F), 0x7F), float("nan"), number)

    decoders = {
        F16: lambda: from_half(f.load("i16", address)),
        BF16: lambda: f.cast("bitcast", f.binary("shl", f.cast("zext", f.load("i16", address), "i32"), 16), "float"),
        F32: lambda: f.cast("bitcast", f.binary("and", f.load("i32", address), -1 << 13), "float"),
        E4M3: e4m3,
        E5M2: lambda: from_half(f.binary("shl", f.cast("zext", f.load("i8", address), "i16"), 8)),
        I8: lambda: f.cast("sitofp", f.load("i8", address), "float"),
        U8: lambda: f.cast("uitofp", f.load("i8", address), "float"),
    }
    for dtype, decoded in decoders.items():
        with f.when(f.compare("eq", type, abi.PRODUCT_TYPES.index(dtype))):
            f.ret(decoded())


def _define_mma(module: Module) -> None:
    """The quad numbered q gives rows q and q + 8, and column q. Its thread i gets columns 2i and 2i + 1 of
    those rows.
    """
    f, state = define(module, abi.MMA, "void", "i64", "i64", "ptr", "ptr")
    _, site, type, words, sums = f.parameters
    number, size = state["current"], item_bytes(f, type)
    thread_at(state, number)["terms"] = words
    f.call(abi.MEET, "void", state.address, site)
    own_quad, own_thread = f.binary("and", number, -_QUAD), f.binary("and", number, _QUAD - 1)
    with f.loop(0, constant("i64", _QUAD)) as thread, f.loop(0, f.binary("udiv", _PART_BYTES, size)) as term:

        def offered(first: Value, part: int) -> Value:
            given = thread_at(state, f.add(first, thread))["terms"]
            return f.call("decode", "float", f.offset(given, f.add(f.mul(term, size), part * _PART_BYTES)), type)

        rows = [offered(own_quad, half) for half in (0, 1)]
        for column in (0, 1):
            quad = f.add(f.binary("and", number, -WARP), f.mul(f.add(f.mul(own_thread, 2), column), _QUAD))
            factor = offered(quad, 2)
            for half, row in enumerate(rows):
                total = f.offset(sums, 2 * half + column, "float")
                f.store(f.add(f.load("float", total), f.mul(row, factor)), total)
    f.call(abi.MEET, "void", state.address, site)  # No thread reuses its words until all have read them.


def _define_load_matrices(module: Module) -> None:
    """Of each 8 by 8 matrix, quad q gets row q, or else column q. Its thread i gets elements 2i and 2i + 1."""
    f, state = define(module, abi.LOAD_MATRICES, "void", "i64", "ptr", "i64", "ptr")
    _, site, row, transposed, words = f.parameters
    number = state["current"]
    thread_at(state, number)["terms"] = row
    f.call(abi.MEET, "void", state.address, site)
    quad = f.binary("udiv", f.binary("and", number, WARP - 1), _QUAD)
    with f.loop(0, constant("i64", 8)) as half:
        element = f.add(f.mul(f.binary("and", number, _QUAD - 1), 2), f.binary("and", half, 1))
        line, within = (f.select(is_set(f, transposed), *pair) for pair in ((element, quad), (quad, element)))
        holder = f.add(f.add(f.binary("and", number, -WARP), f.mul(f.binary("udiv", half, 2), 8)), line)
        f.store(f.load("i16", f.offset(thread_at(state, holder)["terms"], within, "i16")), f.offset(words, half, "i16"))
    f.call(abi.MEET, "void", state.address, site)
