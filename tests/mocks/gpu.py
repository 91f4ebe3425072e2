"""The hardware behind the mock driver: checked memory, and an interpreter for PTX without branches."""

import bisect
import math
import operator
import re
import time

import numpy as np

from braze.devices.cuda.callbacks.mailbox_kernels import WINDOW_OFFSET, Header, State


class Memory:
    """Its addresses mean nothing to the host. An access must lie within one live allocation."""

    def __init__(self):
        self.starts, self.blocks, self.top = [], {}, 0x7000_0000_0000

    def allocate(self, size):
        address, self.top = self.top, self.top + size + -size % 256 + 256
        self.add(address, np.full(size, 0xCD, np.uint8))
        return address

    def add(self, address, block):
        self.blocks[address] = block
        bisect.insort(self.starts, address)

    def free(self, address):
        self.starts.remove(address)
        del self.blocks[address]

    def view(self, address, size):
        start = self.starts[bisect.bisect_right(self.starts, address) - 1]
        assert 0 <= address - start <= self.blocks[start].size - size, f"{size} bytes at {address:#x} are not allocated"
        return self.blocks[start][address - start : address - start + size]


memory = Memory()
conditions = {}
"""The value of each conditional handle; None while it is undefined."""

_ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mad": lambda a, b, c: a * b + c,
    "min": np.minimum,
    "selp": lambda a, b, condition: np.where(condition, a, b),
}
_COMPARISONS = {"lt": operator.lt, "ne": operator.ne}
_NO_EFFECT = ("griddepcontrol", "nanosleep", "ret")


class Kernel:
    """One entry of a PTX module. All its threads take each instruction together, and all numbers are unsigned."""

    def __init__(self, name, parameters, body):
        self.name, self.parameters = name, re.findall(r"\.u64 (\w+)", parameters)
        self.arity, self.awaits = len(self.parameters), "griddepcontrol.wait" in body
        self.loaded, self.max_scratch_bytes = True, 48 * 1024
        self.instructions = []
        for statement in re.sub(r"^\s*[{}]\s*$", "", body, flags=re.MULTILINE).split(";"):
            if found := re.match(r"\s*(?:@(%\w+) )?([a-z][\w.]*)(.*)", statement, re.DOTALL):
                operands = re.findall(r"\{[^}]*\}|[^\s,()]+", found[3])
                self.instructions.append((found[1], found[2].split("."), operands))

    def __call__(self, launch):
        assert self.loaded, f"{self.name} runs after its module was unloaded"
        if self.name == "braze_ring":
            _ring(*launch.words)
        else:
            _Threads(self, launch).run()


def _ring(address, staging, site, polls):
    """Stands in for the mailbox's kernel, which has branches."""
    header = Header.from_buffer(memory.view(address, WINDOW_OFFSET))
    if site < 1 << 63:
        header.site, header.state = site, State.RUNG
    while header.state != State.ANSWERED and (polls := polls - 1):
        if header.state == State.FETCH:
            memory.view(address + WINDOW_OFFSET, header.size)[:] = memory.view(header.source, header.size)
            header.state = State.RUNG
        time.sleep(0.0001)


def parse_module(ptx):
    entries = re.findall(r"\.entry (\w+)\(([^)]*)\) \{(.*?)\nret;\n\}", ptx, re.DOTALL)
    return {name: Kernel(name, parameters, body) for name, parameters, body in entries}


class _Threads:
    def __init__(self, kernel, launch):
        self.kernel, self.scratch = kernel, np.zeros(launch.scratch_bytes, np.uint8)
        items = math.prod(launch.items)
        self.count = math.prod(launch.groups) * items
        thread = np.arange(self.count, dtype=np.uint64)
        self.values = {"%tid.x": thread % launch.items[0], "%ctaid.x": thread // items % launch.groups[0]}
        shapes = {"%nctaid": launch.groups, "%ntid": launch.items, "%cluster_nctaid": launch.cluster}
        self.uniform = {f"{name}.{axis}": n for name, shape in shapes.items() for axis, n in zip("xyz", shape)}
        self.uniform |= dict(zip(kernel.parameters, launch.words), scratch=0)

    def value(self, operand):
        if operand in self.values:
            return self.values[operand]
        return np.full(self.count, self.uniform[operand] if operand in self.uniform else int(operand), np.uint64)

    def run(self):
        for guard, (opcode, *modifiers), operands in self.kernel.instructions:
            if opcode in _NO_EFFECT:
                continue
            if opcode == "call":
                [handle], [value] = self.values["handle"].tolist(), self.values["value"].tolist()
                assert operands[0] == "cudaGraphSetConditional" and handle in conditions
                conditions[handle] = value
            elif modifiers[0] == "param":
                self.values[operands[0].strip("[]")] = self.value(operands[1].strip("[]"))
            elif opcode in ("ld", "st"):
                self.access(opcode, modifiers, operands, self.value(guard or "1").astype(bool))
            else:
                function = _COMPARISONS[modifiers[0]] if opcode == "setp" else _ARITHMETIC[opcode]
                result = function(*map(self.value, operands[1:])).astype(np.uint64)
                self.values[operands[0]] = result & 0xFFFFFFFF if modifiers[0].endswith("32") else result

    def access(self, opcode, modifiers, operands, active):
        registers, place = operands if opcode == "ld" else reversed(operands)
        base, _, offset = place.strip("[]").partition("+")
        addresses = self.value(base)[active].astype(np.int64) + int(offset or 0)
        if not addresses.size:
            return
        registers, dtype = re.findall(r"%\w+", registers), np.dtype(f"uint{modifiers[-1][1:]}")
        width, low = len(registers) * dtype.itemsize, int(addresses.min())
        assert not (addresses % width).any(), f"{self.kernel.name} makes a misaligned access"
        span = int(addresses.max()) + width - low
        cells = (self.scratch[low : low + span] if modifiers[0] == "shared" else memory.view(low, span)).view(dtype)
        for lane, register in enumerate(registers):
            index = (addresses - low) // dtype.itemsize + lane
            if opcode == "st":
                cells[index] = self.values[register][active]
            else:
                self.values[register] = np.zeros(self.count, np.uint64)
                self.values[register][active] = cells[index]
