"""Faults that a process must survive, and machines that lack something. The trials themselves are in faults.py."""

import importlib.util
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from compiled_functions import compiled
from pjrt_support import output_of, run_script

from braze.devices import has_nvidia_driver, open_device
from braze.devices.cuda import toolchain
from braze.native.jit import Library
from braze.native.once import once
from braze.runtime.call import call

HERE = Path(__file__).parent
needs_bindings = pytest.mark.skipif(not importlib.util.find_spec("nvmath"), reason="needs cuda-bindings and nvmath")
ON_MOCK = """if True:
    import pathlib, sys, tempfile
    import mocks.cublaslt, mocks.driver
    with tempfile.TemporaryDirectory() as directory:
        for mock in mocks.driver, mocks.cublaslt:
            mock.install(pathlib.Path(directory))
    mocks.driver.last_assembled = None
"""
FIRST_USE = """
    import jax
    try:
        jax.jit(lambda x: x * 3)(1.0)
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.parametrize(
    "device", ["host", pytest.param("mock", marks=needs_bindings), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_trial_is_survived_and_the_exit_is_clean(device):
    done = subprocess.run([sys.executable, HERE / "faults.py", device], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert done.stdout.split()[-1] == "full_disk"


@pytest.mark.gpu
@pytest.mark.parametrize("program", ["function", "braze.compile(function.lower(np.uint32(0)).as_text())"])
def test_an_uncaught_ctrl_c_ends_an_endless_kernel(program):
    script = f"""
        import faulthandler, signal, braze, jax, numpy as np
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        function = jax.jit(lambda x: jax.lax.while_loop(lambda x: x != 0, lambda x: x * 3, x))
        program = {program}
        jax.block_until_ready(program(np.uint32(0)))
        faulthandler.dump_traceback_later(10, exit=True)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        jax.block_until_ready(program(np.uint32(1)))
    """
    process = run_script(script, BRAZE_DEVICE="cuda")
    assert process.returncode == -signal.SIGINT and process.stderr.endswith("KeyboardInterrupt\n"), process.stderr


def test_an_uncaught_ctrl_c_is_not_forgotten_while_the_warm_up_goes_on():
    script = """
        import collections, threading
        from braze.compiler.warm_up import _in_background
        _in_background(lambda: (threading.main_thread().join(), collections.namedtuple("Late", "field")))
        raise KeyboardInterrupt
    """
    assert run_script(script).returncode == -signal.SIGINT


def test_a_child_that_is_forked_during_a_compilation_is_refused_and_any_other_works():
    script = """
        import os, braze
        from braze.compiler.python_settings import tuned_for_compiling

        def compile_in_child():
            if not os.fork():
                try:
                    print(braze.compile("func.func @main() { return }", target="sm_90").target.device, flush=True)
                except braze.errors.DeviceError as error:
                    print("'spawn'" in str(error), flush=True)
                os._exit(0)
            os.wait()

        with tuned_for_compiling():
            compile_in_child()
        compile_in_child()
    """
    assert output_of(script) == ["True", "cuda"]


def on_mock(script, tmp_path, first=""):
    environment = {"BRAZE_DEVICE": "cuda", "BRAZE_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(HERE)}
    return output_of(first + ON_MOCK + script, **environment)


@needs_bindings
@pytest.mark.skipif(has_nvidia_driver(), reason="needs a machine without NVIDIA's driver")
def test_a_missing_driver_is_named_through_jax():
    lines = output_of("if True:" + FIRST_USE, BRAZE_DEVICE="cuda")
    assert len(lines) <= 3 and "driver cannot be loaded" in lines[0] and "BRAZE_DEVICE=host" in lines[-1]


@needs_bindings
def test_an_old_driver_is_named_through_jax(tmp_path):
    lines = on_mock('    mocks.driver.settings["version"] = 12040' + FIRST_USE, tmp_path)
    assert len(lines) <= 3 and "supports CUDA 12.4, and Braze needs 13.0" in lines[0]


@needs_bindings
def test_the_last_exit_handler_can_still_run_a_program(tmp_path):
    first = """import atexit; atexit.register(lambda: print([program(1)[0].shape for _ in range(4)]))\n"""
    script = """
    import braze, jax
    program = braze.compile(jax.jit(lambda x: x * 3).lower(1).as_text())
    program(1)
    """
    assert on_mock(script, tmp_path, first) == ["[(), (), (), ()]"]


@needs_bindings
def test_a_missing_or_broken_ptxas_is_named_and_spoils_nothing(tmp_path):
    real, fake = toolchain.find_ptxas().path, tmp_path / "ptxas"
    conducts = {
        None: "Braze needs ptxas, and found none",
        "kill -SEGV $$": "was killed by signal 11",
        "echo 'cannot open libwhatever.so' >&2; exit 127": "failed: cannot open libwhatever.so",
        'echo junk > "$3"': "is not a whole cubin",
        f'{real} "$1" -o /dev/stdout "$4" | head -c 900 > "$3"': "is not a whole cubin",
        f'exec {real} "$@"': "compiled",
    }
    script = f"""
    import threading, jax
    from braze.devices.cuda.toolchain import search
    fake, candidates = pathlib.Path({str(fake)!r}), search._candidates
    search._candidates = lambda name, *rest: [fake] if name == "bin/ptxas" else candidates(name, *rest)
    jax.devices()
    for thread in threading.enumerate():
        if thread.name == "braze-warm-up":
            thread.join()
    for conduct in {list(conducts)!r}:
        if conduct:
            fake.write_text(f'#!/bin/sh\\n[ "$1" = --version ] && exec {real} "$1"\\n{{conduct}}\\n')
            fake.chmod(0o755)
        try:
            jax.jit(lambda x: x * 3)(1.0).block_until_ready()
            print("compiled")
        except RuntimeError as error:
            print(*str(error).split())
    """
    lines = on_mock(script, tmp_path)
    assert len(lines) == len(conducts)
    assert all(cause in line and len(line) < 400 for cause, line in zip(conducts.values(), lines)), lines


def test_threads_that_want_the_same_code_at_once_get_the_copy_that_is_kept():
    together = threading.Barrier(2, timeout=0.2)

    @once
    def make():
        with suppress(threading.BrokenBarrierError):
            together.wait()
        return object()

    with ThreadPoolExecutor(2) as threads:
        assert {future.result() for future in [threads.submit(make) for _ in range(2)]} == {make()}


def test_a_program_runs_its_own_copy_of_code_that_another_thread_loads_meanwhile(monkeypatch):
    device, x = open_device("host"), np.arange(64, dtype=np.int32)
    copies = []

    def load_anew(image):
        copies.append(weakref.ref(library := Library(image)))
        return library

    monkeypatch.setattr(device, "_library", load_anew)
    program = device.load(compiled(lambda x: x * 3, [x], device.target))
    assert copies and all(copy() for copy in copies)
    np.testing.assert_array_equal(call(program, device, [x])[0], x * 3)


def test_an_llvm_module_in_a_dead_cycle_is_freed_once():
    """An exception's traceback makes such a cycle, and the collector finalises the module's context first."""
    script = """if True:
        import gc
        from braze.native import jit
        for _ in range(200):
            cycle = [jit.read("define void @f() { ret void }")]
            cycle.append(cycle)
            del cycle
            gc.collect(0)
        """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
