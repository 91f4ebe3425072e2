"""The native code of a warp's matrix instruction."""

from braze.devices.sim import abi
from braze.devices.sim.abi import MMA_TERMS
from braze.devices.sim.routines import define, thread_at
from braze.native.builder import Module, Value, constant, vector
from braze.runtime.target import WARP

_QUAD = 4


def define_mma(module: Module) -> None:
    """The quad numbered q gives rows q and q + 8, and column q. Its thread i gets columns 2i and 2i + 1 of
    those rows.
    """
    f, state = define(module, abi.MMA, "void", "i64", "ptr", "ptr")
    _, site, terms, totals = f.parameters
    number, run = state["current"], vector("float", MMA_TERMS)
    thread_at(state, number)["terms"] = terms
    f.call(abi.MEET, "void", state.address, site)

    def offered(first: Value, thread: Value, part: int) -> Value:
        return f.load(run, f.offset(thread_at(state, f.add(first, thread))["terms"], part, run), 4)

    own_quad, own_thread = f.binary("and", number, -_QUAD), f.binary("and", number, _QUAD - 1)
    with f.loop(0, constant("i64", _QUAD)) as thread:
        for half in (0, 1):
            for column in (0, 1):
                quad = f.add(f.binary("and", number, -WARP), f.mul(f.add(f.mul(own_thread, 2), column), _QUAD))
                products = f.mul(offered(own_quad, thread, half), offered(quad, thread, 2))
                total = f.offset(totals, 2 * half + column, "float")
                added = f.call(f"llvm.vector.reduce.fadd.v{MMA_TERMS}f32", "float", f.load("float", total), products)
                f.store(added, total)
    f.call(abi.MEET, "void", state.address, site)  # until all have read
