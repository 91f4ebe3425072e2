"""A mock of libcuda, with the C interface of `cuda.h`.

Nothing enqueued runs until the host waits or polls for it, so whatever is freed or reused too early is caught.
"""

import ctypes
import functools
import math
import threading
from collections import Counter, deque
from ctypes import c_char_p, c_int, c_uint, c_uint64
from dataclasses import dataclass, field, replace

import mocks.graphs as graphs
import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUjit_option, CUlaunchAttributeID
from mocks.gpu import Kernel, conditions, memory, parse_module
from mocks.graphs import Conditional, Graph, InstantiatedGraph, Launch, Memset, objects, register
from mocks.library import Refusal, address_of, c_function, load_as_library, put, words

from braze.devices.cuda import toolchain

INVALID_VALUE, OUT_OF_MEMORY, INVALID_PTX, ILLEGAL_STATE, NOT_FOUND, NOT_READY = 1, 2, 218, 401, 500, 600
DEVICE_MAP = 2
PATIENCE = 8
"""So many queries in a row about one event count as a wait."""
CONTEXT, TOTAL_BYTES, FREE_BYTES = 0xC0, 1 << 30, 3 << 28

settings = {
    "version": 13000,
    "prompt": False,  # whether work ends as soon as the host asks about it
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
    "MEMORY_POOLS_SUPPORTED": 1,
    "CLUSTER_LAUNCH": 1,
    "COOPERATIVE_LAUNCH": 1,
    "KERNEL_EXEC_TIMEOUT": 0,
    "MPS_ENABLED": 0,
    **dict(zip(["MAX_GRID_DIM_X", "MAX_GRID_DIM_Y", "MAX_GRID_DIM_Z"], [2**31 - 1, 65535, 65535])),
    **dict(zip(["MAX_BLOCK_DIM_X", "MAX_BLOCK_DIM_Y", "MAX_BLOCK_DIM_Z"], [1024, 1024, 64])),
}
calls = Counter()
refusals = {}
"""For a function's name, the statuses that its next calls return; zero lets a call through."""
last_assembled = ""
"""The mock cannot run machine code, so it takes any cubin for this PTX. With None, its kernels do nothing."""

_functions, _pinned = {}, []
_thread, _lock = threading.local(), threading.RLock()


def _structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_SHAPE = (("groups", c_uint * 3), ("items", c_uint * 3), ("scratch_bytes", c_uint))
_KernelNode = _structure(("func", c_uint64), *_SHAPE, *((name, c_uint64) for name in ("words", "extra", "kern", "ctx")))
_LaunchConfig = _structure(*_SHAPE, ("stream", c_uint64), ("attributes", c_uint64), ("count", c_uint))
_Attribute = _structure(("id", c_int), ("pad", c_int), ("value", c_uint * 16))
_MemsetNode = _structure(
    ("dst", c_uint64), ("pitch", c_uint64), ("value", c_uint), ("unit", c_uint), ("width", c_uint64), ("rows", c_uint64)
)
_ConditionalNode = _structure(
    *(("type", c_int), ("reserved", c_int * 3), ("handle", c_uint64), ("kind", c_int), ("size", c_uint)),
    *(("bodies", c_uint64), ("ctx", c_uint64), ("unused", c_uint64 * 26)),
)
_PLAIN_EDGE, _PROGRAMMATIC_EDGE = bytes(8), bytes([1, 0, 1, 0, 0, 0, 0, 0])


@dataclass(eq=False)
class Stream:
    queue: deque = field(default_factory=deque)
    enqueued: int = 0
    graph: int = 0
    """What it is capturing into, behind the nodes in `tails`."""
    tails: list = field(default_factory=list)

    def enqueue(self, work, early=False):
        if not self.graph:
            self.queue.append(work)
            self.enqueued += 1
            return
        node = objects[self.graph].add(work)
        for tail in self.tails:
            objects[node].depend_on(tail, early and objects[tail].kind == graphs.KERNEL)
        self.tails = [node]

    def drain(self, until):
        while self.enqueued - len(self.queue) < until:
            self.queue.popleft()()


