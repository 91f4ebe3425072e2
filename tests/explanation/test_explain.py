import inspect
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import shaped
from standalone.programs import WEIGHTS, X, forms, text_of

import braze
from braze.devices.cuda.graphs.dependencies import predecessors
from braze.errors import BrazeError
from braze.explanation import profiler
from braze.ir.types import BF16, I64, TensorType
from braze.runtime.executable.thunks import LibraryThunk, accesses
from braze.toolkit import emitters

SQUARE = np.random.default_rng(0).standard_normal((512, 512), np.float32) / 32


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def real(request):
    return request.param


def reasons(step):
    return " | ".join(stop.reason for stop in step.stops)


def softmax(x):
    powers = jnp.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def test_the_static_figures_of_a_kernel():
    pytest.importorskip("nvidia.cu13")
    explanation = braze.explain(softmax, shaped(4096, 4096), target="sm_90")
    (step,) = explanation.steps
    first = inspect.getsourcelines(softmax)[1]
    assert step.sources == [f"{__file__}:{first + 1}", f"{__file__}:{first + 2}"]
    assert (step.kind, step.scope, step.bytes) == ("kernel", "group", 2 * 4 * 4096**2)
    assert 16 < step.registers < 256 and step.ir.startswith("kernel(")
    assert step.ptx.count(".entry") == 1 and step.name in step.ptx and "ret;" in step.ptx
    assert explanation.peak_bytes == step.bytes and "reduce" in explanation.ir
    assert all(word in str(explanation) for word in (step.name, "134 MB", f"test_explain.py:{first + 1}", "a result"))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / x.sum(), "a reduction is split over groups"),
        (lambda x: x - x.sum(axis=1), "its reader: "),
        (lambda x: jnp.matmul(jnp.tanh(x), x, precision="highest"), "a library call reads its output"),
        (lambda x: jnp.cos(jax.lax.optimization_barrier(jnp.sin(x))), "a barrier lies between them"),
        (lambda x: jnp.tanh(x) @ x.T, "a product on tensor cores reads its output"),
        (lambda x: (y := jnp.tanh(jnp.sin(jnp.log(jnp.cos(x))))) + y.T, "is not inlined: "),
        (lambda x: jnp.sin(x).at[x[0].astype(int)].add(1), "a scatter updates its output in place"),
    ],
)
def test_why_a_fusion_stopped(function, reason):
    steps = braze.explain(function, shaped(4096, 4096), target="sim").steps
    stops = [(step, stop) for step in steps for stop in step.stops if reason in stop.reason]
    assert stops and not any("out of rounds" in reasons(step) for step in steps)
    for step, stop in stops:
        assert step.number in [read.step for read in steps[stop.step].reads]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (jax.lax.sort, "a sort"),
        (lambda x: x.cumsum(axis=1), "a scan"),
        (lambda x: jnp.exp(x[:, :16] @ x[:, 16:32].T).sum(axis=1), "a product on tensor cores"),
    ],
)
def test_steps_that_share_no_kernel_are_named(function, kind):
    steps = braze.explain(function, shaped(4096, 4096), target="sim").steps
    assert any(f"{kind} leaves its results in memory" in reasons(step) for step in steps)


def test_the_planner_s_own_refusal_is_shown(monkeypatch):
    monkeypatch.setattr("braze.plan.schedules.scheduler.Scheduler.objection_to_merging", lambda *_: "it is Tuesday")
    steps = braze.explain(softmax, shaped(64, 4096), target="sim").steps
    assert len(steps) > 1 and "it is Tuesday" in reasons(steps[0])


def test_loops_say_how_they_run():
    def repeated(step):
        return lambda x: jax.lax.fori_loop(0, 9, lambda _, x: step(x), x)

    (kernel,) = braze.explain(repeated(softmax), shaped(512, 32), target="sim").steps[-1:]
    assert "loop" in kernel.name and kernel.scope in ("item", "warp", "group")
    steps = braze.explain(repeated(lambda x: x @ x), shaped(2048, 2048, dtype=BF16), target="sim").steps
    loop = next(step for step in steps if step.kind == "loop")
    product = steps[loop.stops[0].step]
    assert "it holds a product on tensor cores" in reasons(loop)
    assert (product.depth, product.operations, product.unit, product.bytes) == (1, 2 * 2048**3, "half", 4 * 2048**2)


def test_temporaries_that_live_together_do_not_overlap():
    def function(x):
        hidden = jnp.sin(x) @ x
        looped = jax.lax.fori_loop(0, 3, lambda _, y: jnp.cos(y @ hidden) @ x, hidden + 1)
        return (looped @ x).sum(axis=0)

    explanation = braze.explain(function, shaped(1024, 1024), target="sim")
    loop = next(step for step in explanation.steps if step.kind == "loop")
    end = max(step.number for step in explanation.steps if step.depth)
    assert sum(each.first < loop.number and each.last >= end for each in explanation.temporaries) >= 2
    for one in explanation.temporaries:
        live = [each for each in explanation.temporaries if each.first < one.last and one.first < each.last]
        assert sum(each.offset < one.offset + one.size and one.offset < each.offset + each.size for each in live) <= 1
    assert max(each.offset + each.size for each in explanation.temporaries) <= explanation.memory["temporaries"]


