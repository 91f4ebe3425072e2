"""Builds steps into a CUDA graph, instantiates it, and binds it to other addresses."""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from braze.devices.cuda.driver.api import Handle, cuda, failure
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.driver.launch_configuration import describe_shape, set_node_attributes
from braze.devices.cuda.graphs import capture
from braze.devices.cuda.graphs.capture import CaptureError, Node, Recording
from braze.devices.cuda.graphs.dependencies import predecessors
from braze.devices.cuda.graphs.launcher import UNBOUND, Instance, PackedCall, launcher
from braze.devices.cuda.graphs.steps import ConditionalStep, KernelStep, LibraryStep, Step, is_cooperative
from braze.runtime.executable.kernel import Slice
from braze.runtime.process.garbage_collection import few_collections

_WHOLE_GPU = Slice(-1, 0, 1)
"""Cooperative kernels are taken to write this, so that no two compete for multiprocessors."""


def _writes(step: Step) -> Collection[Slice]:
    return (*step.writes, _WHOLE_GPU) if is_cooperative(step) else step.writes


class Schedule:
    """A program's steps and the order among them, which all its graphs share."""

    def __init__(self, steps: list[Step], aliases: Mapping[int, int]) -> None:
        self.steps = steps
        self.predecessors = predecessors(((step.reads, _writes(step)) for step in steps), aliases)
        awaited = {earlier for direct in self.predecessors for earlier in direct}
        self.last = [position for position in range(len(steps)) if position not in awaited]
        conditionals = {step for step in steps if isinstance(step, ConditionalStep)}
        self.bodies = {step: [Schedule(body, aliases) for body in step.bodies] for step in conditionals}


class _Builder:
    def __init__(self, context: Context, table: Sequence[int]) -> None:
        self._context, self._table = context, table
        self.calls: list[PackedCall] = []
        self.recordings: defaultdict[LibraryStep, list[Recording]] = defaultdict(list)
        self._programmatic = cuda.CUgraphEdgeData()
        self._programmatic.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        self._programmatic.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC

    def add_schedule(self, graph: Handle, schedule: Schedule) -> list[Node]:
        """Returns the nodes that nothing waits for."""
        tails: list[list[Node]] = []

        def tails_of(positions: Sequence[int]) -> list[Node]:
            return list({int(node.handle): node for position in positions for node in tails[position]}.values())

        for step, direct in zip(schedule.steps, schedule.predecessors):
            after = tails_of(direct)
            match step:
                case KernelStep():
                    tails.append([self._add_kernel(graph, step, step.spec.scalars, after)])
                case LibraryStep():
                    recording = Recording(self._context, graph, step, self._table, [node.handle for node in after])
                    self.recordings[step].append(recording)
                    tails.append(recording.tails)
                case ConditionalStep():
                    tails.append([self._add_conditional(graph, step, schedule.bodies[step], after)])
        return tails_of(schedule.last)

    def _add_kernel(self, graph: Handle, step: KernelStep, scalars: Sequence[int], after: list[Node]) -> Node:
        call, parameters = PackedCall(step.spec, scalars, self._table), cuda.CUDA_KERNEL_NODE_PARAMS()
        describe_shape(parameters, step.spec)
        parameters.func, parameters.kernelParams = step.function.handle, call.arguments
        sources = [node.handle for node in after]
        # Only kernels can be joined programmatically. A node's edges are all of one kind, since
        # some drivers give every edge in one call to cuGraphAddDependencies the data of the first.
        if step.early and after and all(node.is_kernel for node in after):
            node, count = cuda.cuGraphAddKernelNode(graph, None, 0, parameters), len(sources)
            cuda.cuGraphAddDependencies(graph, sources, [node] * count, [self._programmatic] * count, count)
        else:
            node = cuda.cuGraphAddKernelNode(graph, sources, len(sources), parameters)
        set_node_attributes(node, step.spec)
        call.attach(int(node), parameters, parameters.getPtr())
        self.calls.append(call)
        return Node(node, is_kernel=not step.spec.cooperative)  # which keeps programmatic edges away from it

    def _add_conditional(self, graph: Handle, step: ConditionalStep, bodies: list[Schedule], after: list[Node]) -> Node:
        # The handle has no default, which would apply once for each launch and not for each entry of an inner node.
        condition = cuda.cuGraphConditionalHandleCreate(graph, self._context.handle, 0, 0)

        def add_setter(graph: Handle, setter: KernelStep, after: list[Node]) -> Node:
            return self._add_kernel(graph, setter, (*setter.spec.scalars[:-1], int(condition)), after)

        parameters = cuda.CUgraphNodeParams()
        parameters.type = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.type = getattr(cuda.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{step.kind}")
        conditional.handle, conditional.size, conditional.ctx = condition, len(bodies), self._context.handle
        node = cuda.cuGraphAddNode(graph, [add_setter(graph, step.enter, after).handle], None, 1, parameters)
        for body_graph, body in zip(conditional.phGraph_out, bodies):
            last = self.add_schedule(body_graph, body)
            if step.again:
                add_setter(body_graph, step.again, last)
        return Node(node, is_kernel=False)


def _destroy(graph: Handle, executables: list[Handle], schedule: Schedule) -> None:
    """Holding `schedule` until now has kept the graph's modules loaded."""
    for executable in executables:
        cuda.cuGraphExecDestroy(executable)
    cuda.cuGraphDestroy(graph)


class InstantiatedGraph:
    """Each has its own graph: patches name its nodes, and a graph with conditionals has only one instantiation."""

    def __init__(self, context: Context, schedule: Schedule, table: np.ndarray) -> None:
        self._context, self._table = context, table.copy()
        graph, builder = cuda.cuGraphCreate(0), _Builder(context, table.tolist())
        executables: list[Handle] = []
        disposal = context.dispose_after(self, _destroy, graph, executables, schedule)
        try:
            with few_collections():
                builder.add_schedule(graph, schedule)
        except CaptureError:
            disposal.detach()
            raise
        self._executable = cuda.cuGraphInstantiate(graph, 0)
        executables.append(self._executable)
        self._calls, self._recordings = builder.calls, builder.recordings
        self.record = Instance(executable=int(self._executable), table=self._table.ctypes.data)
        for call in reversed(self._calls):
            call.record.next, self.record.first = self.record.first, ctypes.addressof(call.record)

    @property
    def half_patched(self) -> bool:
        return self._table[0] == UNBOUND

    def patch(self, run: int, table: np.ndarray) -> None:
        """Bind later launches to `table`, which is that of the `Run` record at `run`."""
        if self._recordings:
            moved, addresses = set(np.flatnonzero(table != self._table).tolist()), table.tolist()
            self._table.fill(UNBOUND)
            for step, recordings in self._recordings.items():
                if any(part.allocation in moved for parts in (step.reads, step.writes) for part in parts):
                    capture.patch(self._context, self._executable, step, addresses, recordings)
        if status := launcher().patch(run, ctypes.addressof(self.record)):
            raise failure("cuGraphExecKernelNodeSetParams", status)
