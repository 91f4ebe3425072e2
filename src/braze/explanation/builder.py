"""Puts an explanation together."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braze.compiler.options import Options
from braze.compiler.pipeline import Compilation
from braze.compiler.targets import needed_features
from braze.errors import DeviceError
from braze.explanation.limits import Limits, limits_of
from braze.explanation.links import estimates, received_bytes
from braze.explanation.profiler import time_thunks, time_whole
from braze.explanation.report import Explanation, Step
from braze.explanation.rows import Row, rows_of, temporaries_of
from braze.explanation.static_figures import Describer
from braze.explanation.stops import Stops
from braze.ir import ops
from braze.ir.printer import to_text
from braze.jax_compat.locations import TEXT_FILE
from braze.runtime.arrays import DeviceArray
from braze.runtime.executable.executable import Executable, Saved
from braze.runtime.executable.thunks import leaves
from braze.standalone.inputs import Signature
from braze.standalone.portability import device_for, fitted

Inputs = Callable[[Signature], Sequence[Any]]
"""Gives a value for each input."""


def explanation_of(
    compilation: Compilation, names: tuple[str, ...], inputs: Inputs | None, seed: int, file: str = TEXT_FILE
) -> Explanation:
    executable, rows = compilation.executable, rows_of(compilation)
    target, describer = executable.target, Describer(compilation)
    stops, steps = Stops(rows, target, Options.from_environment().tuning), list(map(describer.describe, rows))
    for row, step in zip(rows, steps):
        step.stops, step.sources = stops.of(row), [source.replace(TEXT_FILE, file) for source in step.sources]
    scopes = iter(executable.scopes)
    for row, step in zip(rows, steps):
        step.module = max(itertools.islice(scopes, len(list(leaves(row.thunks)))), default="")
    temporaries = temporaries_of(rows, executable.arena_allocation)
    machine, text = f"{target.device} ({target.architecture})", to_text(compilation.graph)
    explanation = Explanation(executable.name, machine, steps, _memory(executable), temporaries, text)

    signature = Signature(executable.name, dict(zip(names, executable.parameters)))
    values = inputs(signature) if inputs else None
    operations = (node.op for node in compilation.graph.all_nodes())
    if executable.partitioning:
        explanation.devices, explanation.received_bytes = (
            executable.partitioning.devices,
            received_bytes(executable.thunks),
        )
        explanation.estimates = estimates(rows, steps, target)
        explanation.note = "Not timed: this is one device's part of a sharded program."
    elif target.device == "sim":
        explanation.note = "Not timed: the simulator's times say nothing of a GPU's."
    elif values is None and any(isinstance(op, ops.While) and op.trip_count is None for op in operations):
        explanation.note = "Not timed: on random inputs one of its loops might never end. Give it real inputs."
    else:
        try:
            _measure(explanation, rows, Saved(executable, names, needed_features(target)), signature, values, seed)
        except DeviceError as error:
            explanation.note = f"Not timed: {str(error).partition('. ')[0]}."  # without advice on how to run it
    return explanation


def _memory(executable: Executable) -> dict[str, int]:
    aliased = dict(executable.aliases)
    return {
        "inputs": sum(type.nbytes for type in executable.parameters),
        "results": sum(type.nbytes for index, type in enumerate(executable.results) if index not in aliased),
        "constants": len(executable.constants),
        "temporaries": executable.arena_bytes,
    }


def _measure(
    explanation: Explanation,
    rows: Sequence[Row],
    saved: Saved,
    signature: Signature,
    values: Sequence[Any] | None,
    seed: int,
) -> None:
    device = device_for(saved.executable)
    executable = fitted(saved, device.target)
    given = signature.random_inputs(seed) if values is None else values
    checked = (signature.argument(name, value, device) for name, value in zip(signature.inputs, given, strict=True))
    arguments = [DeviceArray.holding(device, argument).shared for argument in checked]
    explanation.seconds = time_whole(executable, device, arguments)
    times, limits = iter(time_thunks(executable, device, arguments)), limits_of(device)
    for row, step in zip(rows, explanation.steps):
        if own := list(itertools.islice(times, len(list(leaves(row.thunks))))):
            step.runs, step.seconds = own[0][0], sum(seconds for _, seconds in own)
            _compare(step, limits)
    for row in rows:
        if row.is_control:
            inner = zip(rows[row.number : row.last + 1], explanation.steps[row.number : row.last + 1])
            explanation.steps[row.number].seconds = sum(step.seconds or 0 for each, step in inner if each.thunks)
    explanation.note = (
        f"Timed on {device.description} with {'random' if values is None else 'the given'} inputs. "
        f"Its memory's limit is {limits.bytes / 1e9:,.0f} GB/s, which data in a cache can pass."
    )


def _compare(step: Step, limits: Limits) -> None:
    if step.seconds and step.runs:
        memory, arithmetic = step.bytes / limits.bytes, step.operations / limits.operations.get(step.unit, np.inf)
        step.share = step.runs * max(memory, arithmetic) / step.seconds
        step.bound = "memory" if memory >= arithmetic else "arithmetic"
