"""Puts Braze through faults and long use, through JAX and without it, in this process.

    python tests/faults.py host|cuda|mock [--full] [TRIAL ...]

`--full` makes a million calls and a thousand compilations. `mock` is the cuda device on a mock of the driver, whose
kernels compute nothing.
"""

import _thread
import ctypes
import faulthandler
import gc
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pytest

faulthandler.enable()
DEVICE, FULL = sys.argv[1], "--full" in sys.argv
folder = tempfile.TemporaryDirectory()
temporary = Path(folder.name, "temporary")
temporary.mkdir()
tempfile.tempdir = str(temporary)
os.environ |= {"JAX_PLATFORMS": "braze", "BRAZE_DEVICE": DEVICE.replace("mock", "cuda"), "BRAZE_CACHE_DIR": folder.name}
if DEVICE == "mock":
    import mocks.cublaslt
    import mocks.driver

    mocks.driver.last_assembled = None
    for mock in mocks.driver, mocks.cublaslt:
        mock.install(Path(folder.name))

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from runtime.moments import at_every_moment, ctrl_c  # noqa: E402

import braze  # noqa: E402
from braze.compiler import kernel_cache  # noqa: E402
from braze.devices import open_device  # noqa: E402
from braze.errors import BrazeError, OutOfMemoryError  # noqa: E402
from braze.ir.interning import Interned  # noqa: E402

TRIALS = {}
X = np.arange(24 * 40, dtype=np.int32).reshape(24, 40)
_Cached = type(lru_cache(1)(id))
_numbers = iter(range(2, 1 << 30))


def trial(function):
    TRIALS[function.__name__] = function


def program(number, numpy=jnp):
    """Each number gives other kernels."""

    def function(x):
        rows = (x * number + 1).sum(1)
        return numpy.cumsum(rows % 7) + (x ^ number).max(0)[:24]

    return function


def expect(found, number):
    found = np.asarray(found)
    assert DEVICE == "mock" or np.array_equal(found, program(number, np)(X)), f"program {number} is wrong"


def alone(function, *arguments):
    """Compiled without JAX's backend."""
    return braze.compile(jax.jit(function).lower(*arguments).as_text())


def compile_and_check(number=None):
    number = number or next(_numbers)
    expect(jax.jit(program(number))(X) if number % 2 else alone(program(number), X)(X)[0], number)


def bytes_in_use():
    gc.collect()
    jax.device_put(0).block_until_ready()
    return open_device().pool.statistics().bytes_in_use


@trial
def out_of_memory():
    side = 1 << 20
    column, size = jnp.zeros(side, np.float32), f"{4 * side * side:,}"

    def result(state, x):
        return state + 1, x[:, None] + x

    def temporary(state, x):
        return state + 1, jax.lax.optimization_barrier(x[:, None] + x).max(0)

    compile_and_check()
    before = bytes_in_use()
    for function in result, temporary:
        state = jax.device_put(X)
        with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED: .* 4,398,[\d,]+ bytes: [\d,]+ .*in use"):
            jax.block_until_ready(jax.jit(function, donate_argnums=0)(state, column))
        assert np.array_equal(state, X), "a donated argument is lost"
        with pytest.raises(OutOfMemoryError, match=size[:6]):
            alone(function, X, column)(X, column)
        del state
    with pytest.raises(Exception, match=size):
        jnp.ones((side, side), np.float32)
    assert bytes_in_use() <= before
    compile_and_check()


def ctrl_c_after(seconds, work):
    """As from a terminal, which signals the assemblers too. The work must not end by itself."""

    def press():
        for child in children():
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(seconds, press)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        work()
    timer.join()


def children():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            found += map(int, (task / "children").read_text().split())
    return found


