import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from jax.experimental import checkify, io_callback
from pjrt_support import output_of, put

DEVICES = ["host", "sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def on_host(function, x):
    return jax.pure_callback(function, x, x, vmap_method="sequential")


def refuse(x):
    raise ValueError(f"no {x}")


@jax.jit
def checked(x):
    """An error check, as Equinox writes it."""
    return lax.cond(x < 0, lambda: on_host(refuse, x), lambda: x + 1)


def test_every_kind_of_array_arrives_and_returns(place):
    dtypes = [np.bool_, np.int8, jnp.int4, jnp.float8_e4m3fn, jnp.bfloat16, np.uint32, np.float64, np.complex64]
    given = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes]
    given += [np.array(1 - 2j), np.zeros((0, 2), np.float32), np.arange(70_001, dtype=np.int32)]
    with jax.enable_x64():
        results = jax.jit(lambda xs: on_host(lambda xs: [np.flip(np.asarray(x)) for x in xs], xs))(place(given))
    for result, array in zip(results, given, strict=True):
        np.testing.assert_array_equal(np.asarray(result), np.flip(array), strict=True)


def test_ordered_effects_in_loops_and_branches(place, capsys):
    seen = []

    def ticket(value):
        seen.append(int(value))
        return np.int32(len(seen))

    def step(total, index):
        lax.cond(index % 2 == 1, lambda: jax.debug.print("odd {}", index, ordered=True), lambda: None)
        return total + index, io_callback(ticket, total, total, ordered=True)

    def program(start):
        total, tickets = lax.scan(step, start, jnp.arange(5))
        return lax.while_loop(lambda n: n < 30, lambda n: n + io_callback(ticket, n, n, ordered=True), total), tickets

    total, tickets = jax.jit(program)(place(np.int32(1)))
    assert (total, tickets.tolist(), seen) == (32, [1, 2, 3, 4, 5], [1, 1, 2, 4, 7, 11, 17, 24])
    assert capsys.readouterr().out == "odd 1\nodd 3\n"


def test_vmap_and_operands_that_are_kept(place):
    kept = []

    def double(x):
        kept.append(np.asarray(x))
        return kept[-1] * 2

    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda x: on_host(double, x)))(place(rows)), rows * 2)
    np.testing.assert_array_equal(kept, rows)


def test_the_barrier_waits_for_effects_that_the_call_does_not(place):
    seen, gate = [], threading.Event()

    def note(x):
        seen.append(gate.wait(30) and int(x))

    program = jax.jit(lambda x: lax.cond(x > 0, lambda: jax.debug.callback(note, x), lambda: None))
    for argument in place([np.int32(3), np.int32(0), np.int32(4)]):
        program(argument)
    program.clear_cache()
    assert not seen
    gate.set()
    jax.effects_barrier()
    assert seen == [3, 4]


@pytest.mark.parametrize(
    ("function", "message"), [(refuse, "ValueError: no 1"), (lambda x: np.zeros(2, np.int32), "Incorrect output shape")]
)
def test_an_exception_is_raised_by_the_call(place, function, message):
    later = []

    def program(x):
        x = io_callback(function, x, x, ordered=True)
        io_callback(later.append, None, x, ordered=True)

    with pytest.raises(JaxRuntimeError, match=message):
        jax.jit(program)(place(np.int32(1)))
    jax.effects_barrier()
    assert not later


def test_a_failed_check_spoils_its_own_results_for_good(place):
    before, failed, between, again, after = map(checked, place([np.int32(n) for n in (1, -1, 2, -2, 3)]))
    assert after == 4
    for use in [np.asarray, jax.block_until_ready, jnp.negative, lambda x: jax.device_put(x, may_alias=False)] * 2:
        with pytest.raises(JaxRuntimeError, match="no -1"):
            use(failed)
    with pytest.raises(JaxRuntimeError, match="no -2"):
        int(again)
    assert (before + between).block_until_ready() == 5


