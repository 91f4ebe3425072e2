import gc
import os
import shutil
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from pjrt_support import output_of

import braze
from braze.codegen.generic.recipe import MOST_ELEMENTS
from braze.compiler import Options, cache, compile_cached, keys, pipeline
from braze.cost.tuning import Tuning
from braze.devices import open_device
from braze.devices.cuda import toolchain
from braze.errors import InvalidProgramError, UnsupportedError
from braze.runtime.cache.store import Store
from braze.runtime.call import call
from braze.runtime.target import H100

SIZE = MOST_ELEMENTS + 8
"""Too large for a generic kernel."""


def program(size=SIZE, factor=2.0, line=1):
    return f"""
    func.func @main(%x: tensor<{size}xf32>) -> tensor<{size}xf32> {{
      %c = stablehlo.constant dense<{factor}> : tensor<{size}xf32>
      %y = stablehlo.multiply %x, %c : tensor<{size}xf32> loc("model.py":{line}:1)
      return %y : tensor<{size}xf32>
    }}"""


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / "cache"))
    return Store.from_environment()


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(name) or function(*given, **named))
    return calls


@pytest.fixture
def compilations(monkeypatch):
    return counted(monkeypatch, pipeline, "compile_module")


def run(source, device):
    loaded = device.load(compile_cached(source, device.target))
    return call(loaded, device, [np.ones(SIZE, np.float32)])[0][0]


def test_a_program_compiles_once_wherever_it_was_written(device, compilations):
    assert [run(source, device) for source in (program(), program(), program(line=2))] == [2, 2, 2]
    assert len(compilations) == 1
    assert run(program(factor=3.0), device) == 3


def test_options_and_targets_have_entries_of_their_own(compilations):
    target = open_device("host").target
    variants = [(target, Options()), (target, Options(tuning=Tuning(fuse=False))), (replace(target, cores=99), None)]
    for variant in variants * 2:
        assert compile_cached(program(), *variant).target == variant[0]
    assert len(compilations) == len(variants)


def test_the_key_follows_source_packages_and_tools(monkeypatch, tmp_path):
    source, tool = tmp_path / "rules.py", tmp_path / "ptxas"
    monkeypatch.setattr(braze, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(keys, "build_key", keys.build_key.__wrapped__)
    monkeypatch.setattr(toolchain, "installed_files", lambda: [tool])
    host, seen = open_device("host").target, []
    for change, target in [
        (lambda: source.write_text("a"), H100),
        (lambda: os.utime(source, (1, 1)), H100),
        (lambda: tool.write_text("new"), H100),
        (lambda: monkeypatch.setattr(metadata, "version", lambda name: "0"), H100),
        (lambda: None, host),
        (lambda: monkeypatch.setattr(keys.llvm, "get_host_cpu_name", lambda: "other"), host),
    ]:
        change()
        seen.append(keys.target_key.__wrapped__(target))
    assert len(set(seen)) == len(seen)


def test_a_new_shape_and_a_new_process_assemble_nothing(monkeypatch):
    runs = counted(monkeypatch, toolchain, "assemble")
    first = compile_cached(program(1 << 20), H100)
    runs.clear()
    assert compile_cached(program(3 << 20), H100).kernels[0] is first.kernels[0]
    cache.kernels_for.cache_clear()
    assert compile_cached(program(5 << 20), H100).kernels == first.kernels
    assert not runs


def test_a_small_program_keeps_only_its_kernel(store, compilations):
    first, second = (compile_cached(program(size, size / 2), H100) for size in (7, 1000))
    assert first.kernels == second.kernels and not compilations
    assert sorted(entry.kind for entry in store.entries()) == ["image", "kernel"]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
@pytest.mark.parametrize("kinds", ["alias", "program", "program kernel", "program image"])
def test_a_damaged_entry_is_rebuilt(store, kinds, damage):
    host = open_device("host")
    run(program(), host)
    sound = {Path(entry.path): Path(entry.path).read_bytes() for entry in store.entries() if entry.kind in kinds}
    for path, data in sound.items():
        path.write_bytes(damage(data))
    cache.kernels_for.cache_clear()
    assert run(program(), host) == 2
    assert len(sound) == len(kinds.split()) and {path: path.read_bytes() for path in sound} == sound


def test_an_unusable_directory_costs_only_speed(store, compilations):
    store.directory.touch()
    assert [run(program(), open_device("host")) for _ in range(2)] == [2, 2]
    assert len(compilations) == 2


def test_a_directory_that_is_removed_meanwhile_is_made_again(store):
    for _ in range(2):
        assert run(program(), open_device("host")) == 2
        shutil.rmtree(store.directory)


def test_errors_keep_their_locations_and_the_interpreter_its_settings():
    settings = gc.get_threshold(), sys.getswitchinterval()
    unknown = program(8, line=7).replace("multiply %x, %c : ", "custom_call @what(%x) : (tensor<8xf32>) -> ")
    with pytest.raises(UnsupportedError, match=r"model\.py:7"):
        compile_cached(unknown, H100)
    with pytest.raises(InvalidProgramError):
        compile_cached("nonsense", H100)
    assert (gc.get_threshold(), sys.getswitchinterval()) == settings


def test_a_hit_needs_no_compiler_no_mlir_and_no_ptxas():
    expected = compile_cached(program(), H100).kernels[0].entry
    script = f"""
        import subprocess, sys
        from braze.compiler import compile_cached
        from braze.runtime.target import H100
        subprocess.Popen = None
        print(compile_cached({program()!r}, H100).kernels[0].entry)
        heavy = ("jax", "braze.frontend", "braze.passes", "braze.plan.planner", "braze.codegen")
        print([name for name in sys.modules if name.startswith(heavy)])
    """
    assert output_of(script) == [expected, "[]"]


def test_a_cached_program_calls_the_functions_that_came_with_it(store):
    script = """
        import sys, jax, numpy as np
        x = np.float32(1)

        def calling(first, second):
            return jax.jit(lambda x: jax.pure_callback(second, x, jax.pure_callback(first, x, x)))

        def adding(amount):
            return lambda x: x + np.float32(amount)

        programs = [calling(adding(AMOUNT), np.negative), calling(np.negative, adding(AMOUNT))]
        print(*[program(x) for program in programs * 2], "braze.compiler.pipeline" in sys.modules)
    """
    assert output_of(script.replace("AMOUNT", "2"), BRAZE_DEVICE="host") == ["-3.0 1.0 -3.0 1.0 True"]
    assert output_of(script.replace("AMOUNT", "5"), BRAZE_DEVICE="host") == ["-6.0 4.0 -6.0 4.0 False"]
    assert sum(entry.kind == "program" for entry in store.entries()) == 1
