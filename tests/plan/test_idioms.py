"""Common ways to write a computation pass over memory once, and give the right results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, error, imported, in_float64, normal, run, shaped

from braze.compiler import Options
from braze.compiler.pipeline import optimise
from braze.cost.machine import Machine
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.ir import ops
from braze.ir.graph import Module
from braze.passes import simplify
from braze.passes.counted_loops.optimise import optimise_counted_loops
from braze.passes.memory_budget import MemoryBudget
from braze.plan.kernels import tree
from braze.plan.kernels.team import TeamStep
from braze.plan.memory.buffers import Assignment, Copy, placed_steps
from braze.plan.planner import make_plan, scheduler_for
from braze.plan.steps import KernelStep
from braze.runtime.target import H100

AS_IF_LARGE = Tuning(smallest_streamed_value=0, least_spanned_bytes=0, small_domain=0, smallest_column_reduced_domain=0)


def assigned(function, shapes, **tuning):
    graph = optimise(imported(function, [shaped(*shape) for shape in shapes]), H100, Options())
    types = [tuple(value.type for value in values) for values in (graph.parameters, graph.results)]
    return Assignment(Module("idiom", graph, *types), make_plan(graph, scheduler_for(H100, Tuning(**tuning))))


def check(device, function, shapes, tuning=AS_IF_LARGE):
    arguments = [normal(index + 1, *shape)[index] for index, shape in enumerate(shapes)]
    results = run(compiled(function, arguments, device.target, tuning=tuning), device, arguments)
    for got, wanted in zip(results, in_float64(function, arguments), strict=True):
        assert error(got, wanted) < 1e-5


def test_an_array_that_is_read_only_along_diagonals_is_not_stored(device):
    def traces(a, b, c):
        def step(_, total):
            mixed = jnp.sin(a * b) * total + jnp.exp(b - c)
            return mixed.ravel()[::201].mean() + mixed.ravel()[1::201].mean()

        return jax.lax.fori_loop(0, 5, step, 1.0)

    check(device, traces, [(200, 200)] * 3)
    assert all(buffer.size < 200 * 200 for buffer in assigned(traces, [(200, 200)] * 3).temporaries)


def masked_loss(logits, labels):
    chosen = jnp.take_along_axis(logits, abs(labels).astype(int)[:, None], 1)[:, 0]
    return ((jax.nn.logsumexp(logits, 1) - chosen) * (labels > 0)).sum() / (labels > 0).sum()


def rms_norm_gradient(x, gain, cotangent):
    y, back = jax.vjp(lambda x, gain: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6) * gain, x, gain)
    dx, dgain = back(cotangent)
    return y, dx, 2 * dgain


def gated(x, bias):
    value, gate = jnp.split(jnp.tanh(x + bias), 2, 1)
    return value * jax.nn.silu(gate)


def rotated(x, angle):
    low, high = jnp.split(x, 2, 1)
    return x * angle + jnp.concatenate([-high, low], 1)


def unpacked_product(x, weights):
    packed = weights.astype(jnp.int32)
    return x @ jnp.stack([packed & 15, packed >> 4], 1).reshape(x.shape[1], -1).astype(x.dtype)


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def diffused(u):
    return u.at[1:-1, 1:-1].add(0.1 * laplacian(u))


def diagonal_loss(x):
    return jnp.diag(jax.nn.log_softmax(x)).sum()


ONE_PASS = {
    "masked loss": (jax.value_and_grad(masked_loss), lambda n: [(n, 4 * n), (n,)]),
    "RMS norm": (rms_norm_gradient, lambda n: [(2 * n, n), (n,), (2 * n, n)]),
    "gate": (gated, lambda n: [(n, 2 * n), (2 * n,)]),
    "rotation": (rotated, lambda n: [(n, n), (n,)]),
    "shift": (lambda x: x * jnp.concatenate([jnp.ones_like(x[:1]), x[:-1]]), lambda n: [(n, n)]),
    "joined rows": (lambda a, b: jax.nn.softmax(jnp.concatenate([a, b], 1)), lambda n: [(n, n), (n, n // 2)]),
    "packed weights": (unpacked_product, lambda n: [(4, 2 * n), (n, n)]),
    "interior": (diffused, lambda n: [(n, n + 3)]),
    "edges": (lambda u: diffused(u).at[0].set(0).at[:, -1].mul(2), lambda n: [(2 * n, 2 * n)]),
    "diagonal": (jax.grad(diagonal_loss), lambda n: [(n, n)]),
    **{
        mode: (lambda u, mode=mode: laplacian(jnp.pad(u, ((2, 1), (1, 3)), mode)), lambda n: [(n, n)])
        for mode in ("edge", "wrap", "reflect", "symmetric")
    },
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_kernel_passes_over_the_large_arrays(name):
    function, shapes = ONE_PASS[name]
    actions = assigned(function, shapes(2048)).actions
    assert not any(isinstance(action, Copy) for action in actions)
    assert sum(placed.step.region.size >= 1 << 21 for placed in placed_steps(actions)) == 1


@pytest.mark.parametrize("name", ONE_PASS)
def test_results_of_one_pass(device, name):
    function, shapes = ONE_PASS[name]
    check(device, function, shapes(36))


@pytest.mark.parametrize(("points", "stored"), [((4096, 8), False), ((4096, 40), True)])
def test_distances_in_few_dimensions_are_not_stored(points, stored):
    temporaries = assigned(lambda x: jnp.exp(-((x[:, None] - x) ** 2).sum(2)).sum(1), [points]).temporaries
    assert any(buffer.size > 1 << 20 for buffer in temporaries) == stored


def test_distances_in_few_dimensions():
    check(open_device("host"), lambda x, y: abs(x[:, None] - y).sum(2).min(1), [(4096, 7), (1024, 7)], Tuning())


def leapfrog(before, now):
    return jax.lax.fori_loop(0, 7, lambda _, u: (u[1], 2 * u[1] - u[0] + 0.1 * jnp.roll(u[1], 1, 0)), (before, now))


def insulated(u):
    def step(_, u):
        u = diffused(u)
        return u.at[0].set(u[1]).at[-1].set(u[-2])

    return jax.lax.fori_loop(0, 7, step, u)


LOOPS = {"leapfrog": (leapfrog, 2), "boundaries": (insulated, 1)}


@pytest.mark.parametrize("name", LOOPS)
def test_a_trip_copies_no_large_carry(name):
    function, count = LOOPS[name]
    *_, loop = (
        p for p in placed_steps(assigned(function, [(512, 512)] * count, loop_scope="graph").actions) if p.bodies
    )
    assert not any(isinstance(action, Copy) and action.source.size > 4 for action in loop.bodies[0])


@pytest.mark.parametrize("scope", ["graph", "block", "grid"])
@pytest.mark.parametrize("name", LOOPS)
def test_results_of_loops(device, name, scope):
    function, count = LOOPS[name]
    check(device, function, [(70, 66)] * count, Tuning(loop_scope=scope))


def recurrence_loss(weights, xs):
    def step(h, x):
        return jnp.tanh(x @ weights[0] + h @ weights[1]), None

    return jax.lax.scan(step, jnp.ones((xs.shape[1], weights[1].shape[0])), xs)[0].sum()


def recurrence_gradient(inward, recurrent, xs):
    return jax.grad(recurrence_loss)((inward, recurrent), xs)


def test_a_gradient_with_more_sequences_than_features_is_sliced():
    """So are the two loops that then add up the gradients of the matrices."""
    steps = [p.step for p in placed_steps(assigned(recurrence_gradient, [(8, 32), (32, 32), (50, 256, 8)]).actions)]
    loops = [step for step in steps if not isinstance(step, KernelStep) and isinstance(step.node.op, ops.While)]
    slices = [isinstance(step, TeamStep) and step.team.slices for step in loops]
    assert slices[:2] == [256, 256] and sorted(slices[2:]) == [8 * 32, 32 * 32]


def test_results_of_such_a_gradient(device):
    check(device, lambda a, b, xs: recurrence_gradient(a, b / np.float32(3), xs), [(3, 6), (6, 6), (5, 20, 3)])


def discounted(rewards, ends):
    def step(total, given):
        total = given[0] + 0.9 * (given[1] < 1) * total
        return total, total

    return jax.lax.scan(step, rewards[0], (rewards, ends), reverse=True)


def test_a_light_loop_loads_several_trips_before_it_stores():
    (team,) = (
        p.step for p in placed_steps(assigned(discounted, [(64, 2048)] * 2).actions) if isinstance(p.step, TeamStep)
    )
    (loop,) = (node for node in team.kernel.body if isinstance(node, tree.Repeat))
    kinds = [type(leaf.step.stages[0].node.op) for leaf in tree.leaves_of(loop.body)]
    assert loop.iterations == 8 and kinds[: kinds.index(ops.Scatter)].count(ops.Gather) >= 16


@pytest.mark.parametrize("trips", [4, 16, 21])
def test_results_of_a_light_loop(device, trips):
    check(device, discounted, [(trips, 45)] * 2, Tuning(loop_scope="thread"))


def test_a_product_does_not_normalise_an_element_for_each_use():
    steps = placed_steps(assigned(lambda x, w: jax.nn.standardize(x) @ w, [(32, 512), (512, 1536)]).actions)
    assert max((placed.step.region for placed in steps), key=lambda region: region.size).cost <= 2


def test_a_map_over_fields_of_records_has_no_vectors():
    def streamed(f):
        return sum(jnp.roll(f[:, field], field) for field in range(9))

    (placed,) = assigned(streamed, [(1 << 20, 9)]).actions
    assert placed.step.schedule.outer[0].width == 1


def capped_softmax_gradient(x, cotangent):
    return jax.vjp(lambda x: jax.nn.log_softmax(jnp.tanh(jnp.sin(x))), x)[1](cotangent)


def test_a_row_with_much_work_is_streamed(device):
    (placed,) = assigned(capped_softmax_gradient, [(512, 32003)] * 2).actions
    assert not placed.step.schedule.clustered and placed.step.schedule.inner.loop > 1
    check(device, capped_softmax_gradient, [(3, 9001)] * 2, Tuning(Machine(cluster_us=100.0)))


@pytest.mark.parametrize(
    "function", [lambda x, y: x.T * y[0, 0], lambda x, y: (x + y).T, lambda x, y: x.T.astype(jnp.bfloat16)]
)
def test_a_transpose_is_tiled_whichever_side_has_more_traffic(function):
    (placed,) = assigned(function, [(4608, 512)] * 2).actions
    assert placed.step.schedule.transposition


@pytest.mark.parametrize("size", [5000, 20_000, 32_768])
def test_a_short_sum_of_costly_terms_is_spread_over_blocks(size):
    def likelihood(x, shift):
        return jnp.log(abs((jax.lax.lgamma(x + shift) * jax.lax.digamma(x) + jax.lax.lgamma(3 * x)).sum()))

    assert max(placed.step.schedule.blocks for placed in assigned(likelihood, [(size,), ()]).actions) > 1


def test_results_in_both_orders_share_a_tiled_kernel():
    (placed,) = assigned(lambda x, y: (x + y, (x + y).T), [(4608, 512)] * 2).actions
    assert placed.step.schedule.transposition


@pytest.mark.parametrize("shape", [(130, 140), (3, 257, 64), (1031, 24)])
def test_results_in_both_orders(device, shape):
    check(device, lambda x, y: (x + y, (x + y).mT, (x * 2).mT.astype(jnp.bfloat16), (x > y).mT), [shape] * 2)


def test_results_of_a_transposed_sum(device):
    check(device, lambda x, y: (x + y).T, [(130, 140)] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("fill", [0.0, -0.0])
def test_scattered_zeros_count_where_they_change_a_sign(device, dtype, width, fill):
    def summed(updates, places):
        return jnp.full((3000, width), fill, dtype).at[places].add(updates)

    rng = np.random.default_rng(0)
    choices = np.array([0.0, -0.0, 1, -1, np.nan], dtype)
    arguments = (
        rng.choice(choices, (2000, width), p=[0.5, 0.43, 0.03, 0.03, 0.01]),
        rng.integers(0, 999, 2000, np.int32),
    )
    wanted = np.full((3000, width), fill, np.float32)
    np.add.at(wanted, arguments[1], arguments[0].astype(np.float32))
    got = run(compiled(summed, arguments, device.target), device, arguments)[0].astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


def reordered_until_done(cache, limit):
    def step(state):
        trip, cache, seen = state
        cache = cache.at[:, trip].add(1)
        return trip + 1, jnp.roll(cache, cache[:, trip].argmax(), 0), seen.at[trip].set(cache[0, 0])

    return jax.lax.while_loop(lambda state: state[0] < limit, step, (0, cache, jnp.zeros(5000)))[1:]


def test_a_loop_with_no_count_copies_its_carries_only_as_it_ends():
    actions = assigned(reordered_until_done, [(8, 1 << 18), ()], loop_scope="graph").actions
    *_, loop = (action for action in actions if not isinstance(action, Copy) and action.bodies)
    (branch,) = (placed for placed in placed_steps(loop.bodies[1]) if len(placed.bodies) == 2)
    for trip in loop.bodies[1], branch.bodies[1]:
        assert not any(isinstance(action, Copy) and action.source.size > 4 for action in trip)


@pytest.mark.parametrize("scope", ["graph", "block", "grid"])
@pytest.mark.parametrize("trips", [0, 1, 4, 5])
def test_results_of_two_trips_a_turn(device, scope, trips):
    def function(cache, zero):
        return reordered_until_done(cache, 0 * zero + trips)

    arguments = normal(4, 300), np.float32(0)
    executable = compiled(function, arguments, device.target, tuning=Tuning(loop_scope=scope, most_copied_carries=0))
    for got, wanted in zip(run(executable, device, arguments), jax.jit(function)(*arguments), strict=True):
        np.testing.assert_array_equal(got, wanted)


def joined_cell_gradient(weights, xs):
    def loss(weights):
        def step(h, x):
            return jnp.tanh(jnp.concatenate([x, h], 1) @ weights / len(weights)), None

        return jax.lax.scan(step, jnp.ones((xs.shape[1], weights.shape[1]), xs.dtype), xs)[0].sum()

    return jax.value_and_grad(loss)(weights)


def test_a_cell_that_joins_its_input_to_its_state_multiplies_only_the_state():
    graph = simplify(imported(joined_cell_gradient, [shaped(80, 48), shaped(9, 4, 32)]))
    graph = optimise_counted_loops(graph, MemoryBudget(), {})
    bodies = [node.op.body for node in graph.nodes if isinstance(node.op, ops.While)]
    matrices = [node.operands[1].shape for body in bodies for node in body.nodes if isinstance(node.op, ops.Dot)]
    assert matrices == [(1, 48, 48)] * 2


@pytest.mark.parametrize("inputs", [5, 32, 37])
def test_results_of_such_a_cell(device, inputs):
    check(device, joined_cell_gradient, [(inputs + 20, 20), (4, 3, inputs)])


def test_rows_that_a_cluster_holds_are_normalised_by_one_kernel():
    (placed,) = assigned(
        lambda x: (x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True), [(256, 200, 200)]
    ).actions
    assert placed.step.schedule.clustered


def test_a_fill_waits_for_the_scatter_that_updates_it():
    """The last copy shares the first kernel, which must not put all the fills before that."""

    def layers(x, index):
        index, first = abs(index).astype(int), jnp.tanh(x)
        y = first
        for _ in range(6):
            y = jnp.zeros_like(x).at[index].add(y)
        return y, jnp.exp(first)

    order = list(placed_steps(assigned(layers, [(4096, 64), (4096,)]).actions))
    assert sum(not placed.step.reads for placed in order) == 6
    assert all(later.step.updates for step, later in itertools.pairwise(order) if not step.step.reads)


def test_interpolation_is_one_map(device):
    def interpolated(x, heights):
        return jnp.interp(x, jnp.linspace(-3, 3, len(heights)), heights)

    steps = placed_steps(assigned(interpolated, [(1 << 20,), (500,)]).actions)
    assert sum(placed.step.region.size == 1 << 20 for placed in steps) == 1
    check(device, interpolated, [(300,), (20,)], Tuning(smallest_unrolled_map=0))


@pytest.mark.parametrize("sizes", [(1, 203), (15, 17), (144, 1)])
@pytest.mark.parametrize(("fn", "identity"), [(jax.lax.add, 0.0), (jax.lax.max, -np.inf)])
def test_large_windows_take_few_terms(device, sizes, fn, identity):
    def pooled(x):
        return jax.lax.reduce_window(x, identity, fn, sizes, (1, 1), "SAME")

    nodes = imported(pooled, [shaped(300, 300)]).nodes
    assert max(value.type.size for node in nodes for value in node.results) < 30 * 300 * 300
    check(device, pooled, [(30, 70)])


def test_pairs_are_not_stored_however_costly_their_points():
    def density(data, points):
        return jax.scipy.stats.gaussian_kde(data).logpdf(points)

    assert compiled(density, [shaped(4, 20_000), shaped(4, 10_000)], H100).arena_bytes < 8 << 20


def test_transposes_of_one_array_into_two_orders_stay_apart():
    executable = compiled(lambda x: (x.transpose(2, 0, 1), x.transpose(2, 1, 0)), [shaped(256, 256, 128)], H100)
    assert [kernel.entry.split("_")[1] for kernel in executable.kernels] == ["transpose"] * 2


def test_cross_products_of_all_pairs_are_not_stored():
    def field(points, sources, currents):
        r = points[:, None] - sources
        return (jnp.cross(currents, r) / jnp.linalg.norm(r, axis=-1, keepdims=True) ** 3).sum(1)

    assert compiled(field, [shaped(30_000, 3), *[shaped(10_000, 3)] * 2], H100).arena_bytes < 8 << 20
