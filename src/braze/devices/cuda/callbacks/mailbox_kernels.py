"""The mailbox's layout in mapped pinned memory, and the GPU's half of its protocol.

A kernel sets `state` to RUNG and spins. The host sets it to ANSWERED, which ends the kernel, or to FETCH: the
kernel then copies `size` bytes from `source` into the window, and rings again. A kernel also ends after a given
number of polls, and then another must take over the wait.
"""

from enum import IntEnum
from functools import cache

from braze.devices.cuda.graphs.support_kernels import ONE_THREAD, Launch, entry, image
from braze.native.records import record
from braze.runtime.executable.kernel import ALIGNMENT, KernelSpec, LoaderSpec, Slice, WorkDimensions

Header = record("Header", "failed:int finished:int launched:int state:int closed:int site source size")
"""`launched` and `finished` count runs. The end of a run clears `failed`, and then sets `finished`."""
WINDOW_OFFSET, WINDOW_BYTES = ALIGNMENT, 1 << 20
_RING_ITEMS, _UNIT = 512, 16


class State(IntEnum):
    ANSWERED = 0
    RUNG = 1
    FETCH = 2


# Only thread 0 talks to the host. The others wait at the barriers, in case there is something to fetch.
_RING = f"""
    .reg .pred %leads, %fetches, %rings;
    .reg .b64 %polls;
    mov.u64 %polls, %x3;
    mov.u32 %r0, %tid.x;
    mul.wide.u32 %x3, %r0, {_UNIT};
    setp.eq.u32 %leads, %r0, 0;
    setp.ge.s64 %rings, %x2, 0;
    and.pred %p, %leads, %rings;
    @%p st.relaxed.sys.global.u64 [%x0+{Header.site.offset}], %x2;
RING:
    barrier.sync 0;
    mov.u32 %r0, {State.ANSWERED};
    @!%leads bra HEARD;
    @!%rings bra SPIN;
    fence.acq_rel.sys;
    st.relaxed.sys.global.u32 [%x0+{Header.state.offset}], {State.RUNG};
SPIN:
    ld.acquire.sys.global.u32 %r0, [%x0+{Header.state.offset}];
    setp.ne.u32 %p, %r0, {State.RUNG};
    @%p bra HEARD;
    sub.s64 %polls, %polls, 1;
    setp.le.s64 %p, %polls, 0;
    @%p bra HEARD;
    ld.relaxed.sys.global.u32 %r1, [%x0+{Header.closed.offset}];
    setp.eq.u32 %p, %r1, 0;
    @%p bra SPIN;
    st.relaxed.sys.global.u32 [%x0+{Header.failed.offset}], 1;
    st.relaxed.sys.global.u32 [%x0+{Header.state.offset}], {State.ANSWERED};
HEARD:
    setp.eq.u32 %p, %r0, {State.FETCH};
    barrier.red.or.pred %fetches, 0, %p;
    @!%fetches bra DONE;
    ld.relaxed.sys.global.u64 %x1, [%x0+{Header.source.offset}];
    ld.relaxed.sys.global.u64 %x2, [%x0+{Header.size.offset}];
    mov.u64 %t0, %x3;
COPY:
    setp.ge.u64 %p, %t0, %x2;
    @%p bra COPIED;
    add.u64 %t1, %x1, %t0;
    add.u64 %t2, %x0, %t0;
    ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%t1];
    st.global.v4.b32 [%t2+{WINDOW_OFFSET}], {{%r0, %r1, %r2, %r3}};
    add.u64 %t0, %t0, {_RING_ITEMS * _UNIT};
    bra COPY;
COPIED:
    fence.acq_rel.sys;
    setp.eq.u32 %rings, 0, 0;
    bra RING;
DONE:
"""
_VETO = """
    ld.relaxed.sys.global.u32 %r0, [%x0];
    setp.ne.u32 %p, %r0, 0;
    mov.u32 %r0, 0;
    @%p st.global.u8 [%x1], %r0;
"""


@cache
def _image() -> bytes:
    return image("sm_75", entry("braze_ring", 4, _RING), entry("braze_veto", 2, _VETO))


def ring(header: Slice, staging: Slice, site: int | None, polls: int) -> Launch:
    """Without a `site`, it goes on with the last kernel's wait.

    It claims to write both slices, which orders it among the other callbacks and their copies.
    """
    work = WorkDimensions((1, 1, 1), (_RING_ITEMS, 1, 1))
    spec = KernelSpec("braze_ring", work, (header, staging), frozenset(), (-1 if site is None else site, polls))
    return LoaderSpec("ptx", _image(), spec.name, 4), spec


def veto(failed: Slice, predicate: Slice) -> Launch:
    """Clears a loop's predicate if a callback has failed."""
    spec = KernelSpec("braze_veto", ONE_THREAD, (failed, predicate), frozenset({0}))
    return LoaderSpec("ptx", _image(), spec.name, 2), spec
