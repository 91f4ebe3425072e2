"""What can be seen only in a process of its own: start-up, signals, forks and exit."""

import signal

import pytest
from pjrt_support import output_of, run_script


def test_a_program_that_does_not_ask_is_left_alone():
    script = """
        import sys, jax
        print("Braze" not in repr(jax.devices()), jax.numpy.arange(3).sum())
        print(*sorted(name for name in sys.modules if name.startswith(("braze", "llvmlite", "cuda.bindings"))))
        try:
            jax.devices("braze")
        except RuntimeError as error:
            print(error)
    """
    process = run_script(script, JAX_PLATFORMS=None)
    works, modules, refusal = process.stdout.splitlines()
    assert works == "True 3"
    assert modules == (
        "braze braze.errors braze.jax_compat braze.jax_compat.ffi braze.jax_compat.plugin braze.pjrt "
        "braze.runtime braze.runtime.foreign braze.runtime.foreign.registry"
    )
    assert "set JAX_PLATFORMS=braze" in refusal
    assert "braze" not in process.stderr.lower()


def test_asking_through_the_configuration_and_restarting_backends():
    script = """
        import jax, jax.extend.backend
        jax.config.update("jax_platforms", "cpu,braze")
        for _ in range(2):
            array = jax.device_put(2, jax.devices("braze")[0]) + 1
            print(repr(jax.devices()[0]), repr(array.device), array)
            jax.extend.backend.clear_backends()
    """
    assert output_of(script, JAX_PLATFORMS=None) == ["CpuDevice(id=0) BrazeDevice(id=0) 3"] * 2


def test_a_function_on_another_backend_takes_arrays_of_braze_again_and_again():
    script = """
        import faulthandler, jax, jax.extend.backend
        faulthandler.dump_traceback_later(60, exit=True)
        function, on_cpu = jax.jit(lambda x, y: x * y), jax.device_put(2, jax.devices("cpu")[0])
        compiled, arrays = function.lower(1, on_cpu).compile(), [function(n, 1) for n in range(3)]
        print(*(function(array + 1, on_cpu) for array in arrays))
        print(*(compiled(array + 1, on_cpu) for array in arrays))
        with jax.default_device(on_cpu.device):
            print(*(array * 3 for array in arrays))
        jax.extend.backend.clear_backends()
        print(*(function(array, 4) for array in arrays))
    """
    assert output_of(script) == ["2 4 6", "2 4 6", "0 3 6", "0 4 8"]


@pytest.mark.parametrize(("chosen", "arenas"), [(None, 4), ("6", 6)])
def test_threads_do_not_reserve_a_limited_address_space(chosen, arenas):
    script = """
        import ctypes, resource, threading
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        import jax
        jax.devices()
        everyone = threading.Barrier(17)
        for _ in range(16):
            threading.Thread(target=lambda: (bytearray(4096), everyone.wait(60))).start()
        everyone.wait(60)
        ctypes.CDLL(None).malloc_stats()
    """
    process = run_script(script, BRAZE_DEVICE="host", MALLOC_ARENA_MAX=chosen, OPENBLAS_NUM_THREADS="1")
    assert (process.returncode, process.stderr.count("Arena ")) == (0, arenas), process.stderr


def test_a_device_that_cannot_be_opened_is_explained():
    process = run_script("import jax; jax.devices()", BRAZE_DEVICE="abacus")
    assert process.returncode == 1
    assert "Unable to initialize backend 'braze': There is no device 'abacus'" in process.stderr


def test_a_jax_that_has_changed_is_explained():
    process = run_script("""
        import jax
        del jax._src.interpreters.mlir._platforms_with_donation
        jax.devices()
    """)
    assert process.returncode == 1
    assert "It supports jax 0.10.2 to" in process.stderr


def test_objects_may_die_while_an_exception_unwinds_and_at_exit():
    script = """
        import atexit, builtins, jax, numpy as np
        atexit.register(lambda: print((kept + 1).block_until_ready()))

        def compiled():
            function = jax.jit(lambda x: x * 2).lower(np.int32(1)).compile().runtime_executable()
            jax.clear_caches()
            return function

        try:
            [jax.device_put(1), compiled(), 1 / 0]
        except ZeroDivisionError:
            print("caught")

        kept = jax.device_put(41)
        builtins.cycle = [kept + 1, compiled()]
        builtins.cycle.append(builtins.cycle)
    """
    assert output_of(script) == ["caught", "42"]


def test_a_finaliser_that_reads_an_array_on_a_thread_of_braze_does_not_hang():
    script = """
        import faulthandler, jax, numpy as np
        from braze.devices.cpu.device import CpuDevice
        from braze.devices.cpu.program import CpuProgram
        faulthandler.dump_traceback_later(60, exit=True)
        class Log:
            def __init__(self):
                self.loss = jax.device_put(7)
            def __del__(self):
                try:
                    print(self.loss.item())
                except Exception as error:
                    print("finaliser" in str(error))
        for owner, name in (CpuDevice, "download"), (CpuProgram, "_run"):
            function, garbage = getattr(owner, name), [Log()]
            setattr(owner, name, lambda *given, function=function, own=garbage: own.clear() or function(*given))
            print(jax.jit(lambda x: x + 1)(1).item())
    """
    assert output_of(script, BRAZE_DEVICE="host") == ["7", "2", "True", "2"]