@trial
def ctrl_c_while_compiling():
    begun = [next(_numbers)]

    def press_again():
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    def compile_many():
        for _ in range(100):
            begun.append(next(_numbers))
            if DEVICE == "mock":  # which is Python, and would be interrupted where no driver can be
                alone(program(begun[-1]), X)
            else:
                compile_and_check(begun[-1])

    compile_and_check(), compile_and_check()
    moments, settings = random.Random(0), (gc.get_threshold(), round(sys.getswitchinterval(), 5))
    # Python drops an exception that is raised in a finaliser, so a user may have to press twice.
    sys.unraisablehook = lambda event: _thread.start_new_thread(press_again, ())
    for _ in range(200 if FULL else 8):
        ctrl_c_after(moments.uniform(0, 0.1), compile_many)
        compile_and_check(begun[-1])
    sys.unraisablehook = sys.__unraisablehook__
    settle(lambda: not children() and (gc.get_threshold(), round(sys.getswitchinterval(), 5)) == settings)
    assert not os.listdir(temporary)


def settle(condition):
    """JAX may go on with an interrupted compilation on another thread, and frees some things late."""
    for _ in range(1000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("the process does not settle")


@trial
def ctrl_c_while_waiting():
    """Not for `mock`, where nothing takes time."""

    def spin(trips):
        return jax.lax.fori_loop(0, trips, lambda _, x: x * x + 3, jnp.uint32(1))

    jitted, compiled, trips = jax.jit(spin), alone(spin, np.int32(1)), np.int32(1 << 20)
    jitted(trips).item(), compiled(trips)
    start = time.monotonic()
    jitted(trips).item()
    trips = np.int32(min(int(trips) / (time.monotonic() - start), 2**31 - 1))  # about a second
    for wait in (lambda: jitted(trips).block_until_ready(), lambda: jitted(trips).item(), lambda: compiled(trips)):
        ctrl_c_after(0.05, wait)
        assert not open_device().fence().reached(), "the interrupt had to wait for the device"
        compile_and_check()


def small_jobs():
    """Each takes a number, and checks its result. They upload, launch and download, with JAX and without."""

    def loop(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: x[::-1] + 1, x)

    def job(function, number):
        found = np.asarray(function(X + number))
        assert DEVICE == "mock" or np.array_equal(found, X[::-1] + number + 3)

    compiled = alone(loop, X)
    jobs = [partial(job, jax.jit(loop)), partial(job, lambda x: compiled(x)[0])]
    for job in 3 * jobs:
        job(0)
    return jobs


@trial
def ctrl_c_at_every_moment():
    for job in small_jobs()[DEVICE == "mock" :]:  # an interrupt that the plugin holds back would be raised in the mock
        before = bytes_in_use()
        at_every_moment(partial(job, 1), ctrl_c, partial(job, 2))
        assert bytes_in_use() <= before, "a block of the pool is lost"


@trial
def work_in_a_signal_handler():
    """As when a checkpoint is saved on SIGTERM. Only the launch of one program within its own may be refused."""

    def handle(job):
        try:
            job(2)
        except Exception as error:
            assert DEVICE != "host" and "signal handler" in str(error), error

    for job in small_jobs():
        at_every_moment(partial(job, 1), partial(handle, job))


@trial
def eight_threads():
    rounds = 12 if FULL else 2
    common, barrier = [next(_numbers) for _ in range(rounds)], threading.Barrier(8)
    step = jax.jit(lambda total, x: total + x, donate_argnums=0)

    def work(own):
        barrier.wait()
        for numbers in zip(common, own):
            total, x = jax.device_put(X), jax.device_put(X)
            for number in numbers:
                compile_and_check(number)
            for _ in range(100):
                total = step(total, x)
            assert DEVICE == "mock" or np.array_equal(total, 101 * X)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, [[next(_numbers) for _ in range(rounds)] for _ in range(8)]))


