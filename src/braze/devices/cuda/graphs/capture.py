"""Records a library call as nodes of a graph, and records it again to patch those nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from braze.devices.cuda.driver.api import Handle, bindings, cuda, failure
from braze.devices.cuda.driver.context import Context
from braze.devices.cuda.graphs.steps import LibraryStep
from braze.errors import DeviceError

_KERNEL, _MEMCPY, _MEMSET = 0, 1, 2
_PATCHABLE = {_KERNEL: "Kernel", _MEMCPY: "Memcpy", _MEMSET: "Memset"}
"""Values of CUgraphNodeType, and how the driver's functions spell them."""


class CaptureError(DeviceError):
    """A capture was invalidated, and the driver may have destroyed its graph."""


class Node(NamedTuple):
    handle: Handle
    is_kernel: bool


class Recording:
    """The nodes that one call added to a graph, with the edges that the library chose, programmatic ones too."""

    def __init__(
        self, context: Context, graph: Handle, step: LibraryStep, table: Sequence[int], after: Sequence[Handle] = ()
    ) -> None:
        tails = _capture(context, graph, step, table, list(after))
        self.tails = [Node(tail, cuda.cuGraphNodeGetType(tail) == _KERNEL) for tail in tails]
        self.nodes: list[Handle] = []
        self.parameters: list[tuple[int, Any]] = []
        """Each node's type and parameters, which point into the node."""
        self.form: list[tuple] = []
        """What two recordings must share if the parameters of one are to fit the nodes of the other."""
        self._visit(tails, {int(node) for node in after})

    def _visit(self, tails: list[Handle], outside: set[int]) -> None:
        """Walk back from the tails, so that a recording of the same form lists its nodes in the same order."""
        self.nodes += [tail for tail in tails if int(tail) not in outside]
        positions = {int(node): position for position, node in enumerate(self.nodes)}
        for node in self.nodes:
            sources = [source for source in _dependencies(node, len(outside) + 2) if int(source) not in outside]
            for source in sources:
                if positions.setdefault(int(source), len(self.nodes)) == len(self.nodes):
                    self.nodes.append(source)
            kind = int(cuda.cuGraphNodeGetType(node))
            found: Any = getattr(cuda, f"cuGraph{_PATCHABLE[kind]}NodeGetParams")(node) if kind in _PATCHABLE else None
            code = (int(found.func), int(found.kern)) if kind == _KERNEL else None
            self.parameters.append((kind, found))
            self.form.append((kind, code, [positions[int(source)] for source in sources]))


def _dependencies(node: Handle, room: int) -> list[Handle]:
    # Asking for just their number passes no array for the edges' data, which the driver may refuse as lossy.
    nodes, _, count = cuda.cuGraphNodeGetDependencies(node, room)
    return nodes[:count] if count < room else _dependencies(node, 2 * room)


def _capture(context: Context, graph: Handle, step: LibraryStep, table: Sequence[int], after: list) -> list[Handle]:
    """Add the call's nodes behind `after`, and return those that later work must wait for."""
    stream, relaxed = context.capture_stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    plain_edges = [cuda.CUgraphEdgeData()] * len(after)  # the bindings insist on one for each
    end = bindings().cuStreamEndCapture  # with no Python around it, where Ctrl-C could leave the stream capturing
    with context.capture_lock:
        try:
            cuda.cuStreamBeginCaptureToGraph(stream, graph, after, plain_edges, len(after), relaxed)
            step.enqueue(table, int(stream))
            return cuda.cuStreamGetCaptureInfo(stream)[3]
        finally:
            status = end(stream)[0]
            if status and status != cuda.CUresult.CUDA_ERROR_ILLEGAL_STATE:  # which says that it never began
                raise CaptureError(str(failure("cuStreamEndCapture", status)))


def patch(
    context: Context, executable: Handle, step: LibraryStep, table: Sequence[int], recordings: Sequence[Recording]
) -> None:
    """Bind each recording of `step` in an instantiated graph to `table`."""
    scratch, destroy = cuda.cuGraphCreate(0), True
    try:
        fresh = Recording(context, scratch, step, table)
        for recording in recordings:
            if recording.form != fresh.form or any(kind not in _PATCHABLE for kind, _ in fresh.parameters):
                raise DeviceError(f"a library call made the nodes {recording.form}, and then {fresh.form}")
            for node, (kind, parameters) in zip(recording.nodes, fresh.parameters):
                set_parameters = getattr(cuda, f"cuGraphExec{_PATCHABLE[kind]}NodeSetParams")
                set_parameters(executable, node, parameters, *([] if kind == _KERNEL else [context.handle]))
    except CaptureError:
        destroy = False
        raise
    finally:
        if destroy:
            cuda.cuGraphDestroy(scratch)
