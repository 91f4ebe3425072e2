"""What only a mock driver can see or provoke. `test_on_mock.py` runs this file."""

import functools
import gc
import threading
from collections import Counter
from dataclasses import replace

import jax
import mocks.cublaslt
import mocks.driver
import numpy as np
import pytest
from devices.cuda.programs import Rig, Sketch, mix, ptx_for
from mocks.driver import live
from mocks.gpu import memory
from mocks.graphs import Graph, InstantiatedGraph, objects
from pjrt_support import jax_device
from runtime.moments import at_every_moment, ctrl_c

from braze.devices.cuda.device import CudaDevice
from braze.devices.cuda.diagnosis import diagnose
from braze.devices.cuda.driver import transfers
from braze.devices.cuda.graphs import replay
from braze.errors import DeviceError, OutOfMemoryError
from braze.ir.types import F32
from braze.runtime.device import QUICK_DOWNLOAD_BYTES
from braze.runtime.executable.kernel import WorkDimensions
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk
from braze.runtime.libraries.matmul import Matmul, MatrixLayout

SET_KERNEL, INSTANTIATE = "cuGraphExecKernelNodeSetParams", "cuGraphInstantiateWithFlags"
ONLY_A_LAUNCH = {"cuCtxSetCurrent": 1, "cuGraphLaunch": 1}


def calls_of(action, *arguments):
    before = Counter(mocks.driver.calls)
    action(*arguments)
    return mocks.driver.calls - before


def dot(a, b, out, workspace=None):
    """Of two vectors of float32, into the first element of `out`."""
    depth = a.size // 4
    layouts = [MatrixLayout(F32, rows, columns, "row", columns) for rows, columns in [(1, depth), (depth, 1), (1, 1)]]
    return LibraryThunk(Matmul(1, *layouts, "f32"), (a, b), (out,), workspace)


def layers(rig, count=10, with_library=False, **options):
    """A chain through the arena, with one weight for each link."""
    sketch = Sketch([1024] * count, [1024])
    t, workspace = sketch.temporary(1024), sketch.temporary(4096)
    thunks = [CopyThunk(sketch.parameters[0], t), *(mix(t, weight, t) for weight in sketch.parameters)]
    if with_library:
        thunks += [dot(weight, weight, t, workspace) for weight in sketch.parameters[:2]]
    program = rig.device.load(sketch.executable(rig.target, [*thunks, mix(t, t, sketch.results[0])], **options))
    return program, rig.addresses(program.executable)


def ones(size):
    return np.ones(size // 4, np.float32).view(np.uint8)


def newest_graph():
    return live(InstantiatedGraph)[-1].graph


def settle(rig):
    gc.collect()
    for _ in range(2):
        rig.device.context.collect()
        rig.device.fence().wait()
    rig.device.context.collect()


def test_a_small_program_is_launched_directly(rig):
    sketch = Sketch([512], [512])
    [x], [y] = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [mix(x, x, y), mix(x, y, y)]))
    addresses = rig.addresses(program.executable)
    assert calls_of(rig.launch, program, addresses) == {"cuCtxSetCurrent": 1, "cuLaunchKernelEx": 2}


def test_a_small_program_that_is_called_often_becomes_a_graph(rig):
    sketch = Sketch([512] * 3, [512])
    (a, b, c), [y] = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [mix(a, b, y), mix(c, y, y)]))
    addresses = rig.addresses(program.executable)
    served = [rig.launch(program, addresses) for _ in range(replay.DIRECT_LAUNCHES + 2)]
    assert served == [True] * replay.DIRECT_LAUNCHES + [False, True]
    assert calls_of(rig.launch, program, rig.addresses(program.executable)) == ONLY_A_LAUNCH | {SET_KERNEL: 2}
    rig.expect(rig.start(program, addresses))


def test_python_is_entered_only_to_build_a_graph_or_find_memory(rig):
    program, addresses = layers(rig, with_library=True)
    assert [rig.launch(program, addresses) for _ in range(3)] == [False, True, True]
    assert rig.launch(program, [*addresses[:-1], rig.allocate(1024)])
    rig.device.pool.trim()
    assert not rig.launch(program, addresses)
    mocks.driver.refusals["cuGraphLaunch"] = [719]
    with pytest.raises(DeviceError, match="cuGraphLaunch failed with CUDA_ERROR_LAUNCH_FAILED"):
        rig.launch(program, addresses)
    rig.expect(rig.start(program, addresses, ones))


