"""What `ptxas -v` says of each kernel."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelReport:
    """What one thread of a kernel uses. All but `registers` count bytes; shared memory is the static part."""

    registers: int
    spill_stores: int
    spill_loads: int
    stack_frame: int
    shared_memory: int

    @property
    def spills(self) -> bool:
        return self.spill_stores > 0 or self.spill_loads > 0


def parse_report(log: str) -> dict[str, KernelReport]:
    def number(pattern: str, section: str) -> int:
        found = re.search(rf"(\d+) {pattern}", section)
        return int(found[1]) if found else 0

    def total(pattern: str, section: str) -> int:
        """Sums a figure over a kernel and the functions that it calls, which are listed after it."""
        return sum(map(int, re.findall(rf"(\d+) {pattern}", section)))

    summary = "\n".join(line for line in log.splitlines() if not line.startswith("ptxas warning"))
    _, *pieces = re.split(r"Compiling entry function '([^']+)'", summary)
    return {
        name: KernelReport(
            registers=number("registers", section),
            spill_stores=total("bytes spill stores", section),
            spill_loads=total("bytes spill loads", section),
            stack_frame=number("bytes stack frame", section),
            shared_memory=number("bytes smem", section),
        )
        for name, section in zip(pieces[::2], pieces[1::2])
    }
