import gc
import random
from dataclasses import replace

import numpy as np
import pytest
from devices.cuda.programs import Sketch, kernel, mix, part, ptx_for, random_thunks

from braze.devices.cuda import toolchain
from braze.devices.cuda.graphs import replay, steps, support_kernels
from braze.errors import DeviceError, InvalidProgramError
from braze.ir.types import TensorType
from braze.runtime.call import run
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, KernelThunk, RepeatThunk
from braze.runtime.target import SIMULATED_H100
from braze.toolkit import loading, specs

pytestmark = pytest.mark.gpu

SLOW = 100_000
"""Nanoseconds: long enough for a kernel that does not wait for this one to overtake it."""


@pytest.fixture
def sketch():
    return Sketch([512, 512], [512, 512])


@pytest.fixture(params=["direct", "graph"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(replay, "DIRECT_STEPS", 100 if request.param == "direct" else 0)


def result_of(rig, sketch, thunk):
    """The first result's bytes, from the second of two runs at different addresses."""
    program = rig.device.load(sketch.executable(rig.target, [thunk]))
    for _ in range(2):
        addresses = rig.addresses(program.executable)
        rig.launch(program, addresses)
    return rig.read(addresses[len(sketch.parameters)], 512)


def test_no_work(rig, sketch):
    x, y = sketch.parameters[0], sketch.results[0]
    nothing = [CopyThunk(part(x, 0, 0), part(y, 0, 0)), RepeatThunk(0, (mix(x, x, y),)), RepeatThunk(10**9, ())]
    rig.check(sketch, [*nothing, CaseThunk(sketch.number(0), ((), ()))])


@pytest.mark.parametrize("early", [False, True])
def test_chain(rig, sketch, either_way, early):
    (a, b), (y, z), t = sketch.parameters, sketch.results, sketch.temporary(512)
    rig.check(sketch, [mix(a, b, t, 1, early, SLOW), mix(t, a, y, 2, early), mix(y, t, z, 3, early)])


def test_cubin(rig, sketch, either_way):
    cubin = toolchain.assemble(ptx_for(rig.target), rig.target.architecture).cubin
    rig.check(sketch, [mix(*sketch.parameters, sketch.results[0])], image=cubin, format="cubin")


@pytest.mark.parametrize("slow_branch", [0, 1])
@pytest.mark.parametrize("early", [False, True])
def test_a_join_waits_for_each_branch(rig, sketch, slow_branch, early):
    (a, b), (y, _), (s, t, u) = sketch.parameters, sketch.results, [sketch.temporary(512) for _ in range(3)]
    branches = [mix(s, a, out, index, early, SLOW * (index == slow_branch)) for index, out in enumerate((t, u))]
    rig.check(sketch, [mix(a, b, s, 0, early), *branches, mix(t, u, y, 0, early)])


def test_a_write_waits_for_a_read_under_another_name(rig, sketch):
    (a, b), (y, z) = sketch.parameters, sketch.results
    rig.check(sketch, [mix(a, b, z, delay=SLOW), mix(b, b, y), mix(a, z, z)], aliases=((0, 0),))


@pytest.mark.parametrize(
    ("source", "destination", "size"), [(0, 256, 70_000), (16, 0, 70_013), (4, 8, 5_003), (1, 2, 777), (0, 0, 3)]
)
def test_copy(rig, either_way, source, destination, size):
    sketch = Sketch([80_000], [80_000])
    rig.check(sketch, [CopyThunk(Slice(0, source, size), Slice(1, destination, size))])


def test_launch_shape(rig, sketch, either_way):
    shape = kernel("shape", (), sketch.results[:1], groups=(4, 3, 2), items=(5, 6, 7))
    assert result_of(rig, sketch, shape).view(np.uint32)[:6].tolist() == [4, 3, 2, 5, 6, 7]


def test_cluster(rig, sketch, either_way):
    if rig.target.capability < 90:
        pytest.skip("clusters need sm_90")
    shape = kernel("shape", (), sketch.results[:1], groups=(4, 2, 1), cluster=(2, 2, 1))
    assert result_of(rig, sketch, shape).view(np.uint32)[6:9].tolist() == [2, 2, 1]


def test_all_of_shared_memory_and_a_negative_scalar(rig, sketch, either_way):
    for size in (rig.target.max_scratch_bytes, 1024):
        thunk = kernel("through_scratch", (), sketch.results[:1], (size - 8, -size), scratch=size)
        assert result_of(rig, sketch, thunk).view(np.int64)[0] == -size


@pytest.mark.parametrize("count", [1, 5, 16, 23, 64])
def test_repeat(rig, sketch, monkeypatch, count):
    monkeypatch.setattr(steps, "CHUNK_NODES", 8)
    (a, b), (y, z) = sketch.parameters, sketch.results
    rig.check(sketch, [mix(a, b, z), RepeatThunk(count, (mix(y, z, y), mix(z, y, z))), mix(y, a, y)])


def test_long_repeat(rig):
    sketch = Sketch([4], [4])
    [x], [y] = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [RepeatThunk(2 * steps.CHUNK_NODES + 3, (mix(y, x, y),))]))
    for _ in range(2):
        rig.expect(rig.start(program, rig.addresses(program.executable)))