def test_a_few_bytes_are_read_without_python_unless_that_takes_long(rig, monkeypatch):
    place = functools.partial(jax.device_put, device=jax_device(rig.device))
    slow, download = [], rig.device.download
    monkeypatch.setattr(rig.device, "download", lambda *arguments: slow.append(arguments[-1]) or download(*arguments))
    for prompt, size in [(False, 4), (True, 5), (True, QUICK_DOWNLOAD_BYTES), (True, QUICK_DOWNLOAD_BYTES + 1)]:
        monkeypatch.setitem(mocks.driver.settings, "prompt", prompt)
        np.testing.assert_array_equal(place(sent := rig.noise(size)), sent)
    mocks.driver.refusals["cuStreamQuery"] = [0] + [mocks.driver.NOT_READY] * 1000
    np.testing.assert_array_equal(place(sent := rig.noise(6)), sent)
    assert slow == [4, QUICK_DOWNLOAD_BYTES + 1, 6]


def test_only_nodes_whose_addresses_moved_are_patched(rig):
    program, addresses = layers(rig, with_library=True)
    rig.launch(program, addresses)
    assert calls_of(rig.launch, program, addresses) == ONLY_A_LAUNCH
    addresses[-1] = rig.allocate(1024)
    assert calls_of(rig.launch, program, addresses) == ONLY_A_LAUNCH | {SET_KERNEL: 1}
    addresses[1] = rig.allocate(1024)
    made = calls_of(rig.launch, program, addresses)
    assert [made[name] for name in ("cublasLtMatmul", SET_KERNEL, "cuGraphExecMemsetNodeSetParams")] == [1, 3, 1]
    assert not made[INSTANTIATE]
    rig.expect(rig.start(program, addresses, ones))


@pytest.mark.parametrize("sets", [2, 3, replay.MAX_INSTANCES])
def test_sets_of_addresses_that_recur_need_no_patches(rig, sets):
    program, _ = layers(rig, with_library=True)
    cycle = [rig.addresses(program.executable) for _ in range(sets)]
    for addresses in 2 * cycle:
        rig.launch(program, addresses)
    for addresses in cycle:
        assert calls_of(rig.launch, program, addresses) == ONLY_A_LAUNCH


def test_sets_recur_even_if_one_address_is_always_new(rig):
    program, _ = layers(rig, count=20)
    cycle = [rig.addresses(program.executable) for _ in range(2)]
    made = [calls_of(rig.launch, program, [*addresses[:-1], rig.allocate(1024)]) for addresses in 3 * cycle]
    assert made[-2:] == [ONLY_A_LAUNCH | {SET_KERNEL: 1}] * 2


def test_addresses_that_never_recur_share_one_instance(rig):
    program, _ = layers(rig)
    made = [calls_of(rig.launch, program, rig.addresses(program.executable)) for _ in range(6)]
    assert sum(calls[INSTANTIATE] for calls in made) == 1


def test_edges(rig):
    sketch = Sketch([1024], [1024] * 3)
    [a], (x, y, z), workspace = sketch.parameters, sketch.results, sketch.temporary(512)
    thunks = [mix(a, a, x), dot(a, a, y, workspace), dot(a, a, z, workspace), mix(x, y, x), mix(x, y, y, early=False)]
    program = rig.device.load(sketch.executable(rig.target, [*thunks, dot(y, y, y)]))
    rig.launch(program, rig.addresses(program.executable))
    nodes = newest_graph().nodes
    edges = [{list(nodes).index(source): early for source, early in node.edges.items()} for node in nodes.values()]
    assert edges == [{}, {}, {}, {0: True, 1: True}, {3: False}, {4: True}]


def cooperative(thunk, **changes):
    return replace(thunk, spec=replace(thunk.spec, cooperative=True, **changes))


def test_cooperative_kernels_take_turns_and_have_plain_edges(rig):
    sketch = Sketch([1024], [1024] * 2)
    [a], (x, y) = sketch.parameters, sketch.results
    thunks = [mix(a, a, x), cooperative(mix(a, x, x)), mix(a, x, x), cooperative(mix(a, a, y))]
    program = rig.device.load(sketch.executable(rig.target, thunks))
    rig.launch(program, rig.addresses(program.executable))
    nodes = newest_graph().nodes
    edges = [{list(nodes).index(source): early for source, early in node.edges.items()} for node in nodes.values()]
    assert edges == [{}, {0: False}, {1: False}, {1: False}]
    assert [node.work.cooperative for node in nodes.values()] == [False, True, False, True]


@pytest.mark.parametrize("mps", [False, True])
def test_under_mps_no_conditional_node_holds_a_cooperative_kernel(rig, monkeypatch, mps):
    monkeypatch.setattr(rig.device.gpu, "uses_mps", mps)
    sketch = Sketch([1024], [1024])
    [a], [x] = sketch.parameters, sketch.results
    thunks = sketch.loop(3, lambda counter: (CaseThunk(counter, ((mix(a, a, x),), (cooperative(mix(a, x, x)),))),))
    assert bool(calls_of(rig.check, sketch, thunks)["cuGraphAddNode"]) != mps