@pytest.mark.parametrize("inside", [False, True])
def test_a_failure_ends_the_loops_that_depend_on_it(place, inside):
    def program(x):
        start = x if inside else 0 * x + checked(x)
        return lax.while_loop(lambda n: n < 100, lambda n: (checked(n) if inside else n) * 2, jnp.minimum(start, x))

    program = jax.jit(program)
    with pytest.raises(JaxRuntimeError, match="no -1"):
        program(place(np.int32(-1))).block_until_ready()
    assert program(place(np.int32(1))) == (190 if inside else 128)


def test_a_callback_can_use_jax_and_read_earlier_arrays(place):
    weights = place(np.arange(300_000, dtype=np.int32)) + 1

    def host(x):
        return jnp.cumsum(x) + np.asarray(weights.block_until_ready())[-2:]

    assert jax.jit(lambda x: on_host(host, x))(place(np.int32([1, 2]))).tolist() == [300_000, 300_003]


def test_a_callback_cannot_give_its_device_work(place):
    x = place(np.int32(1))
    with pytest.raises(JaxRuntimeError, match="cannot give work to the device"):
        jax.jit(lambda x: on_host(lambda _: place(np.int32(2)), x))(x)


def test_a_callback_cannot_wait_for_later_arrays(place):
    x, later, gate = place(np.int32(1)), [], threading.Event()
    program = jax.jit(lambda x: lax.cond(x > 0, lambda: on_host(lambda _: gate.wait(30) and later[0], x), lambda: x))
    result = program(x)
    later.append(place(np.int32(2)))
    gate.set()
    with pytest.raises(JaxRuntimeError, match="computed after it"):
        result.block_until_ready()


def test_other_work_is_compiled_and_loaded_during_a_callback(place):
    x, entered = place(np.float32(1)), threading.Event()

    def slow(x):
        entered.set()
        time.sleep(0.3)
        return x

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: entered.wait(30) and float(jax.jit(lambda x: jnp.full(1 << 14, x * 7).sum())(x)))
        assert jax.jit(lambda x: on_host(slow, x))(x) == 1
        assert other.result() == 7 << 14


def test_functions_are_freed_with_their_executable(place):
    def run():
        def function(x):
            return x

        assert jax.jit(lambda x: on_host(function, x))(place(np.int32(1))) == 1
        return weakref.ref(function)

    reference = run()
    jax.clear_caches()
    for _ in range(500):
        gc.collect()
        if reference() is None:
            break
        time.sleep(0.01)
    assert reference() is None


def test_checkify():
    def program(x):
        checkify.check(x > 0, "{} is not positive", x)
        checkify.debug_check(x > 1, "small")
        return x

    error, _ = jax.jit(checkify.checkify(program))(put(np.int32(-3)))
    assert error.get().startswith("-3 is not positive")


def test_equinox_raises_its_own_error():
    equinox = pytest.importorskip("equinox")
    program = equinox.filter_jit(jax.vmap(lambda x: equinox.error_if(x, x < 0, "negative") + 1))
    with pytest.raises(equinox.EquinoxRuntimeError, match="negative"):
        program(put(np.int32([1, -1])))
    assert program(put(np.int32([1, 2]))).tolist() == [2, 3]


@pytest.mark.parametrize("name", DEVICES)
def test_a_program_needs_no_cpu_platform_and_finishes_its_effects_at_exit(name):
    script = """
        import time, jax, jax.numpy as jnp

        weights = jnp.arange(3.0)
        jax.debug.print("eager {}", weights)
        print(repr(weights.device), jax.jit(lambda x: jax.pure_callback(lambda x: x * weights, x, x))(weights))
        late = lambda x: time.sleep(0.2) or print("late", x)
        jax.jit(lambda x: jax.lax.cond(x > 0, lambda: jax.debug.callback(late, x), lambda: None))(2)
    """
    assert output_of(script, BRAZE_DEVICE=name) == ["eager [0. 1. 2.]", "BrazeDevice(id=0) [0. 1. 4.]", "late 2"]
