import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pjrt_support import output_of
from standalone.programs import WEIGHTS, X, assert_layer, forms, text_of
from typer.testing import CliRunner

import braze
from braze.cli import app
from braze.ir.types import BF16, dtype_named


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAZE_DEVICE", "host")
    (tmp_path / "layer.mlir").write_text(forms()["text"])
    np.savez("in.npz", weights=WEIGHTS, x=X)
    return tmp_path


def succeeds(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def fails(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    return line


@pytest.mark.parametrize("file", ["layer.mlir", "layer.braze", "renamed.txt"])
def test_a_source_and_its_saved_file_run_alike(file):
    assert "takes 2 inputs (x: float32[6,8], weights: float32[8,4])" in succeeds("compile layer.mlir")
    succeeds("compile layer.mlir --target host -o renamed.txt")
    assert succeeds(f"run {file} --inputs in.npz --output out") == ""
    with np.load("out") as results:
        assert_layer([results["result0"], results["result1"]])


def test_random_inputs_are_seeded_and_results_printed():
    printed = succeeds("run layer.mlir")
    assert printed.startswith("result0: float32[6]\n[") and "result1: int32[4]\n[" in printed
    assert succeeds("run layer.mlir --seed 0") == printed != succeeds("run layer.mlir --seed 1")


def test_random_inputs_of_every_kind(folder):
    names = ("bool", "int2", "uint64", "bfloat16", "float8_e4m3fn", "complex64")
    arrays = [np.zeros(shape, dtype_named(name)) for name in names for shape in ((), (0,), (3,))]
    (folder / "same.mlir").write_text(text_of(lambda *arrays: arrays, *arrays))
    assert succeeds("run same.mlir").count("result") == len(arrays)


def test_a_second_run_compiles_nothing(monkeypatch):
    first = succeeds("run layer.mlir")
    monkeypatch.setattr(braze, "compile", None, raising=False)
    assert succeeds("run layer.mlir") == first


def test_running_a_saved_file_imports_no_compiler():
    succeeds("compile layer.mlir")
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["jax", "jaxlib", "braze.compiler", "braze.plan", "braze.frontend"]))
        from braze.cli import app
        app(["run", "layer.braze"])
    """
    assert output_of(script, PYTHONPATH=os.path.dirname(braze.__path__[0])) == succeeds("run layer.mlir").splitlines()


def test_narrow_types_go_in_raw_or_widened_and_come_out_widened(folder):
    x, n = X.astype(BF16), np.array([-8, 7], dtype_named("int4"))
    (folder / "narrow.mlir").write_text(text_of(lambda x, n: (-x, n), x, n))
    for arrays in (x, n), (X, n.astype(np.int8)):
        np.savez("in.npz", *arrays)
        succeeds("run narrow.mlir --inputs in.npz -o out.npz")
        with np.load("out.npz") as results:
            np.testing.assert_array_equal(results["result0"], -x.astype(np.float32), strict=True)
            np.testing.assert_array_equal(results["result1"], np.int8([-8, 7]), strict=True)
    np.savez("in.npz", x, np.int8([8, 0]))
    assert "expects int4[2] for n, but was given int8[2]" in fails("run narrow.mlir --inputs in.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "but was not given weights: float32[8,4]"),
        ({"x": X, "w": WEIGHTS}, "(x: float32[6,8], weights: float32[8,4]), and none is called 'w'"),
        ({"x": X[1:], "weights": WEIGHTS}, "expects float32[6,8] for x, but was given float32[5,8]"),
        ({"x": X.astype(str), "weights": WEIGHTS}, "expects float32[6,8] for x, but was given str"),
        ({"x": np.array([None])}, "cannot be read as arrays"),
    ],
)
def test_wrong_inputs(arrays, message):
    np.savez("in.npz", **arrays)
    assert message in fails("run layer.mlir --inputs in.npz")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.mlir", "absent.mlir cannot be read: No such file"),
        ("run .", "Is a directory"),
        ("run half.mlir", "half.mlir: the program is not valid StableHLO"),
        ("run half.braze", "half.braze cannot be loaded: it is cut short"),
        ("run layer.mlir --inputs half.npz", "half.npz cannot be read as arrays"),
        ("run layer.mlir --inputs layer.mlir", "is not a .npz or .npy file"),
        ("run layer.mlir --inputs in.npz -o in.npz", "in.npz is also an input"),
        ("compile layer.mlir -o ./layer.mlir", "is also an input"),
        ("compile layer.mlir -o absent/layer.braze", "there is no directory absent"),
        ("compile layer.mlir --target a100", "There is no target 'a100'"),
        ("explain layer.braze", "layer.braze: it is a saved executable"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(folder, command, message):
    succeeds("compile layer.mlir")
    for whole in list(folder.iterdir()):
        whole.with_stem("half").write_bytes(whole.read_bytes()[:300])
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert message in fails(command)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("command", ["compile", "run", "explain --target sim"])
def test_a_full_disk_leaves_the_old_output(folder, monkeypatch, command):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert fails(f"{command} layer.mlir -o in.npz") == "braze: in.npz cannot be written: No space left on device"
    assert sorted(os.listdir()) == ["in.npz", "layer.mlir"] and np.array_equal(np.load("in.npz")["x"], X)


def test_inputs_that_no_memory_can_hold(folder):
    (folder / "vast.mlir").write_text(f"!t = tensor<{2**50}xf32> func.func @main(%x: !t) {{ return }}")
    assert "Unable to allocate" in fails("run vast.mlir")


def test_a_pipe_is_written_and_not_replaced(folder):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        succeeds("run layer.mlir --inputs in.npz -o pipe")
        assert_layer(np.load(io.BytesIO(pipe.read())).values())
    assert (folder / "pipe").is_fifo()


def test_explain_prints_a_table_or_writes_a_page(folder):
    (folder / "plain.mlir").write_text(forms()["text"].replace("/programs.py", "/model.py"))
    table = succeeds("explain plain.mlir --inputs in.npz")
    assert all(words in table for words in ("of limit", "model.py:", "Peak memory", "with the given inputs"))
    assert "Wrote report.html" in succeeds("explain layer.mlir --target sim -o report.html")
    assert (folder / "report.html").read_text().startswith("<!doctype html>")


def test_standard_output_may_be_the_file_or_be_full():
    def run(command, stdout):
        arguments = [sys.executable, "-c", "from braze.cli import app; app()", *command.split()]
        return subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, timeout=120)

    Path("piped.braze").write_bytes(run("compile layer.mlir -o /dev/stdout", subprocess.PIPE).stdout)
    with open("/dev/full", "w") as full:
        assert run("run piped.braze", full).stderr == b"braze: [Errno 28] No space left on device\n"
