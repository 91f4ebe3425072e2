"""The device's own kernels: copies, those that steer conditional nodes, and two that read the clock.

They are PTX for the driver to compile, so running a program needs no `ptxas`. A copy is a kernel because
a memcpy node cannot have programmatic edges, and restricts the addresses that it may be patched with.
"""

from functools import cache

from braze.devices.cuda.toolchain import AWAIT_PRODUCERS
from braze.ir.sizes import ceil_div
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions

Launch = tuple[LoaderSpec, KernelSpec]

_COPY_ITEMS = 256
_COPY_UNITS = {16: (".v4.b32", "{%r0, %r1, %r2, %r3}"), 4: (".b32", "%r0"), 1: (".b8", "%r0")}
"""For each width in bytes, the type and the registers of one thread's access."""

# Thread i moves unit i of the %x2 whole units, and byte i of the %x3 that are left after them.
_COPY = """
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %tid.x;
    cvt.u64.u32 %t0, %r1;
    mad.wide.u32 %t0, %r0, {items}, %t0;
    setp.lt.u64 %p, %t0, %x2;
    mad.lo.u64 %t1, %t0, {width}, %x0;
    mad.lo.u64 %t2, %t0, {width}, %x1;
    {await_producers}
    @%p ld.global{type} {registers}, [%t1];
    @%p st.global{type} [%t2], {registers};
    setp.lt.u64 %p, %t0, %x3;
    mad.lo.u64 %t0, %x2, {width}, %t0;
    add.u64 %t1, %x0, %t0;
    add.u64 %t2, %x1, %t0;
    @%p ld.global.b8 %r0, [%t1];
    @%p st.global.b8 [%t2], %r0;
"""

# A setter takes a buffer, a number and a conditional handle. Each body leaves the handle's new value in %r0.
_SETTERS = {
    "braze_read_predicate": "ld.global.u8 %r0, [%x0];",
    # Compared without its sign, a negative index is past the last branch too.
    "braze_select_branch": "ld.global.u32 %r0, [%x0]; cvt.u32.u64 %r1, %x1; min.u32 %r0, %r0, %r1;",
    "braze_start_count": "st.global.u64 [%x0], %x1; mov.u32 %r0, 1;",
    "braze_count_down": """ld.global.u64 %t0, [%x0]; sub.u64 %t0, %t0, 1; st.global.u64 [%x0], %t0;
        setp.ne.u64 %p, %t0, 0; selp.u32 %r0, 1, 0, %p;""",
}
_DECLARE_SET_CONDITIONAL = ".extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);\n"
_SET_CONDITIONAL = """
    {
        .param .b64 handle;
        .param .b32 value;
        st.param.b64 [handle], %x2;
        st.param.b32 [value], %r0;
        call.uni cudaGraphSetConditional, (handle, value);
    }
"""
_STAMP = """
    mov.u64 %t0, %globaltimer;
    add.u64 %x0, %x0, %x2;
    mul.lo.u64 %t0, %t0, %x3;
    red.global.add.u64 [%x0], %t0;
    red.global.add.u64 [%x0+8], 1;
"""
_LOG_TIME = """
    mov.u64 %t0, %globaltimer;
    ld.global.u64 %t1, [%x0];
    ld.global.u64 %t2, [%x0+8];
    add.u64 %t1, %t1, 1;
    st.global.u64 [%x0], %t1;
    setp.le.u64 %p, %t1, %t2;
    mad.lo.u64 %x0, %t1, 16, %x0;
    @%p st.global.u64 [%x0], %x1;
    @%p st.global.u64 [%x0+8], %t0;
"""
ONE_THREAD = WorkDimensions((1, 1, 1))


def entry(name: str, arity: int, body: str, unused: int = 0) -> str:
    """A kernel whose parameters, after the `unused` ones, are in %x0, %x1 and so on."""
    parameters = ", ".join(f".param .u64 word{index}" for index in range(arity))
    loads = "".join(f"ld.param.u64 %x{index}, [word{unused + index}];\n" for index in range(arity - unused))
    registers = ".reg .b64 %x<4>, %t<3>;\n.reg .b32 %r<4>;\n.reg .pred %p;\n"
    return f".visible .entry {name}({parameters}) {{\n{registers}{loads}{body}\nret;\n}}\n"


def image(architecture: str, *pieces: str) -> bytes:
    return "".join([f".version 8.0\n.target {architecture}\n.address_size 64\n", *pieces]).encode()


@cache
def _copy_loader(width: int, early: bool) -> LoaderSpec:
    type, registers = _COPY_UNITS[width]
    await_producers = AWAIT_PRODUCERS if early else ""
    body = _COPY.format(items=_COPY_ITEMS, width=width, type=type, registers=registers, await_producers=await_producers)
    name = f"braze_copy{width}"
    return LoaderSpec("ptx", image("sm_90" if early else "sm_75", entry(name, 4, body)), name, 4, early)


def copy(source: Slice, destination: Slice, early: bool) -> Launch:
    """A copy of at least one byte. `early` says whether the GPU has dependent launch."""
    width = next(width for width in _COPY_UNITS if source.offset % width == destination.offset % width == 0)
    units, rest = divmod(source.size, width)
    loader = _copy_loader(width, early)
    work = WorkDimensions((max(1, ceil_div(units, _COPY_ITEMS)), 1, 1), (_COPY_ITEMS, 1, 1))
    return loader, KernelSpec(loader.entry, work, (source, destination), frozenset({0}), (units, rest))


@cache
def _control_image() -> bytes:
    setters = (entry(name, 3, body + _SET_CONDITIONAL) for name, body in _SETTERS.items())
    return image("sm_75", _DECLARE_SET_CONDITIONAL, *setters, entry("braze_nothing", 0, ""))


def _setter(name: str, buffer: Slice, number: int = 0, writes: bool = False) -> Launch:
    """Its last scalar stands for the conditional handle, which is only known in a graph."""
    spec = KernelSpec(name, ONE_THREAD, (buffer,), frozenset(() if writes else {0}), (number, 0))
    return LoaderSpec("ptx", _control_image(), name, 3), spec


def read_predicate(predicate: Slice) -> Launch:
    return _setter("braze_read_predicate", predicate)


def select_branch(index: Slice, branches: int) -> Launch:
    return _setter("braze_select_branch", index, branches - 1)


def start_count(counter: Slice, turns: int) -> Launch:
    return _setter("braze_start_count", counter, turns, writes=True)


def count_down(counter: Slice) -> Launch:
    return _setter("braze_count_down", counter, writes=True)


def nothing() -> Launch:
    """Fills a body that would otherwise have no node."""
    name = "braze_nothing"
    return LoaderSpec("ptx", _control_image(), name, 0), KernelSpec(name, ONE_THREAD, (), frozenset())


@cache
def stamp() -> LoaderSpec:
    """Takes totals, a buffer that it leaves alone, an offset and a sign. Adds the time, signed, and counts."""
    return LoaderSpec("ptx", image("sm_75", entry("braze_stamp", 4, _STAMP)), "braze_stamp", 4)


@cache
def log_time() -> LoaderSpec:
    """Takes three buffers that it leaves alone, the address of a log, and a mark.

    The log is pairs of words: its count and capacity, and then each mark with its time, for as long as there is room.
    """
    name = "braze_log_time"
    return LoaderSpec("ptx", image("sm_75", entry(name, 5, _LOG_TIME, unused=3)), name, 5)