class _Heap(ctypes.Structure):
    _fields_ = (
        ("_", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("__", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("___", ctypes.c_size_t * 2),
    )


def host_bytes():
    """What is allocated, with Python's small objects at 64 bytes. What is resident includes what was freed."""
    heap = ctypes.CFUNCTYPE(_Heap)(("mallinfo2", ctypes.CDLL(None)))()
    return heap.mapped + heap.used + 64 * sys.getallocatedblocks()


def holdings():
    """Without what bounded caches hold, which take thousands of compilations to fill."""
    stores = [thing for thing in gc.get_objects() if issubclass(type(thing), _Cached | Interned)]
    for _ in range(3):  # the end of one thing may begin that of another
        for store in stores:
            if isinstance(store, Interned):
                store._forget(list(store._known))
            elif store.cache_info().maxsize:
                store.cache_clear()
        jax.clear_caches()
        in_use = bytes_in_use()
        jax.device_put(0).item()
    for thread in threading.enumerate():
        if thread.name == "braze-prestarted":  # it ends with the spare `ptxas`, after a second
            thread.join()
    counts = {
        "bytes on the device": in_use,
        "open files": len(os.listdir("/proc/self/fd")),
        "temporary files": len(os.listdir(temporary)),
        "threads": threading.active_count(),
        "mapped code": Path("/proc/self/maps").read_text().count(" r-xp "),
    }
    if DEVICE == "mock":
        kinds = mocks.driver.Module, mocks.driver.Graph, mocks.driver.InstantiatedGraph
        return counts | {kind.__name__: len(mocks.driver.live(kind)) for kind in kinds}
    return counts | {"bytes on the host": host_bytes()}


def check_leaks(action, count, allowance):
    """Allocators and caches fill during the first part. `allowance` is in bytes of host memory for each action."""
    for _ in range(count // 4):
        action()
    before = holdings()
    for _ in range(count):
        action()
    growth = {name: now - before[name] for name, now in holdings().items()}
    if FULL:
        print(f"After {count:,} more: {growth}")
    assert growth.pop("bytes on the host", 0) <= allowance * count + (4 << 20), "host memory leaks"
    assert max(growth.values()) <= 0, growth


@trial
def many_calls():
    step = jax.jit(lambda state, x: (state + program(3)(x), x + 1), donate_argnums=0)
    state, x, compiled, turns = jnp.zeros(24, np.int32), jax.device_put(X), alone(program(3), X), iter(range(1 << 30))
    step = step.lower(state, x).compile()

    def call():
        nonlocal state
        state, _ = step(state, x)
        if next(turns) % 16 == 0:
            np.asarray(jax.device_put(X) if next(turns) % 3 else state), compiled(X)

    check_leaks(call, 1_000_000 if FULL else 400 if DEVICE == "mock" else 10_000, allowance=1)


@trial
def many_compilations():
    kernel_cache.MEMO_KERNELS = 4  # as if it were full
    # llvmlite never frees 1.5 KB of each pass builder, and a builder cannot be used twice.
    check_leaks(compile_and_check, 1000 if FULL else 12, allowance=4096)


@trial
def fork():
    jitted, compiled = jax.jit(program(3)), alone(program(3), X)
    result, [kept] = jitted(X), compiled.on_device(X)
    actions = [lambda: jitted(X), result.tolist, lambda: compiled(X), lambda: np.asarray(kept), open_device]
    source = jitted.lower(X).as_text()
    actions += [lambda: jax.jit(program(4))(X), lambda: braze.compile(source)]
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(10)
        for position, action in enumerate(actions):
            try:
                action()
            except Exception as error:
                if "'spawn'" in str(error):
                    continue
                print(repr(error), file=sys.stderr)
            os._exit(1 + position)
        del result, kept, compiled
        gc.collect()
        os._exit(0)
    assert (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0, f"the child ended with {status}"
    expect(result, 3), expect(kept, 3), compile_and_check()


@trial
def full_disk():
    saved, limits = Path(folder.name, "saved"), resource.getrlimit(resource.RLIMIT_FSIZE)
    alone(program(5), X).save(saved)
    for room in 0, 100:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            compile_and_check(), compile_and_check()
            with pytest.raises(BrazeError, match="too large"):
                alone(program(6), X).save(saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    expect(braze.load(saved)(X)[0], 5)
    assert not [name for name in os.listdir(folder.name) if name.startswith(".braze-") or ".braze." in name]


if DEVICE == "mock":
    del TRIALS["ctrl_c_while_waiting"]
for name in [argument for argument in sys.argv[2:] if argument != "--full"] or TRIALS:
    TRIALS[name]()
    print(name, flush=True)