def test_nested_repeats_count_afresh(rig, sketch, monkeypatch):
    monkeypatch.setattr(steps, "CHUNK_NODES", 2)
    (a, b), (y, z) = sketch.parameters, sketch.results
    rig.check(sketch, [RepeatThunk(3, (RepeatThunk(5, (mix(y, a, y),)), mix(z, y, z))), mix(z, b, y)])


@pytest.mark.parametrize("trips", [0, 1, 7])
def test_while(rig, sketch, trips):
    (a, b), (y, z) = sketch.parameters, sketch.results
    loop = sketch.loop(trips, lambda _: (mix(y, a, y), CopyThunk(y, z)))
    rig.check(sketch, [mix(a, b, y, delay=SLOW), *loop, mix(y, z, z)])


@pytest.mark.parametrize("index", Sketch.SMALL_NUMBERS)
def test_case(rig, sketch, index):
    (a, b), (y, z) = sketch.parameters, sketch.results
    branches = ((mix(a, b, y, 1),), (), (mix(a, b, y, 2), mix(a, a, z)), (CopyThunk(b, y),))
    rig.check(sketch, [CaseThunk(sketch.number(index), branches), mix(y, z, z)])


def test_a_case_follows_an_index_that_moves(rig):
    sketch = Sketch([4], [4])
    [index], [y] = sketch.parameters, sketch.results
    case = CaseThunk(index, tuple((mix(y, y, y, salt),) for salt in range(3)))
    rig.check(sketch, [case], fill=lambda size: rig.random.integers(0, 3, 1, np.int32).view(np.uint8))


def test_a_join_of_a_conditional_and_a_kernel(rig, sketch):
    (a, b), (y, z) = sketch.parameters, sketch.results
    rig.check(sketch, [*sketch.loop(2, lambda _: (mix(y, a, y),)), mix(a, b, z, delay=SLOW), mix(y, z, z)])


@pytest.mark.parametrize("depth", [2, 5])
def test_nested_control_flow(rig, sketch, depth):
    (a, b), (y, z) = sketch.parameters, sketch.results

    def nest(level):
        if not level:
            return (mix(y, a, y),)
        return sketch.loop(2, lambda counter: (CaseThunk(counter, (nest(level - 1), (mix(z, y, z),))), mix(y, b, y)))

    rig.check(sketch, nest(depth))


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(rig, sketch, monkeypatch, seed):
    monkeypatch.setattr(steps, "CHUNK_NODES", 3)
    arena = sketch.temporary(512)
    thunks = random_thunks(random.Random(seed), sketch, [*sketch.results, arena], count=30, depth=2 * (seed % 2))
    rig.check(sketch, [CopyThunk(sketch.parameters[0], arena), *thunks], aliases=((0, 0),) * (seed % 3 == 0))


def test_patching_leaves_launches_in_flight_alone(rig, sketch):
    (a, b), (y, z) = sketch.parameters, sketch.results
    loop = sketch.loop(2, lambda _: (mix(y, a, y, delay=5 * SLOW),))
    for thunks in ([mix(a, b, y, delay=10 * SLOW), mix(y, b, z), mix(z, a, y)], [*loop, mix(y, b, z)]):
        program = rig.device.load(sketch.executable(rig.target, thunks))
        address_sets = [rig.addresses(program.executable) for _ in range(8)]
        for contents in [rig.start(program, addresses) for addresses in address_sets]:
            rig.expect(contents)


def test_more_sets_of_addresses_than_instances(rig, sketch):
    (a, b), (y, z) = sketch.parameters, sketch.results
    program = rig.device.load(sketch.executable(rig.target, [mix(a, b, y), mix(y, b, z), mix(z, a, y)]))
    for addresses in 3 * [rig.addresses(program.executable) for _ in range(replay.MAX_INSTANCES + 2)]:
        rig.expect(rig.start(program, addresses))