def test_ctrl_c_at_any_moment_raises_keyboard_interrupt_and_breaks_nothing():
    script = """
        import gc, random, signal, jax, numpy as np
        gc.disable()  # Python ignores an exception in a callback of the collector, and JAX has one
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        step = jax.jit(lambda x, y: (x + y, y * 2), donate_argnums=0)
        ones, rng = np.ones(8, np.int32), random.Random(0)

        def work():
            total, _ = step(jax.device_put(ones), jax.device_put(ones))
            assert np.asarray(total.block_until_ready()).sum() == 16

        work(), work()
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
                for _ in range(10_000):
                    work()
                print("an interrupt was lost")
            except KeyboardInterrupt:
                pass
        work()
        print("done")
    """
    assert output_of(script) == ["done"]


def test_a_signal_inside_the_compiler_or_a_launch_keeps_its_exception():
    script = """
        import os, signal, sys, jax, numpy as np
        import braze.compiler
        from braze.devices.cpu.program import CpuProgram
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        signal.signal(signal.SIGALRM, lambda *_: {}["timeout"])
        planned = {}

        def signal_in(owner, name):
            function = getattr(owner, name)
            def signalling(*arguments):
                if name in planned:
                    os.kill(os.getpid(), planned.pop(name))
                return function(*arguments)
            setattr(owner, name, signalling)

        signal_in(braze.compiler, "compile_cached")
        signal_in(CpuProgram, "launch")
        step, x = jax.jit(lambda x: x + 1), jax.device_put(np.int32(1))
        launches = [("launch", number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]
        for name, number in [("compile_cached", signal.SIGINT), *launches]:
            planned[name] = number
            try:
                step(x)
            except (KeyboardInterrupt, KeyError, SystemExit) as error:
                print(repr(error))
            print(step(x))
    """
    expected = ["KeyboardInterrupt()", "2"] * 2 + ["SystemExit('terminated')", "2", "KeyError('timeout')", "2"]
    assert output_of(script, BRAZE_DEVICE="host") == expected


def test_the_process_exits_after_ctrl_c_in_the_compiler():
    script = """
        import os, signal, time, jax, braze.compiler
        compile_cached = braze.compiler.compile_cached

        def slowly(*arguments):
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(500):
                time.sleep(0.001)
            return compile_cached(*arguments)

        braze.compiler.compile_cached = slowly
        try:
            jax.device_put(1) + 1
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert output_of(script) == ["interrupted"]


def test_ctrl_c_ends_a_wait_for_an_endless_program():
    script = """
        import os, signal, jax, numpy as np
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = jax.jit(lambda x: jax.lax.while_loop(lambda x: x != 0, lambda x: x * 3, x))(np.uint32(1))
        for wait in (x.block_until_ready, x.tolist):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                wait()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
    """
    assert output_of(script, BRAZE_DEVICE="host") == ["interrupted"] * 2


def test_an_uncaught_ctrl_c_ends_an_endless_program_that_could_call_python():
    script = """
        import signal, jax, numpy as np
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def body(x):
            return jax.lax.cond(x == 2, lambda: jax.pure_callback(abs, x, x), lambda: x * 3)

        x = jax.jit(lambda x: jax.lax.while_loop(lambda x: x != 0, body, x))(np.uint32(1))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        x.block_until_ready()
    """
    process = run_script(script, BRAZE_DEVICE="host")
    assert process.returncode == -signal.SIGINT and process.stderr.endswith("KeyboardInterrupt\n")


def test_an_exit_handler_can_read_a_result_that_is_still_being_computed():
    script = """
        import atexit, jax, numpy as np
        atexit.register(lambda: print(np.asarray(x)))
        x = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2e6, lambda x: x + 1, x))(np.float32(0))
    """
    assert output_of(script, BRAZE_DEVICE="host") == ["2e+06"]


def test_a_forked_child_gets_an_error():
    script = """
        import os, sys, warnings, jax
        warnings.simplefilter("ignore")
        step = jax.jit(lambda x: x + 1)
        x = step(step(jax.device_put(1)))
        if not os.fork():
            for action in (lambda: step(x), lambda: jax.device_put(2), x.block_until_ready, x.tolist):
                try:
                    action()
                except Exception as error:
                    print("'spawn'" in str(error), flush=True)
            del x
            os._exit(0)
        print(os.wait()[1], step(x))
    """
    assert output_of(script) == ["True"] * 4 + ["0 4"]


def test_a_distributed_program_starts_and_no_question_to_a_runtime_object_aborts_it():
    script = """
        import contextlib, socket, jax
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        jax.distributed.initialize(
            address, 1, 0, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        x = jax.numpy.arange(3) + 1
        executable = jax.jit(abs).lower(x).compile().runtime_executable()
        print(jax.process_count(), x)
        for subject in x.device, x.device.default_memory(), executable, x.device.client, x:
            for name in sorted(dir(subject), key=lambda name: name == "delete"):
                with contextlib.suppress(Exception):
                    if not name.startswith("__"):
                        getattr(subject, name)()
        print("alive")
    """
    process = run_script(script)
    assert (process.returncode, process.stdout) == (0, "1 [1 2 3]\nalive\n"), process.stderr


def test_a_jax_that_compiles_with_one_more_parameter_works_on_every_backend():
    script = """
        import functools, jax
        from jax._src import compiler
        original = compiler.backend_compile_and_load

        def newer(backend, module, devices, options, host_callbacks, novelty):
            return original(backend, module, devices, options, host_callbacks)

        compiler.backend_compile_and_load = newer
        devices = jax.devices("braze") + jax.devices("cpu")
        compiler.backend_compile_and_load = functools.partial(compiler.backend_compile_and_load, novelty=1)
        for device in devices:
            print(jax.jit(lambda x: jax.pure_callback(abs, x, x) + 1)(jax.device_put(-2, device)))
    """
    assert output_of(script) == ["3", "3"]