def test_each_step_is_timed_as_often_as_it_runs(real):
    def function(x, trips):
        x = jax.lax.fori_loop(0, trips, lambda _, x: jnp.tanh(x @ x), x)
        return jax.lax.cond(trips > 5, jnp.sin, jnp.exp, x)

    explanation = braze.explain(jax.jit(function, donate_argnums=0), SQUARE, 7, target=real)
    (product,) = [step for step in explanation.steps if step.kind == "library"]
    assert product.runs == 7 and product.seconds > 0 and 0 < product.share < math.inf
    assert [step.runs for step in explanation.steps for name in ("sin", "exp") if name in step.name] == [0, 1]
    assert next(step for step in explanation.steps if step.kind == "loop").seconds >= product.seconds
    assert explanation.seconds > 0 and "of limit" in str(explanation) and "the given inputs" in explanation.note


def test_clocks_wait_for_a_library_call_that_ignores_its_workspace():
    with jax.default_matmul_precision("highest"):
        executable = braze.compile(text_of(lambda x: jnp.tanh(x @ x) @ x, SQUARE), "sim").saved.executable
    assert any(isinstance(thunk, LibraryThunk) and thunk.workspace for thunk in executable.thunks)
    thunks = profiler._stamped(executable, TensorType((99, 2), I64)).thunks
    bare = [replace(thunk, workspace=None) if isinstance(thunk, LibraryThunk) else thunk for thunk in thunks]
    assert predecessors(map(accesses, bare), {})[1:] == [(index,) for index in range(len(thunks) - 1)]


def test_static_unused_and_closed_over_arguments(real):
    function = jax.jit(lambda unused, power, key: SQUARE**power * jax.random.normal(key), static_argnums=1)
    assert braze.explain(function, X, 2, jax.random.key(0), target=real).seconds > 0


def test_programs_with_given_or_random_inputs():
    assert "random inputs" in braze.explain(forms()["text"], target="host").note
    assert "given inputs" in braze.explain(forms()["exported"], X, WEIGHTS, target="host").note
    with pytest.raises(BrazeError, match=r"expects float32\[6,8\] for x"):
        braze.explain(forms()["text"], WEIGHTS, X, target="host")


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: jax.debug.print("{}", x, ordered=True), X, "calls a Python function"),
        (lambda n: jax.lax.while_loop(lambda n: n != 1, lambda n: n // 2, n), shaped(dtype=np.int32), "never end"),
    ],
)
def test_what_cannot_be_timed_says_why(function, argument, cause):
    explanation = braze.explain(function, argument, target="host")
    assert explanation.steps and explanation.seconds is None and cause in explanation.note


def test_a_program_without_work():
    assert "no work" in str(braze.explain(lambda: (), target="host"))


def test_names_cannot_steer_a_terminal():
    text = forms()["text"].replace("module @jit_layer", r'module @"\1B[2Jlayer"')
    table = str(braze.explain(text, target="sim"))
    assert r"\x1b[2Jlayer" in table and "\x1b" not in table


def test_a_user_s_emitter_is_explained_and_saved(tmp_path, real):
    class Double(emitters.LoopEmitter):
        def element(self, item, position, x, y):
            f = item.function
            f.store(f.mul(f.load("float", f.offset(x, position, "float")), 2.0), f.offset(y, position, "float"))

    emitters.register(f"explained.{real}")(Double)
    double = jax.lax.composite(lambda x: x, f"explained.{real}")
    first, own = braze.explain(lambda x: double(jnp.sin(x)), X, target=real).steps
    assert "a kernel of the user's" in reasons(first) and (own.runs, own.bytes) == (1, 2 * X.nbytes)
    braze.compile(text_of(double, X), real).save(tmp_path / "file")
    np.testing.assert_array_equal(braze.load(tmp_path / "file")(X)[0], 2 * X)


def test_a_step_names_the_user_s_own_line_and_module_and_not_a_library_s():
    jax.clear_caches()  # which keep the line of the first loop to count its trips
    library = {"jax": jax}
    code = """if True:
        @jax.jit
        @jax.named_scope("Dense")
        def dense(x):
            cell = jax.named_scope("Cell")(lambda x, _: (jax.numpy.einsum("ij,jk->ik", x, x), None))
            return jax.lax.scan(cell, x, length=40)[0]
    """
    exec(compile(code, "/usr/lib/python3/site-packages/layers/linear.py", "exec"), library)

    def model(x):
        with jax.named_scope("First"):
            x = library["dense"](x)
        with jax.named_scope("Second"):
            return jnp.sort(x)

    steps = braze.explain(model, np.eye(256, dtype=np.float32), target="sim").steps
    assert next(step.module for step in steps if step.depth) == "First/jit(dense)/Dense/Cell"
    assert steps[-1].module == "Second/jit(sort)"
    assert {source.rpartition(":")[0] for step in steps for source in step.sources} == {__file__}
