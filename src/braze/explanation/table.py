"""An explanation as text, and the words for its figures that the page uses too."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence

from braze.errors import printable
from braze.explanation.report import Explanation, Step

HEADINGS = ("#", "step", "scope", "bytes", "registers", "runs", "time", "of limit", "source", "module")
_RIGHT_ALIGNED = {"#", "bytes", "registers", "runs", "time", "of limit"}
_WIDEST_SOURCE = 36


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:,.0f} {units[-1]}"


def size_text(size: int) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB"))


def time_text(seconds: float) -> str:
    return _scaled(round(seconds * 1e6, 2), ("µs", "ms", "s"))


def _source_text(sources: Sequence[str]) -> str:
    files = itertools.groupby((source.rpartition(":") for source in sources), lambda parts: parts[0])
    text = " ".join(f"{os.path.basename(file)}:{','.join(line for *_, line in lines)}" for file, lines in files)
    return text if len(text) <= _WIDEST_SOURCE else text[: _WIDEST_SOURCE - 3] + "..."


def cells(step: Step) -> list[str]:
    """The step's cell under each of `HEADINGS`."""
    return [
        str(step.number),
        step.name,
        step.scope or step.kind,
        size_text(step.bytes) if step.bytes else "",
        f"{step.registers or ''}{' spills' * bool(step.spilled_bytes)}",
        "" if step.runs is None else f"{step.runs:,}",
        time_text(step.seconds) if step.seconds is not None and step.runs != 0 else "",
        "" if step.share is None else f"{step.share:.0%} {'mem' if step.bound == 'memory' else 'ops'}",
        _source_text(step.sources),
        step.module if len(step.module) <= _WIDEST_SOURCE else "..." + step.module[3 - _WIDEST_SOURCE :],
    ]


def summary(explanation: Explanation) -> list[str]:
    counts = Counter("library call" if step.kind == "library" else step.kind for step in explanation.steps)
    plural = {"copy": "copies", "branch": "branches"}
    steps = ", ".join(f"{n} {kind if n == 1 else plural.get(kind, f'{kind}s')}" for kind, n in counts.items())
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in explanation.memory.items())
    lines = [
        f"{explanation.name} for {explanation.machine}: {steps or 'no work'}",
        f"Peak memory {size_text(explanation.peak_bytes)}: {parts}",
    ]
    if explanation.seconds is not None:
        alone = sum(step.seconds or 0 for step in explanation.steps if not step.depth)
        lines.append(f"A run takes {time_text(explanation.seconds)}; its steps, one at a time, {time_text(alone)}")
    if explanation.devices > 1:
        lines.append(f"Each of {explanation.devices} devices receives {size_text(explanation.received_bytes)} in a run")
    for link, bandwidth, computing, communicating, seconds in explanation.estimates:
        parts = f"{time_text(computing)} to compute and {time_text(communicating)} to communicate"
        lines.append(f"Estimate over {link} at {bandwidth / 1e9:.0f} GB/s: {time_text(seconds)}, from {parts}")
    return [*lines, explanation.note]


def table(explanation: Explanation) -> str:
    """Reasons recur, so each is given once."""
    codes: dict[str, str] = {}
    rows = [[*HEADINGS, "stops"]]
    for step in explanation.steps:
        number, name, *others = cells(step)
        reasons = dict.fromkeys(codes.setdefault(stop.reason, f"r{len(codes) + 1}") for stop in step.stops)
        rows.append([number, "  " * step.depth + name, *others, " ".join(reasons)])
    columns = [column for column in zip(*rows) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    aligners = [str.rjust if column[0] in _RIGHT_ALIGNED else str.ljust for column in columns]
    aligned = [[align(cell, width) for cell in column] for align, column, width in zip(aligners, columns, widths)]
    lines = ["  ".join(row).rstrip() for row in zip(*aligned)]
    legend = [f"{code:4} {reason}" for reason, code in codes.items()]
    blocks = (lines, legend, summary(explanation))
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)
