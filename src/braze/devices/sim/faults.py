"""Puts into words what a kernel did wrong."""

import ctypes
from collections import defaultdict
from itertools import groupby

from braze.devices.sim import abi
from braze.devices.sim.state import Fault, Memory
from braze.errors import DeviceError
from braze.runtime.executable.kernel import KernelSpec
from braze.runtime.target import WARP


def raise_fault(memory: Memory, spec: KernelSpec) -> None:
    """Raises the recorded fault. It also forgets the abandoned wave, so that the next launch starts clean."""
    state = memory.state
    if state.fault == Fault.DEADLOCK:
        what = _describe_deadlock(memory)
    else:
        slot, thread = divmod(state.current, 1 << state.thread_bits)
        what = f"thread {thread} of block {state.first_block + slot} {_describe_deed(state, spec)}"
    state.fault = Fault.NONE
    for records in (memory.threads, memory.meetings):
        ctypes.memset(records, 0, ctypes.sizeof(records))
    raise DeviceError(f"In kernel {spec.name}, {what}")


def _describe_deed(state: ctypes.Structure, spec: KernelSpec) -> str:
    match state.fault:
        case Fault.DIVISION:
            return "divides by zero, or overflows a division"
        case Fault.COUNTER:
            return "comes to a grid barrier whose counter was not zeroed, or has been overwritten"
        case Fault.MBARRIER:
            return "uses an mbarrier that has not been initialised"
        case Fault.FENCE:
            return "arrives at an mbarrier with no fence after its writes to an operand of a product"
        case Fault.PRODUCT:
            return "starts too many products at once, or one that reads out of bounds of the shared memory"
        case Fault.PRIVATE:
            access = f"touches {state.size} bytes at offset {state.address} of a private array"
            return _out_of_bounds(access, state, state.address, state.limit) or _misaligned(access, state)
    return _describe_access(state, spec)


def _out_of_bounds(access: str, state: ctypes.Structure, offset: int, size: int) -> str | None:
    return None if 0 <= offset <= size - state.size else f"{access}, out of bounds of its {size} bytes"


def _misaligned(access: str, state: ctypes.Structure) -> str:
    return f"{access}, which is not aligned to the {state.alignment} bytes that it claims"


def _describe_access(state: ctypes.Structure, spec: KernelSpec) -> str:
    access = f"{'reads' if state.fault == Fault.READ else 'writes'} {state.size} bytes"
    region, offset = abi.locate(state.address)
    buffer = region - abi.FIRST_BUFFER_REGION
    if region == abi.SHARED_REGION:
        name, size = "shared memory", spec.scratch_bytes
    elif 0 <= buffer < len(spec.buffers):
        name, size = f"buffer {buffer}", spec.buffers[buffer].size
    else:
        return f"{access} out of bounds, far from any buffer"
    access += f" at offset {offset} of {name}"
    if problem := _out_of_bounds(access, state, offset, size):
        return problem
    if state.fault == Fault.WRITE and (state.address & abi.READ_ONLY or buffer in spec.invariant):
        return f"{access}, which is invariant"
    return _misaligned(access, state)


def _describe_deadlock(memory: Memory, most: int = 4) -> str:
    state, by_plight = memory.state, defaultdict(list)
    for slot in range(state.wave_blocks):
        first = slot << state.thread_bits
        sites = [thread.site for thread in memory.threads[first : first + state.thread_count]]
        by_plight[_describe_block(sites)].append(state.first_block + slot)
    if state.wave_blocks == 1:
        return f"block {state.first_block} deadlocks: {next(iter(by_plight))}"
    clauses = [f"In blocks {_ranges(blocks)}, {plight}" for plight, blocks in by_plight.items()]
    return ". ".join(["blocks deadlock", *clauses[:most]])


def _describe_block(sites: list[int]) -> str:
    by_site = defaultdict(list)
    for number, site in enumerate(sites):
        by_site[site].append(number)
    clauses = [f"threads {_ranges(numbers)} {_doing(site)}" for site, numbers in by_site.items()]
    if len(sites) % WARP and sites[-1] and sites[-1] % len(abi.Wait) < abi.Wait.BARRIER:
        clauses.append(f"the last warp has fewer than {WARP} threads")
    return "; ".join(clauses)


def _doing(site: int) -> str:
    ordinal, wait = divmod(site, len(abi.Wait))
    return f"wait at {abi.Wait(wait).name.lower().replace('_', ' ')} {ordinal}" if site else "have ended"


def _ranges(numbers: list[int], most: int = 8) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts[:most]) + (", ..." if len(texts) > most else "")
