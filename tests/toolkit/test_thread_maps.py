import itertools
import random
from collections import defaultdict
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import run, shaped
from fuzz.forced_plans import forced_options, module_of
from fuzz.programs import random_program
from toolkit.user_kernels import lowered

from braze.codegen.thunks import ThunkEmitter
from braze.compiler import Options, compile_source
from braze.compiler.pipeline import optimise
from braze.devices import open_device
from braze.devices.host.target import host_target
from braze.errors import BrazeError
from braze.frontend import read_module
from braze.ir import ops
from braze.passes.rows.ops import CombineRuns, Distribute
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.arena import pack_arena, pack_constants
from braze.plan.memory.buffers import Assignment, placed_steps
from braze.plan.planner import make_plan, scheduler_for
from braze.runtime.target import H100
from braze.toolkit import emitters
from braze.toolkit.specs import WorkDimensions

SCATTERS = (ops.Scatter, CombineRuns, Distribute)
TARGETS = pytest.mark.parametrize("target", [H100, host_target()], ids=["sm_90", "host"])


def fusions_of(module, target, options=None):
    """As `emitters.fusions`, without the time that machine code takes."""
    options = options or Options()
    plan = make_plan(optimise(module.graph, target, options), scheduler_for(target, options.tuning), module.aliases)
    assignment, context = Assignment(module, plan), ThunkEmitter(target)
    pack_constants(assignment.constants, 1000), pack_arena(assignment.temporaries, 1001)
    found = map(context.emitter_for, placed_steps(assignment.actions))
    return [each for each in found if isinstance(each, emitters.FusionEmitter)]


def fusions(function, *arguments, target=H100):
    return fusions_of(read_module(lowered(function, *arguments)), target)


def assert_each_element_is_written_once(found):
    """The pieces of a concatenation may be in several kernels. Scatters and loops promise nothing."""
    counts = defaultdict(int)
    for fusion in {fusion.placed.step: fusion for fusion in found}.values():
        for root, value in enumerate(fusion.stored):
            if not isinstance(value.op, SCATTERS) and not isinstance(fusion.placed.step, TeamStep):
                thread_map = fusion.thread_to_output(root)
                assert thread_map, fusion.kernel.text
                counts[value] = counts[value] + thread_map.counts()
    for value, count in counts.items():
        assert count.shape == value.shape and (count == 1).all(), value.op
    return len(counts)


def layer_norm(x, gain):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gain


PROGRAMS = {
    "a map with a ragged end": (lambda x: jnp.tanh(x), shaped(300_007)),
    "a map of bytes, with two roots": (lambda x: (x + 1, x > 3), shaped(1021, 333, dtype=np.int8)),
    "a broadcast": (lambda x, y: x[:, None] * y, shaped(517), shaped(1031)),
    "a transpose": (lambda x: x.transpose(0, 2, 1), shaped(3, 301, 517)),
    "a concatenation": (lambda x, y: jnp.concatenate([-x, y, x], 1), shaped(130, 77), shaped(130, 1001)),
    "short rows": (lambda x: x.sum(1), shaped(40_003, 7)),
    "long rows of odd length": (jax.nn.softmax, shaped(300, 4099)),
    "few rows": (lambda x: jnp.argmax(x, 1), shaped(3, 300_007)),
    "columns": (lambda x: x.sum(0), shaped(5003, 131)),
    "everything": (lambda x: x.max(), shaped(1_000_003)),
    "a gradient": (jax.grad(lambda *given: (layer_norm(*given) ** 3).sum(), (0, 1)), shaped(1030, 384), shaped(384)),
    "distances": (lambda x, y: abs(x[:, None] - y).sum(2), shaped(517, 19), shaped(301, 19)),
    "a gather": (lambda x, i: x[i], shaped(1000, 33), shaped(517, dtype=np.int32)),
    "a scan": (lambda x: jnp.cumsum(x, 1), shaped(7, 30_011)),
    "top-k": (lambda x: jax.lax.top_k(x, 8), shaped(33, 30_011)),
    "tiny matrices": (lambda x: x @ x + 1, shaped(100_003, 3, 3)),
    "a chain of products": (
        lambda x, a, b: jax.nn.relu(x @ a) @ b + 1,
        *(shaped(*shape, dtype=jnp.bfloat16) for shape in ((10_003, 64), (64, 64), (64, 16))),
    ),
    "a sort": (jnp.sort, shaped(33, 1000)),
}


@TARGETS
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_element_is_written_exactly_once(name, target):
    assert assert_each_element_is_written_once(fusions(*PROGRAMS[name], target=target))


@TARGETS
def test_each_element_is_written_exactly_once_under_any_plan(target):
    proven = 0
    for seed in range(40):
        rng = random.Random(seed)
        found = fusions_of(
            module_of(random_program(seed)[0], rng), replace(target, cores=rng.choice([2, 5])), forced_options(rng)
        )
        proven += assert_each_element_is_written_once(found)
    assert proven > 100


