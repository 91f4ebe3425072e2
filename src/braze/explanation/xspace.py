"""Writes a device's timeline as XProf's `XSpace` message, in the text format of protocol buffers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from braze.explanation.timeline import COPY, Span

_FIRST_LINE = 1 << 20
"""If JAX's CUDA plugin is installed, it adds lines to the same device, under the numbers of streams."""


class _Bar(NamedTuple):
    label: str
    scope: str
    start: int
    stop: int


def _quoted(text: str) -> str:
    """Every byte is escaped, since the text is the user's."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'


def _without_bare_copies(run: Sequence[Span]) -> list[Span]:
    """A copy that the compiler adds has no scope, and would cut the one around it in two."""
    return [span for span in run if span.work[:2] != (COPY, "")]


def _scope_bars(spans: Sequence[Span], depth: int = 0) -> Iterator[_Bar]:
    """A bar for each stretch of spans under one name, and within it those of the next depth."""
    for names, group in itertools.groupby(spans, lambda span: span.work.scope.split("/")[: depth + 1]):
        if len(names) > depth and names != [""]:
            inner = list(group)
            yield _Bar(names[-1], "/".join(names), inner[0].start, inner[-1].stop)
            yield from _scope_bars(inner, depth + 1)


def plane_text(kind_of_device: str, index: int, runs: Sequence[Sequence[Span]]) -> str:
    """A plane with three lines: the programs, the user's scopes, and the kernels."""
    lines = {
        "Programs": [_Bar(run[0].work.program, "", run[0].start, run[-1].stop) for run in runs],
        "Scopes": [bar for run in runs for bar in _scope_bars(_without_bare_copies(run))],
        "Kernels": [_Bar(work.name, work.scope, start, stop) for run in runs for work, start, stop in run],
    }
    kinds: dict[tuple[str, str], int] = {}
    origin, text = runs[0][0].start, [f'planes {{ id: {index} name: "/device:{kind_of_device}:{index}"']
    text.append('stat_metadata { key: 1 value { id: 1 name: "scope" } }')
    for number, (title, bars) in enumerate(lines.items(), _FIRST_LINE):
        text.append(f'lines {{ id: {number} name: "{title}" timestamp_ns: {origin}')
        for bar in bars:
            kind = kinds.setdefault(bar[:2], len(kinds) + 1)
            offset, duration = 1000 * (bar.start - origin), 1000 * (bar.stop - bar.start)
            text.append(f"events {{ metadata_id: {kind} offset_ps: {offset} duration_ps: {duration} }}")
        text.append("}")
    for (label, scope), kind in kinds.items():
        statistic = f"stats {{ metadata_id: 1 str_value: {_quoted(scope)} }}" if scope else ""
        text.append(f"event_metadata {{ key: {kind} value {{ id: {kind} name: {_quoted(label)} {statistic} }} }}")
    return "\n".join([*text, "}\n"])