def test_a_direct_launch_is_cooperative_too(rig):
    sketch = Sketch([1024], [1024])
    [a], [x] = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [cooperative(mix(a, a, x))]))
    rig.launch(program, rig.addresses(program.executable))
    assert objects[int(rig.device.context.stream)].queue[-1].cooperative


@pytest.mark.parametrize(("cluster", "room"), [(1, 132), (8, 128)])
def test_a_cooperative_grid_that_does_not_fit_is_refused_at_load(rig, cluster, room):
    def load(groups):
        sketch = Sketch([], [4])
        work = WorkDimensions((groups, 1, 1), (64, 1, 1), (cluster, 1, 1))
        thunk = cooperative(mix(*sketch.results * 3), work=work, scratch_bytes=200 << 10)
        return rig.device.load(sketch.executable(rig.target, [thunk]))

    load(room)
    with pytest.raises(DeviceError, match=f"{room + cluster} blocks that run at once, and there is room for {room}"):
        load(room + cluster)


@pytest.mark.parametrize(("kernels", "trips"), [(250, 32), (20, 200), (1, 10**9 + 7)])
def test_a_long_repeat_is_not_unrolled_whole(rig, kernels, trips):
    sketch = Sketch([4], [4])
    [x], [y] = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [RepeatThunk(trips, (mix(y, x, y),) * kernels)]))
    mocks.driver.refusals["cuGraphLaunch"] = [719]
    with pytest.raises(DeviceError, match="cuGraphLaunch failed with CUDA_ERROR_LAUNCH_FAILED"):
        rig.launch(program, rig.addresses(program.executable))
    assert 128 < len(live(InstantiatedGraph)[-1].work) < 300


def test_equal_products_share_a_plan(rig):
    settle(rig)
    assert calls_of(layers, rig, 10, True)["cublasLtMatmulAlgoGetHeuristic"] == 1


@pytest.mark.parametrize(
    ("call", "statuses", "moved"),
    [(SET_KERNEL, [1, 1], [-1]), (SET_KERNEL, [0, 0, 0, 1], [0, 5]), ("cuGraphExecMemsetNodeSetParams", [1], [0])],
)
def test_a_graph_that_cannot_be_patched_is_rebuilt(rig, call, statuses, moved):
    program, first = layers(rig, with_library=True)
    rig.launch(program, first)
    second = [rig.allocate(1024) if address in [first[index] for index in moved] else address for address in first]
    mocks.driver.refusals[call] = list(statuses)
    with pytest.warns(RuntimeWarning, match=f"{call} failed with CUDA_ERROR_INVALID_VALUE"):
        rig.expect(rig.start(program, second, ones))
    rig.expect(rig.start(program, first, ones))


def test_a_call_that_changes_its_form_is_rebuilt(rig, monkeypatch):
    program, first = layers(rig, with_library=True)
    rig.launch(program, first)
    monkeypatch.setattr(mocks.cublaslt, "_MULTIPLY", mocks.cublaslt.register(objects[mocks.cublaslt._MULTIPLY]))
    with pytest.warns(RuntimeWarning, match="made the nodes"):
        rig.expect(rig.start(program, rig.addresses(program.executable), ones))


@pytest.mark.parametrize("call", ["cublasLtMatmul", "cuGraphAddKernelNode", INSTANTIATE])
def test_a_failed_build_can_be_retried(rig, call):
    program, addresses = layers(rig, with_library=True)
    in_use = rig.device.pool.statistics().bytes_in_use
    mocks.driver.refusals[call] = [1]
    with pytest.raises(DeviceError, match="failed with"):
        rig.launch(program, addresses)
    assert rig.device.pool.statistics().bytes_in_use <= in_use
    rig.expect(rig.start(program, addresses, ones))


def test_ctrl_c_at_any_moment_of_building_or_patching_a_graph_spoils_nothing(rig):
    def load():
        loaded[:] = layers(rig, 2, with_library=True)

    def launch_twice():
        program, addresses = loaded
        for each in addresses, [*addresses[1::-1], addresses[2]]:
            rig.launch(program, each)

    def check():
        rig.expect(rig.start(*loaded, ones))
        load()

    loaded = []
    load()
    at_every_moment(launch_twice, ctrl_c, check)