@pytest.mark.parametrize("function", [jnp.tanh, jnp.transpose, jax.nn.softmax, lambda x: x.sum(1)])
def test_a_kernel_writes_what_its_map_says(function):
    """Only the first groups run, on a device that fills fresh memory with NaN."""
    sim, x = open_device("sim"), np.ones((203, 301), np.float32)
    executable, (fusion,) = (
        compile_source(lowered(function, x), sim.target),
        emitters.fusions(lowered(function, x), "sim"),
    )
    (thunk,), thread_map = executable.thunks, fusion.thread_to_output(0)
    assert thunk.spec.work == fusion.launch_dimensions() and thunk.spec.name == fusion.name
    fewer = replace(thunk, spec=replace(thunk.spec, work=replace(thunk.spec.work, groups=(2, 1, 1))))
    (result,) = run(replace(executable, thunks=(fewer,)), sim, [x])
    items = itertools.product(range(2), range(thunk.spec.work.item_count))
    mapped = sorted(element for group, item in items for element in thread_map.elements(group, item))
    assert mapped == list(zip(*np.nonzero(~np.isnan(result)))) and 0 < len(mapped) < result.size


def by_type(types, shape):
    return [type.shape for type in types].index(shape)


@TARGETS
def test_an_item_reads_the_elements_that_its_own_are_made_of(target):
    (fusion,) = fusions(lambda x, y: x[::-1, 1::2] + y, shaped(64, 96), shaped(48), target=target)
    x, y = (fusion.thread_to_input(0, by_type(fusion.operands, shape)) for shape in ((64, 96), (48,)))
    work = fusion.launch_dimensions()
    for place in (0, 0), (work.group_count - 1, work.item_count // 2):
        written = fusion.thread_to_output(0).elements(*place)
        assert written and set(x.elements(*place)) == {(63 - row, 2 * column + 1) for row, column in written}
        assert set(y.elements(*place)) == {(column,) for _, column in written}


@TARGETS
@pytest.mark.parametrize("name", ["a transpose", "long rows of odd length", "columns", "a scan"])
def test_inputs_are_followed_through_scratch_and_loops(name, target):
    counts = 0
    for fusion in fusions(*PROGRAMS[name], target=target):
        for (root, _), (operand, value) in itertools.product(
            enumerate(fusion.roots), enumerate(fusion.placed.step.reads)
        ):
            if not value.operands and value.shape == PROGRAMS[name][1].shape:
                counts += fusion.thread_to_input(root, operand).counts()
    assert np.min(counts) >= 1


def test_a_root_has_no_reads_of_an_operand_that_only_another_needs():
    (fusion,) = fusions(lambda x, y: ((x * y).sum(1), x + 1), shaped(512, 256), shaped(256))
    total, other, y = by_type(fusion.roots, (512,)), by_type(fusion.roots, (512, 256)), by_type(fusion.operands, (256,))
    assert fusion.thread_to_input(total, y).counts().all()
    assert str(fusion.thread_to_input(other, y)) == "nothing" and fusion.thread_to_input(other, 1 - y).counts().all()
    with pytest.raises(BrazeError, match="There is no root 2: the fusion has 2"):
        fusion.thread_to_output(2)


@TARGETS
def test_a_map_that_depends_on_data_is_absent(target):
    table, rows, indices = shaped(1000, 32), shaped(512, 32), shaped(512, dtype=np.int32)
    (gather,) = fusions(lambda x, i: x.at[i].get(mode="clip"), table, indices, target=target)
    assert gather.thread_to_input(0, by_type(gather.operands, table.shape)) is None
    assert gather.thread_to_input(0, 1 - by_type(gather.operands, table.shape)).counts().all()
    for function, where in [
        (lambda x, y, i: x.at[i].add(y), indices),
        (lambda x, y, i: jax.lax.dynamic_update_slice(x, y, (i, 0)), shaped(dtype=np.int32)),
    ]:
        scatter = fusions(function, table, rows, where, target=target)[-1]
        assert scatter.thread_to_output(0) is None
        assert scatter.thread_to_input(0, by_type(scatter.operands, rows.shape)).counts().all()


def test_a_loop_in_one_kernel_has_no_maps():
    loop = fusions(lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), shaped(64))[-1]
    assert "loop" in loop.name and loop.thread_to_output(0) is None


@pytest.mark.parametrize(
    ("work", "shape", "unroll"),
    [
        (WorkDimensions.of(3, 128), (20, 100, 3), 4),
        (WorkDimensions.of((2, 3, 2), (4, 2, 3)), (1001,), 3),
        (WorkDimensions.of(5, 32), (), 1),
        (WorkDimensions.of(0, 32), (4, 0), 2),
    ],
)
def test_the_default_map_covers_any_shape_once(work, shape, unroll):
    np.testing.assert_array_equal(emitters.default_thread_map(work, shape, unroll).counts(), np.ones(shape))


def test_the_default_map_gives_an_item_neighbours_and_then_strides():
    thread_map = emitters.default_thread_map(WorkDimensions.of((2, 2), (4, 2)), (10, 10), unroll=2)
    assert thread_map.elements(group=(1, 0), item=(2, 1)) == [(2, 8), (2, 9), (9, 2), (9, 3)]
    assert thread_map.elements(group=(0, 1), item=(3, 0)) == [(3, 8), (3, 9)]
    with pytest.raises(BrazeError, match="has no item 4"):
        thread_map.elements(0, 4)
    with pytest.raises(BrazeError, match="cannot cover"):
        emitters.default_thread_map(WorkDimensions.of(0), (4,))


def test_the_compiler_maps_plain_elementwise_work_by_the_default():
    (fusion,) = fusions(jnp.negative, shaped(1 << 19))
    own, work = fusion.thread_to_output(0), fusion.launch_dimensions()
    default = emitters.default_thread_map(work, own.shape, unroll=len(own.elements(0, 0)))
    assert own.elements(5, 77) == default.elements(5, 77) and len(own.elements(5, 77)) > 1
