"""What is fused, stored and shared. The random programs check that every plan computes the right thing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from compiled_functions import compiled, imported

from braze.codegen.llvm.indices import index_bits
from braze.codegen.thunks import ThunkEmitter
from braze.codegen.tile import ir
from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.cost.tuning import Tuning
from braze.ir.graph import Module
from braze.plan.kernels.records import RecordStep
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.arena import pack_arena, pack_constants
from braze.plan.memory.buffers import Assignment, Copy
from braze.plan.planner import make_plan, scheduler_for
from braze.plan.schedules.schedule import Scope
from braze.runtime.target import H100


class Planned:
    def __init__(self, function, *shapes, dtype=jnp.float32, aliases=(), **tuning):
        arguments = [jax.ShapeDtypeStruct(s, dtype) if isinstance(s, tuple) else s for s in shapes]
        graph = optimise(imported(function, arguments), H100, Options())
        types = [tuple(value.type for value in values) for values in (graph.parameters, graph.results)]
        plan = make_plan(graph, scheduler_for(H100, Tuning(**tuning)), aliases)
        assignment = Assignment(Module("planned", graph, *types, aliases), plan)
        pack_constants(assignment.constants, 1000)
        self.arena_bytes = pack_arena(assignment.temporaries, 1001)
        self.steps, self.actions = plan.steps, assignment.actions
        self.copies = [action for action in self.actions if isinstance(action, Copy)]

    @property
    def kernels(self):
        emitter = ThunkEmitter(H100)
        emitter.emit(self.actions)
        return [kernel for _, kernel in emitter.kernels]

    @property
    def team(self):
        (step,) = (step for step in self.steps if isinstance(step, TeamStep))
        return step.team


def barriers(kernel):
    return [each.op.scope for each in ir.walk(kernel.body) if isinstance(each.op, ir.Barrier)]


def normalise(x, gain):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain


@pytest.mark.parametrize("shape", [(512, 768), (3, 37, 25), (4000, 6), (200, 50_001)])
def test_a_softmax_is_one_kernel_with_no_temporary(shape):
    planned = Planned(jax.nn.softmax, shape)
    assert (len(planned.steps), planned.arena_bytes) == (1, 0)


def test_without_fusion_each_operation_is_a_kernel():
    assert len(Planned(jax.nn.softmax, (512, 768), fuse=False).steps) >= 5


def test_the_gradient_of_a_normalisation_reads_its_input_once():
    def gradient(x, gain, cotangent):
        return jax.vjp(normalise, x, gain)[1](cotangent)

    main, finish = Planned(gradient, (8192, 1000), (1000,), (8192, 1000)).steps
    assert main.region.column_reductions and max(value.type.size for value in finish.reads) < 8192 * 1000 // 8


def test_a_small_normalisation_runs_inside_the_products_after_it():
    def project(x, gain, first, second):
        return normalise(x, gain) @ first, normalise(x, gain) @ second

    steps = Planned(project, (1024,), (1024,), (1024, 2048), (1024, 512)).steps
    assert len(steps) == 2
    assert steps[0].prologue is steps[1].prologue is not None


def test_short_ragged_rows_go_through_a_small_matrix_as_records():
    planned = Planned(jnp.matmul, (200_003, 27), (27, 19))
    assert [step.per_thread for step in planned.steps if isinstance(step, RecordStep)] == [2]
    assert (len(planned.kernels), planned.copies, planned.arena_bytes) == (1, [], 0)


@pytest.mark.parametrize(("function", "asks"), [(lambda x, w: x @ w, True), (lambda x, w: w @ x, False)])
def test_only_narrow_strips_of_columns_ask_for_whole_lines(function, asks):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096,), (4096, 4096))]
    (kernel,) = compiled(function, arguments, replace(H100, keeps_ptx=True)).kernels
    assert (b"ld.global.L2::128B" in kernel.ptx) == asks


def test_pairwise_distances_are_never_stored():
    planned = Planned(lambda x: jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum(1), (5000, 3))
    assert planned.arena_bytes < 1 << 20


def test_a_long_sum_is_split_over_the_device():
    first, _ = Planned(jnp.sum, (10_000_019,)).steps
    assert first.schedule.blocks >= H100.cores


def test_a_donated_array_is_updated_in_place():
    index = jax.ShapeDtypeStruct((), jnp.int32)
    planned = Planned(lambda x, i: x.at[i].set(2 * x[i - 1]), (100_000, 64), index, aliases=((0, 0),))
    assert not planned.copies and planned.arena_bytes <= 1024


def test_temporaries_share_memory():
    def chain(x, w):
        for _ in range(12):
            x = jnp.tanh(x @ w)
        return x

    assert Planned(chain, (65536, 128), (128, 128)).arena_bytes <= 4 * 65536 * 128 * 4


def test_equal_layers_and_other_lengths_share_a_kernel():
    assert len(Planned(lambda *xs: [jnp.exp(x) for x in xs], (1 << 20,), (3_000_000,), (77, 40_000)).kernels) == 1


@pytest.mark.parametrize(("rows", "bits"), [(1 << 10, 32), (1 << 17, 64)])
def test_indices_are_wide_only_if_they_must_be(rows, bits):
    (kernel,) = Planned(lambda x: x[:, ::-1] + 1, (rows, 1 << 15), dtype=jnp.int8).kernels
    assert index_bits(kernel.operations) == bits


def test_a_transpose_goes_through_scratch_with_one_barrier():
    (kernel,) = Planned(jnp.transpose, (1001, 777)).kernels
    assert kernel.shared_bytes and barriers(kernel) == [Scope.BLOCK]


def test_a_histogram_counts_in_scratch():
    _, count = Planned(lambda x: jnp.bincount(x, length=100), (10_000_000,), dtype=jnp.int32).steps
    assert count.schedule.bins


def halve(x):
    return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)


@pytest.mark.parametrize(
    ("function", "shape", "scope", "slices"),
    [
        (jax.vmap(halve), (10_000, 2), Scope.THREAD, 10_000),
        (halve, (120,), Scope.WARP, 1),
        (jax.vmap(halve), (100, 8000), Scope.BLOCK, 100),
        (lambda x: jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x.T / 2, x), (700, 700), Scope.GRID, 1),
    ],
)
def test_a_loop_runs_at_the_scope_that_suits_it(function, shape, scope, slices):
    team = Planned(function, shape).team
    assert (team.scope, team.slices) == (scope, slices)


def test_items_that_loop_alone_need_no_barrier():
    assert not any(map(barriers, Planned(jax.vmap(halve), (10_000, 2)).kernels))


def test_a_stencil_between_kernels_copies_nothing():
    def relax(u):
        return jax.lax.fori_loop(0, 100, lambda _, u: jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1), u)

    loop = Planned(relax, (2000, 2000), loop_scope="graph").actions[-1]
    assert loop.repeats == 50 and not any(isinstance(action, Copy) for action in loop.bodies[0])