@dataclass
class Module:
    kernels: dict
    is_idle: bool = False


def live(kind):
    return [thing for thing in objects.values() if isinstance(thing, kind)]


def export(function, needs_context=True):
    @functools.wraps(function)
    def call(*arguments):
        with _lock:
            calls[function.__name__] += 1
            assert not needs_context or getattr(_thread, "context", 0) == CONTEXT, "the thread has no context"
            pending = refusals.get(function.__name__)
            return (pending and pending.pop(0)) or function(*arguments)

    _functions[function.__name__] = c_function(call, INVALID_VALUE)
    return _functions[function.__name__]


contextless = functools.partial(export, needs_context=False)


def install(directory):
    objects[1] = Stream()  # the legacy default stream
    load_as_library(directory / "libcuda.so.1", _functions | {"cuGetProcAddress_v2": cuGetProcAddress})


@contextless
def cuGetProcAddress(name: c_char_p, out, version: c_int, flags, status):
    put(out, address_of(_functions[name.decode()]) if name.decode() in _functions else 0)
    put(status, 0, c_int)


@contextless
def cuGetErrorString(status: c_int, out):
    put(out, ctypes.addressof(_REFUSED))


_REFUSED = ctypes.create_string_buffer(b"the mock driver refuses")


@contextless
def cuInit(flags: c_uint):
    assert flags == 0


@contextless
def cuDriverGetVersion(out):
    put(out, settings["version"], c_int)


@contextless
def cuDeviceGetCount(out):
    put(out, 1, c_int)


@contextless
def cuDeviceGet(out, ordinal: c_int):
    put(out, ordinal, c_int)


@contextless
def cuDeviceGetName(out, size: c_int, device: c_int):
    ctypes.memmove(out, b"Mock GPU\0", 9)


@contextless
def cuDeviceGetUuid(out, device: c_int):
    ctypes.memmove(out, bytes([device] * 16), 16)


@contextless
def cuDeviceTotalMem(out, device: c_int):
    put(out, TOTAL_BYTES)


