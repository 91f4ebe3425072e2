"""Checks a finished plan: its order, its schedules, its memory and the tree of each launch."""

import heapq
from collections.abc import Iterator, Sequence

from braze.ir import ops
from braze.ir.graph import Parameter
from braze.plan.fusion.partition import storage
from braze.plan.fusion.stage import size_of
from braze.plan.kernels.launches import Launch, launch_of, launches_in
from braze.plan.kernels.tree import Leaf, leaves_of
from braze.plan.memory.buffers import Assignment, Buffer
from braze.plan.steps import CallStep, KernelStep, Plan, inputs, outputs
from braze.runtime.executable.kernel import Slice


def plan_faults(plan: Plan, assignment: Assignment) -> Iterator[str]:
    yield from _order_faults(plan)
    yield from _overlaps(assignment.temporaries)
    for action in launches_in(assignment.actions):
        launch = launch_of(action)
        for leaf in leaves_of(launch.kernel.body):
            yield from (f"{fault}, in this {launch.kernel}" for fault in _leaf_faults(leaf, launch))


def _order_faults(plan: Plan) -> Iterator[str]:
    last_writer = {value: index for index, step in enumerate(plan.steps) for value in outputs(step)}
    uses = [(index, value) for index, step in enumerate(plan.steps) for value in inputs(step)]
    for index, value in uses + [(len(plan.steps), storage(result)) for result in plan.graph.results]:
        is_given = value in plan.graph.parameters if type(value.op) is Parameter else not value.operands
        if last_writer.get(value, -1 if is_given or isinstance(value.op, ops.Constant) else index) >= index:
            yield f"step {index} reads a {value.type} before it is stored"
    for step in plan.steps:
        for body in step.bodies if isinstance(step, CallStep) else ():
            yield from _order_faults(body)


def _overlaps(temporaries: Sequence[Buffer]) -> Iterator[str]:
    lives: dict[int, list[tuple[int, int, int]]] = {}  # for the arena, and for the host's
    placed = (buffer for buffer in temporaries if isinstance(buffer.home, Slice) and buffer.size)
    for buffer in sorted(placed, key=lambda buffer: buffer.first):
        live = lives.setdefault(buffer.slice.allocation, [])
        while live and live[0][0] < buffer.first:
            heapq.heappop(live)
        start, end = buffer.slice.offset, buffer.slice.offset + buffer.size
        if any(start < other_end and other_start < end for _, other_start, other_end in live):
            yield f"a {buffer.type} at byte {start} of the arena overlaps another value that is in use"
        heapq.heappush(live, (buffer.last, start, end))


def _leaf_faults(leaf: Leaf, launch: Launch) -> Iterator[str]:
    step, (blocks, threads) = leaf.step, leaf.step.launch
    if homeless := [value for value in (*step.reads, *outputs(step)) if value not in leaf.homes]:
        yield f"a {homeless[0].type} has no home"
        return
    if threads > leaf.thread.high + 1 or (isinstance(step, KernelStep) and blocks > leaf.block.high + 1):
        yield f"a leaf needs {blocks} blocks of {threads} threads, and is given fewer"
    for home in leaf.homes.values():
        if home.space == "shared" and home.offset + home.shift.high + home.size > launch.kernel.shared_bytes:
            yield f"{home} passes the end of shared memory"
    for home in (leaf.homes[value] for value in outputs(step)):
        if home.space == "buffer" and not launch.written[launch.parameters[home.number]]:
            yield f"{home} is written, but marked read-only"
    if isinstance(step, KernelStep) and step.schedule:
        scheduled = [axis for split in step.schedule.splits for axis in split.axes if axis.extent > 1]
        if set(scheduled) != step.region.axes or size_of(scheduled) != step.region.size:
            yield "a schedule does not take each axis of its region once"
        if len(step.stages) > 1 and (flaw := step.region.flaw()):
            yield f"stages share a region although {flaw}"
