"""The native code of `wgmma`. Each thread queues its share of a product, and computes it when it waits for it."""

import ctypes

from braze.devices.sim import abi
from braze.devices.sim.products import is_integer_type, item_bytes
from braze.devices.sim.routines import abandon, define, record_at, thread_at
from braze.devices.sim.state import Fault, Region
from braze.native.builder import Module, Value, constant
from braze.native.records import View, is_set
from braze.runtime.executable.kernel import LINE_BYTES

_QUAD = 4


def define_warpgroup_products(module: Module) -> None:
    for each in (_define_element, _define_start, _define_end):
        each(module)


def _define_element(module: Module) -> None:
    """`element(state, product, start, type, depth_is_minor, panel_bytes, outer, term)` reads from shared memory."""
    f, state = define(module, "element", "float", "ptr", *["i64"] * 6)
    product = View(f, abi.Product, f.parameters[1])
    start, type, depth_is_minor, panel_bytes, outer, term = f.parameters[2:]
    major, minor = (f.select(is_set(f, depth_is_minor), *pair) for pair in ((outer, term), (term, outer)))
    along = f.mul(minor, item_bytes(f, type))
    panel = f.add(start, f.mul(f.binary("udiv", along, LINE_BYTES), panel_bytes))
    offset = abi.swizzled(f, f.add(panel, f.add(f.mul(major, LINE_BYTES), f.binary("urem", along, LINE_BYTES))))
    with f.when(f.compare("uge", offset, record_at(f, Region, state["regions"], abi.SHARED_REGION)["size"])):
        abandon(state, Fault.PRODUCT)
    f.ret(f.call("decode", "float", f.offset(product["shared"], offset), type))


def _queued(queue: View, number: Value) -> tuple[View, Value]:
    """A product's record, and the floats of its two left rows, which are interleaved."""
    f = queue.function
    start = f.mul(f.binary("urem", number, abi.MOST_QUEUED), abi.QUEUED_BYTES // abi.MOST_QUEUED)
    address = f.offset(queue.address, f.add(start, ctypes.sizeof(abi.Queue)))
    return View(f, abi.Product, address), f.offset(address, ctypes.sizeof(abi.Product))


def _define_start(module: Module) -> None:
    f, state = define(module, abi.START_PRODUCT, "void", "i64", "ptr", "ptr", "ptr")
    _, site, address, given, words = f.parameters
    queue, number = View(f, abi.Queue, address), state["current"]
    with f.when(f.compare("eq", f.sub(queue["started"], queue["ended"]), abi.MOST_QUEUED)):
        abandon(state, Fault.PRODUCT)
    product, rows = _queued(queue, f.sub(queue.increase("started", 1), 1))
    f.call("memcpy", "ptr", product.address, given, constant("i64", ctypes.sizeof(abi.Product)))
    thread_at(state, number)["terms"] = words
    f.call(abi.MEET, "void", state.address, site)
    with f.when(f.compare("eq", product["left"], abi.IN_REGISTERS)):
        with f.loop(0, product["depth"]) as term:
            # A row's words go round the threads of its quad, and each thread holds its two rows' words in turn.
            along = f.mul(term, item_bytes(f, product["left_type"]))
            holder = f.add(f.binary("and", number, -_QUAD), f.binary("urem", f.binary("udiv", along, 4), _QUAD))
            offset = f.add(f.mul(f.binary("udiv", along, 4 * _QUAD), 8), f.binary("urem", along, 4))
            for half in (0, 1):
                source = f.offset(thread_at(state, holder)["terms"], f.add(offset, 4 * half))
                place = f.offset(rows, f.add(f.mul(term, 2), half), "float")
                f.store(f.call("decode", "float", source, product["left_type"]), place)
        f.call(abi.MEET, "void", state.address, site)  # No thread reuses its words until all have read them.


def _define_end(module: Module) -> None:
    f, state = define(module, abi.END_PRODUCTS, "void", "i64", "ptr", "i64")
    _, site, address, pending = f.parameters
    queue, number = View(f, abi.Queue, address), state["current"]
    warp, quad = (f.binary("urem", f.binary("udiv", number, size), count) for size, count in ((32, 4), (_QUAD, 8)))
    with f.while_(lambda: f.compare("sgt", f.sub(queue["started"], queue["ended"]), pending)):
        product, rows = _queued(queue, f.sub(queue.increase("ended", 1), 1))

        def element(side: str, outer: Value, term: Value) -> Value:
            layout = (product[side + field] for field in ("", "_type", "_depth_is_minor", "_panel_bytes"))
            return f.call("element", "float", state.address, product.address, *layout, outer, term)

        with f.when(f.compare("ne", product["left"], abi.IN_REGISTERS)), f.loop(0, product["depth"]) as term:
            pair = [element("left", f.add(f.add(f.mul(warp, 16), quad), 8 * half), term) for half in (0, 1)]
            f.store(f.pack(pair), f.offset(rows, term, "<2 x float>"), 4)
        with f.loop(0, f.binary("udiv", product["columns"], _QUAD)) as index:
            block, within = f.binary("udiv", index, 2), f.binary("urem", index, 2)
            column = f.add(f.add(f.mul(block, 8), f.mul(f.binary("urem", number, _QUAD), 2)), within)
            totals = f.variable(constant("<2 x float>", 0))
            with f.loop(0, product["depth"]) as term:
                terms = f.load("<2 x float>", f.offset(rows, term, "<2 x float>"), 4)
                totals.set(f.add(totals.get(), f.mul(terms, f.splat(element("right", column, term), 2))))
            for half in (0, 1):
                place = f.offset(product["sums"], f.add(f.add(f.mul(block, 4), within), 2 * half), "float")
                before = f.select(is_set(f, product["adds"]), f.load("float", place), 0)
                added = f.extract(totals.get(), half)  # One product's sum of bytes is exact in a float.
                whole = f.add(f.cast("bitcast", before, "i32"), f.cast("fptosi", added, "i32"))
                is_whole = is_integer_type(f, product["left_type"])
                f.store(f.select(is_whole, f.cast("bitcast", whole, "float"), f.add(before, added)), place)
    f.call(abi.MEET, "void", state.address, site)