@contextless
def cuDeviceGetAttribute(out, attribute: c_int, device: c_int):
    put(out, settings[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")], c_int)


@contextless
def cuDevicePrimaryCtxRetain(out, device: c_int):
    put(out, CONTEXT)


@contextless
def cuCtxSetCurrent(context):
    _thread.context = context


@export
def cuStreamCreate(out, flags: c_uint):
    assert flags == 1, "a blocking stream would wait for other libraries' work"
    put(out, register(Stream()))


@export
def cuStreamSynchronize(stream):
    objects[stream].drain(objects[stream].enqueued)


@export
def cuStreamQuery(stream):
    if settings["prompt"]:
        objects[stream].drain(objects[stream].enqueued)
    return NOT_READY if objects[stream].queue else 0


@export
def cuEventCreate(out, flags: c_uint):
    put(out, register(None))


@export
def cuEventRecord(event, stream):
    objects[event] = (objects[stream], objects[stream].enqueued)


@export
def cuEventQuery(event):
    stream, position = objects[event]
    _thread.polls = _thread.polls + 1 if getattr(_thread, "polled", None) is objects[event] else 1
    _thread.polled = objects[event]
    if _thread.polls == PATIENCE:
        stream.drain(position)
    return NOT_READY if stream.enqueued - len(stream.queue) < position else 0


@export
def cuEventSynchronize(event):
    stream, position = objects[event]
    stream.drain(position)


@export
def cuEventDestroy(event):
    del objects[event]


@export
def cuStreamWaitEvent(stream, event, flags: c_uint):
    awaited, position = objects[event]
    objects[stream].enqueue(lambda: awaited.drain(position))


def _allocate(out, size):
    if size + sum(block.size for block in memory.blocks.values()) > FREE_BYTES:
        raise Refusal(OUT_OF_MEMORY)
    put(out, memory.allocate(size))


@export
def cuMemAllocAsync(out, size, stream):
    assert settings["MEMORY_POOLS_SUPPORTED"] and not objects[stream].graph
    _allocate(out, size)


@export
def cuMemAlloc(out, size):
    _allocate(out, size)


@export
def cuMemFreeAsync(address, stream):
    objects[stream].enqueue(lambda: memory.free(address))


@export
def cuMemFree(address):
    memory.free(address)


@export
def cuMemHostAlloc(out, size, flags: c_uint):
    _pinned.append(ctypes.create_string_buffer(size))
    put(out, ctypes.addressof(_pinned[-1]))
    if flags == DEVICE_MAP:
        memory.add(ctypes.addressof(_pinned[-1]), np.frombuffer(_pinned[-1], np.uint8))


@export
def cuMemFreeHost(address):
    memory.free(address)


@export
def cuStreamWriteValue32(stream, address, value: c_uint, flags: c_uint):
    objects[stream].enqueue(lambda: memory.view(address, 4).view(np.uint32).fill(value))


def _check_pinned(address, size):
    assert any(0 <= address - ctypes.addressof(chunk) <= len(chunk) - size for chunk in _pinned), "pageable memory"


def _host_address(address, size):
    return memory.view(address, size).ctypes.data


@export
def cuMemcpyHtoDAsync(destination, source, size, stream):
    _check_pinned(source, size)
    objects[stream].enqueue(lambda: ctypes.memmove(_host_address(destination, size), source, size))


@export
def cuMemcpyDtoHAsync(destination, source, size, stream):
    _check_pinned(destination, size)
    objects[stream].enqueue(lambda: ctypes.memmove(destination, _host_address(source, size), size))


@export
def cuMemcpyDtoDAsync(destination, source, size, stream):
    objects[stream].enqueue(lambda: ctypes.memmove(_host_address(destination, size), _host_address(source, size), size))


@export
def cuMemcpyAsync(destination, source, size, stream):
    objects[stream].enqueue(lambda: ctypes.memmove(_host_address(destination, size), _host_address(source, size), size))


_assemble = functools.cache(toolchain.assemble)


@export
def cuModuleLoadDataEx(out, image, count: c_uint, options, values):
    given = dict(zip((c_int * count).from_address(options), words(values, count)))
    ptx = last_assembled if ctypes.string_at(image, 4) == b"\x7fELF" else ctypes.string_at(image).decode()
    if ptx is None:
        return put(out, register(Module({}, is_idle=True)))
    try:
        _assemble(ptx, f"sm_{settings['COMPUTE_CAPABILITY_MAJOR']}{settings['COMPUTE_CAPABILITY_MINOR']}")
    except toolchain.ToolchainError as error:
        log = str(error).encode()[: given[int(CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)] - 1]
        ctypes.memmove(given[int(CUjit_option.CU_JIT_ERROR_LOG_BUFFER)], log, len(log))
        raise Refusal(INVALID_PTX) from None
    put(out, register(Module({name: register(kernel) for name, kernel in parse_module(ptx).items()})))


@export
def cuModuleUnload(module):
    assert not any(stream.graph for stream in live(Stream)), "a module is unloaded during a capture"
    for function in objects.pop(module).kernels.values():
        objects[function].loaded = False


@export
def cuModuleGetFunction(out, module, name: c_char_p):
    if objects[module].is_idle:
        objects[module].kernels[name.decode()] = register(Kernel(name.decode(), "", "griddepcontrol.wait;"))
    if name.decode() not in objects[module].kernels:
        raise Refusal(NOT_FOUND)
    put(out, objects[module].kernels[name.decode()])


@export
def cuFuncGetAttribute(out, attribute: c_int, function):
    values = {"MAX_THREADS_PER_BLOCK": 1024, "MAX_DYNAMIC_SHARED_SIZE_BYTES": objects[function].max_scratch_bytes}
    put(out, values[CUfunction_attribute(attribute).name.removeprefix("CU_FUNC_ATTRIBUTE_")], c_int)


@export
def cuFuncGetParamInfo(function, index, offset, size):
    if index >= objects[function].arity:
        raise Refusal(INVALID_VALUE)
    put(offset, 8 * index)
    put(size, 8)


@export
def cuFuncSetAttribute(function, attribute: c_int, value: c_int):
    assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    objects[function].max_scratch_bytes = value


def _launch(function, shape, pointers):
    kernel = objects[function]
    assert kernel.loaded and shape.scratch_bytes <= kernel.max_scratch_bytes and min(*shape.groups, *shape.items) > 0
    arguments = tuple(words(pointer, 1)[0] for pointer in words(pointers, kernel.arity))
    return Launch(function, arguments, tuple(shape.groups), tuple(shape.items), shape.scratch_bytes)


def _node_launch(address):
    parameters = _KernelNode.from_address(address)
    assert not parameters.extra
    return _launch(parameters.func or parameters.kern, parameters, parameters.words)


def _with_attribute(launch, attribute, value):
    if attribute == CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        return replace(launch, cluster=tuple(value[:3]))
    assert attribute == CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    return replace(launch, cooperative=value[0] == 1)


def _attributes(configuration):
    return (_Attribute * configuration.count).from_address(configuration.attributes)


@export
def cuLaunchKernelEx(address, function, pointers, extra):
    configuration = _LaunchConfig.from_address(address)
    launch, early = _launch(function, configuration, pointers), False
    for attribute in _attributes(configuration):
        if attribute.id == CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
            assert attribute.value[0] == 1 and objects[function].awaits
            early = True
        else:
            launch = _with_attribute(launch, attribute.id, attribute.value)
    assert not (early and launch.cooperative)
    objects[configuration.stream].enqueue(launch)


def _groups_per_core(function, items, scratch_bytes):
    assert scratch_bytes <= objects[function].max_scratch_bytes
    return min(32, settings["MAX_THREADS_PER_MULTIPROCESSOR"] // items, (228 << 10) // (scratch_bytes + 1024))


@export
def cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, items: c_int, scratch_bytes):
    put(out, _groups_per_core(function, items, scratch_bytes), c_int)


@export
def cuOccupancyMaxActiveClusters(out, function, address):
    configuration = _LaunchConfig.from_address(address)
    [cluster] = _attributes(configuration)
    assert cluster.id == CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    groups = _groups_per_core(function, math.prod(configuration.items), configuration.scratch_bytes)
    put(out, groups * settings["MULTIPROCESSOR_COUNT"] // math.prod(cluster.value[:3]), c_int)


@contextless
def cuTensorMapEncodeTiled(out, kind: c_int, rank: c_uint, address, extents, strides, box, steps):
    """With the limits that `cuda.h` states."""
    sides = list((c_uint * rank).from_address(box))
    assert address % 16 == 0 and all(0 < extent <= 1 << 32 for extent in words(extents, rank))
    assert all(stride % 16 == 0 and stride < 1 << 40 for stride in words(strides, rank - 1))
    assert all(0 < side <= 256 for side in sides)
    encoded = [address, kind, *words(extents, rank), *words(strides, rank - 1), *sides]
    (c_uint64 * 16).from_address(out)[:] = encoded + [0] * (16 - len(encoded))


@export
def cuGraphCreate(out, flags: c_uint):
    put(out, register(Graph()))


@export
def cuGraphDestroy(graph):
    members = list(objects[graph].family())
    for handle in [handle for handle, thing in objects.items() if getattr(thing, "graph", thing) in members]:
        if not isinstance(objects[handle], InstantiatedGraph):
            del objects[handle]


@export
def cuGraphAddKernelNode(out, graph, sources, count, parameters):
    put(out, objects[graph].add(_node_launch(parameters), words(sources, count)))


@export
def cuGraphKernelNodeSetAttribute(node, attribute: c_int, value):
    objects[node].work = _with_attribute(objects[node].work, attribute, (c_uint * 3).from_address(value))


@export
def cuGraphAddDependencies(graph, sources, targets, data, count):
    assert ctypes.string_at(data, 8 * count) in (_PLAIN_EDGE * count, _PROGRAMMATIC_EDGE * count)
    for source, target in zip(words(sources, count), words(targets, count)):
        objects[graph].nodes[target].depend_on(source, ctypes.string_at(data, 8) == _PROGRAMMATIC_EDGE)


@export
def cuGraphConditionalHandleCreate(out, graph, context, default: c_uint, flags: c_uint):
    assert (context, flags) == (CONTEXT, 0)
    handle = register(None)
    conditions[handle] = None
    objects[graph].conditions.add(handle)
    put(out, handle)


@export
def cuGraphAddNode(out, graph, sources, data, count, address):
    parameters = _ConditionalNode.from_address(address)
    assert (parameters.type, parameters.ctx, data) == (graphs.CONDITIONAL, CONTEXT, 0)
    assert not any(parameters.reserved) and not any(parameters.unused)
    assert (parameters.kind == graphs.SWITCH and parameters.size) or (parameters.kind, parameters.size) == (1, 1)
    bodies = (c_uint64 * parameters.size)(*(register(Graph()) for _ in range(parameters.size)))
    parameters.bodies = ctypes.addressof(bodies)
    put(out, objects[graph].add(Conditional(parameters.handle, parameters.kind, bodies), words(sources, count)))


@export
def cuStreamBeginCaptureToGraph(stream, graph, sources, data, count, mode: c_int):
    assert not objects[stream].graph and not objects[stream].enqueued and not any(words(data, count))
    objects[stream].graph, objects[stream].tails = graph, list(words(sources, count))


@export
def cuStreamGetCaptureInfo(handle, status, id, graph, tails, data, count):
    stream = objects[handle]
    stream.answer = (c_uint64 * len(stream.tails))(*stream.tails), (c_uint64 * len(stream.tails))()
    put(status, 1, c_int)
    for out, value in zip(
        (graph, count, tails, data), (stream.graph, len(stream.tails), *map(address_of, stream.answer))
    ):
        put(out, value)


@export
def cuStreamEndCapture(stream, out):
    if not objects[stream].graph:
        raise Refusal(ILLEGAL_STATE)
    put(out, objects[stream].graph)
    objects[stream].graph = 0


@export
def cuGraphNodeGetType(node, out):
    put(out, objects[node].kind, c_int)


@export
def cuGraphNodeGetDependencies(node, sources, data, count):
    assert sources and data, "without room for the edges' data, a query may be lossy"
    found = list(objects[node].edges)[: words(count, 1)[0]]
    words(sources, len(found) + 1)[: len(found)] = found
    put(count, len(found))


@export
def cuGraphKernelNodeGetParams(handle, out):
    node, parameters = objects[handle], _KernelNode.from_address(out)
    launch = node.work
    values = (c_uint64 * len(launch.words))(*launch.words)
    pointers = (c_uint64 * len(values))(*(ctypes.addressof(values) + 8 * index for index in range(len(values))))
    node.answer = values, pointers
    parameters.kern, parameters.ctx, parameters.words = launch.function, CONTEXT, ctypes.addressof(pointers)
    parameters.groups, parameters.items = launch.groups, launch.items


@export
def cuGraphMemsetNodeGetParams(node, out):
    parameters, memset = _MemsetNode.from_address(out), objects[node].work
    parameters.dst, parameters.unit, parameters.width, parameters.rows = memset.address, 1, memset.size, 1


@export
def cuGraphInstantiateWithFlags(out, graph, flags):
    put(out, register(InstantiatedGraph(objects[graph])))


@export
def cuGraphExecKernelNodeSetParams(executable, node, parameters):
    old = objects[node].work
    objects[executable].update(
        node, replace(_node_launch(parameters), cluster=old.cluster, cooperative=old.cooperative)
    )


@export
def cuGraphExecMemsetNodeSetParams(executable, node, address, context):
    assert context == CONTEXT
    parameters = _MemsetNode.from_address(address)
    objects[executable].update(node, Memset(parameters.dst, parameters.width))


@export
def cuGraphLaunch(executable, stream):
    objects[stream].enqueue(objects[executable].launch())


@export
def cuGraphExecDestroy(executable):
    del objects[executable]