def test_the_arena_may_move(rig, sketch):
    (a, b), (y, _), t = sketch.parameters, sketch.results, sketch.temporary(123_456)
    t = part(t, 0, 512)
    program = rig.check(sketch, [mix(a, b, t), mix(t, b, t), mix(t, a, y)])
    usurper = {rig.allocate(program.executable.arena_bytes): rig.noise(512)}
    rig.write(*next(iter(usurper.items())))
    rig.expect(rig.start(program, rig.addresses(program.executable)) | usurper)


def test_a_program_may_be_dropped_while_it_runs(rig, sketch, either_way):
    (a, b), (y, _) = sketch.parameters, sketch.results
    thunks = [mix(a, b, y, delay=10 * SLOW), CopyThunk(sketch.number(-1), part(y, 0, 4))]
    executable = sketch.executable(rig.target, thunks, image=ptx_for(rig.target, "unshared").encode())
    contents = rig.start(rig.device.load(executable), rig.addresses(executable))
    gc.collect(0)
    successor = rig.device.load(replace(sketch.executable(rig.target, []), constants=bytes(32)))
    rig.expect(contents)
    rig.expect(rig.start(successor, rig.addresses(executable)))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"groups": (1, 65536, 1)}, "groups, but the limit"),
        ({"groups": (2**31, 1, 1)}, "groups, but the limit"),
        ({"items": (64, 32, 1)}, "2048 items, but the limit"),
        ({"items": (1, 1, 128)}, "each extent must be"),
        ({"groups": (3, 1, 1), "cluster": (2, 1, 1)}, "do not divide"),
        ({"groups": (32, 1, 1), "cluster": (32, 1, 1)}, "clusters of"),
        ({"scratch": 1 << 20}, "bytes of scratch"),
    ],
)
def test_a_launch_that_cannot_fit_is_refused(rig, sketch, launch, message):
    with pytest.raises(DeviceError, match=message):
        rig.device.load(sketch.executable(rig.target, [kernel("shape", (), sketch.results[:1], **launch)]))


def test_malformed_executables_are_refused(rig, sketch):
    (a, _), (y, _) = sketch.parameters, sketch.results
    for thunk, message in [
        (kernel("shape", (a,), (y,)), "takes 1 arguments"),
        (mix(a, part(a, 4, 512), y), "outside"),
        (CopyThunk(Slice(99, 0, 512), y), "outside"),
        (CopyThunk(part(a, 0, 4), y), "another size"),
    ]:
        with pytest.raises(InvalidProgramError, match=message):
            rig.device.load(sketch.executable(rig.target, [thunk]))
    ptx, thunks = ptx_for(rig.target), [mix(a, a, y)]
    for executable, message in [
        (
            sketch.executable(rig.target, thunks, image=ptx.replace("nanosleep", "nap").encode()),
            r"(?s)INVALID_PTX.*nap",
        ),
        (sketch.executable(rig.target, thunks, image=ptx.replace("mix_early", "other").encode()), "mix_early"),
        (sketch.executable(rig.target, thunks, format="object"), "for the CPU"),
        (sketch.executable(SIMULATED_H100, thunks), "sim"),
    ]:
        with pytest.raises(DeviceError, match=message):
            rig.device.load(executable)


@pytest.mark.parametrize("launches", [1, 3])
def test_packed_parameters_follow_their_buffers(rig, launches):
    body = "ld.global.u64 %t0, [%x2]; add.u64 %t0, %t0, %x0; st.global.u64 [%x1], %t0;"
    ptx = support_kernels.image("sm_75", support_kernels.entry("add", 3, body))
    loader = loading.from_ptx(ptx, packing=[loading.Scalar(0), loading.Address(1), loading.Address(0, 8)])
    x = np.arange(2, dtype=np.uint64)
    types = (TensorType(x.shape, x.dtype),), (TensorType((), x.dtype),)
    spec = specs.launch_spec(loader, specs.WorkDimensions.of(1), [Slice(0, 0, 16)], [Slice(1, 0, 8)], [40])
    program = rig.device.load(Executable("packed", rig.target, *types, (KernelThunk(0, spec),) * launches, (loader,)))
    results = [run(program, rig.device, [x + shift]) for shift in range(3)]
    assert [int(np.asarray(result)) for (result,) in results] == [41, 42, 43]