def test_dropping_programs_frees_everything_but_calls_nothing(rig):
    def holdings():
        kinds = (Graph, InstantiatedGraph, mocks.driver.Module)
        return [*(len(live(kind)) for kind in kinds), len(mocks.cublaslt.descriptions)]

    addresses = layers(rig)[1]
    settle(rig)
    before, in_use = holdings(), rig.device.pool.statistics().bytes_in_use
    image, loads = ptx_for(rig.target, "shared by two").encode(), mocks.driver.calls["cuModuleLoadDataEx"]
    programs = [layers(rig, with_library=True, image=image)[0] for _ in range(2)]
    assert mocks.driver.calls["cuModuleLoadDataEx"] == loads + 1
    contents = [rig.start(program, addresses, ones) for program in programs][-1]
    assert not calls_of(programs.clear)
    rig.device.context.collect()
    assert holdings()[2] == before[2] + 1, "the module has work in the stream"
    rig.expect(contents)
    settle(rig)
    assert holdings() == before
    assert rig.device.pool.statistics().bytes_in_use == in_use + 2 * len(addresses) * 1024


def test_nothing_is_allocated_ahead():
    made = calls_of(CudaDevice)
    assert not any(name.startswith(("cuMem", "cuModule")) for name in made)


def test_memory_that_was_just_given_back_is_found(rig, monkeypatch):
    pool, size = rig.device.pool, 1 << 20
    pool.trim()
    rig.device.fence().wait()
    monkeypatch.setattr(mocks.driver, "FREE_BYTES", sum(block.size for block in memory.blocks.values()) + size * 3 // 2)
    pool.allocate(size)
    rig.allocate(size * 5 // 4)
    with pytest.raises(OutOfMemoryError):
        pool.allocate(size)


def test_an_older_gpu_without_memory_pools(monkeypatch):
    older = {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5, "MEMORY_POOLS_SUPPORTED": 0}
    for name, value in older.items():
        monkeypatch.setitem(mocks.driver.settings, name, value)
    rig = Rig(CudaDevice())
    sketch = Sketch([512], [512])
    [x], [y] = sketch.parameters, sketch.results
    program = rig.check(sketch, [CopyThunk(x, y), *sketch.loop(2, lambda _: (mix(y, x, y), mix(y, y, y)))])
    assert not any(any(node.edges.values()) for graph in newest_graph().family() for node in graph.nodes.values())
    rig.launch(program, rig.addresses(program.executable))
    rig.close()
    assert calls_of(rig.device.pool.trim)["cuMemFree"]


@pytest.mark.parametrize(
    ("setting", "value", "part", "message"),
    [
        ("version", 12080, "driver", r"supports CUDA 12\.8.*release 580"),
        ("COMPUTE_CAPABILITY_MAJOR", 7, "GPU", "sm_70, and Braze needs sm_75"),
    ],
)
def test_unusable_machines_are_explained(monkeypatch, setting, value, part, message):
    monkeypatch.setitem(mocks.driver.settings, setting, value)
    with pytest.raises(DeviceError, match=message) as raised:
        CudaDevice()
    assert [(each.usable, each.detail) for each in diagnose() if each.name == part] == [(False, str(raised.value))]


def test_a_missing_gpu_is_explained():
    with pytest.raises(DeviceError, match="no GPU 1"):
        CudaDevice(1)
    mocks.driver.refusals["cuInit"] = [100]
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        CudaDevice()


def test_a_failure_in_any_lane_of_a_transfer_is_reported(rig):
    data = rig.noise(8 << 20)
    for statuses in [700], [0, 700]:
        mocks.driver.refusals["cuMemcpyHtoDAsync"] = statuses
        with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
            rig.write(rig.allocate(data.size), data)


def test_ctrl_c_ends_a_transfer_only_once_no_thread_uses_the_callers_memory(monkeypatch):
    def copy(destination, source, size):
        assert threading.current_thread() is threading.main_thread() or waited_again.wait(60)
        copied.append(size)

    def interrupted_wait(_):
        monkeypatch.setattr(transfers, "wait", lambda helpers: (waited_again.set(), wait(helpers)))
        raise KeyboardInterrupt

    copied, waited_again, wait = [], threading.Event(), transfers.wait
    monkeypatch.setattr(transfers, "wait", interrupted_wait)
    monkeypatch.setattr(transfers, "COPYING_THREADS", 2)
    with pytest.raises(KeyboardInterrupt):
        transfers._ParallelCopier(lambda: copy).copy(0, 0, 8 << 20)
    assert sum(copied) == 8 << 20


def test_a_fence_reports_a_fault(rig):
    rig.write(rig.allocate(4), ones(4))
    fence = rig.device.fence()
    assert not fence.reached()
    mocks.driver.refusals.update(cuEventQuery=[700], cuEventSynchronize=[700])
    assert fence.reached()
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        fence.wait()
