import os
import platform
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
from pjrt_support import output_of
from standalone.programs import WEIGHTS, X, assert_layer, forms

import braze
from braze.compiler.targets import resolve_target
from braze.errors import BrazeError, DeviceError
from braze.ir.attention import Band
from braze.ir.types import BF16
from braze.runtime.executable.executable import Executable, Saved
from braze.runtime.executable.file_format import DamagedError
from braze.runtime.executable.thunks import LibraryThunk, RepeatThunk
from braze.runtime.libraries.attention import Part, Sdpa
from braze.runtime.libraries.strided import Strided
from braze.standalone import portability
from braze.standalone.compiled import Compiled


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)


@pytest.fixture(scope="module")
def layer():
    return braze.compile(forms()["text"], "host")


@pytest.fixture(scope="module")
def for_a100():
    pytest.importorskip("nvidia.cu13")
    return braze.compile(forms()["text"], "sm_80")


@pytest.mark.parametrize("target", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loading_needs_neither_jax_nor_the_compiler_nor_any_tool(tmp_path, target):
    """A loop, a branch and a copy need the device's own kernels too."""
    source = """func.func @main(%x: tensor<i32>, %y: tensor<3x3xf32>) -> (tensor<i32>, tensor<3x3xf32>) {
      %one = stablehlo.constant dense<1> : tensor<i32>
      %z = "stablehlo.case"(%x) ({ stablehlo.return %one : tensor<i32> }, {
        %sum = stablehlo.add %x, %one : tensor<i32>
        stablehlo.return %sum : tensor<i32>
      }) : (tensor<i32>) -> tensor<i32>
      return %z, %y : tensor<i32>, tensor<3x3xf32>
    }"""
    braze.compile(source, target).save(tmp_path / "file")
    script = f"""
        import sys
        import braze
        print([name for name in sys.modules if name.startswith(("braze.", "numpy"))])
        sys.addaudithook(lambda event, command: event == "subprocess.Popen" and "ptxas" in str(command) and print(1))
        import numpy as np
        count, copied = braze.load({str(tmp_path / "file")!r})(41, np.eye(3, dtype=np.float32))
        print(count, copied.sum(), "jax" in sys.modules, "jaxlib" in sys.modules)
        print(*sorted({{name.split(".")[1] for name in sys.modules if name.startswith("braze.")}}))
    """
    assert output_of(script) == ["[]", "42 3.0 False False", "devices errors ir native runtime standalone"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets need an x86-64 machine")
@pytest.mark.parametrize(("target", "has_avx"), [("x86-64", False), ("x86-64-v3", True)])
def test_a_general_processor(tmp_path, target, has_avx):
    compiled = braze.compile("func.func @f(%x: tensor<64xf32>) -> tensor<64xf32> {" + _DOUBLE, target)
    assert any(re.search(rb"\xc5[\xf8\xfc]\x58", each.image) for each in compiled.saved.executable.kernels) == has_avx
    if set(compiled.saved.processor_features) <= set(portability.processor_features()):
        braze.compile(forms()["text"], target).save(tmp_path / "file")
        assert_layer(braze.load(tmp_path / "file")(X, WEIGHTS))


_DOUBLE = "%y = stablehlo.add %x, %x : tensor<64xf32>  return %y : tensor<64xf32> }"


def test_a_file_for_another_machine_says_why(tmp_path, layer, for_a100, monkeypatch):
    Compiled(replace(layer.saved, processor_features=("warp-drive",))).save(tmp_path / "cpu")
    with pytest.raises(DeviceError, match="this one lacks warp-drive"):
        braze.load(tmp_path / "cpu")
    for_a100.save(tmp_path / "gpu")
    monkeypatch.setattr(portability, "has_nvidia_driver", lambda: False)
    with pytest.raises(DeviceError, match=r"compiled for cuda \(sm_80\), and this machine has no NVIDIA driver"):
        braze.load(tmp_path / "gpu")
    monkeypatch.setenv("BRAZE_DEVICE", "sim")
    with pytest.raises(DeviceError, match="but BRAZE_DEVICE is sim"):
        braze.load(tmp_path / "gpu")


@pytest.mark.parametrize(("gpu", "form"), [("sm_80", "cubin"), ("sm_89", "cubin"), ("sm_90", "ptx"), ("sm_120", "ptx")])
def test_ptx_serves_where_the_cubin_does_not(for_a100, gpu, form):
    for kernel in portability.fitted(for_a100.saved, resolve_target(gpu)).kernels:
        assert kernel.format == form and (f".entry {kernel.entry}(".encode() in kernel.image) == (form == "ptx")


@pytest.mark.parametrize(
    ("gpu", "header", "cause"),
    [("sm_75", b".target sm_80", "a later GPU"), ("sm_90", b".target sm_80a", "only sm_80"), ("sm_90", b"", "no PTX")],
)
def test_a_gpu_that_can_run_neither(for_a100, gpu, header, cause):
    saved = for_a100.saved
    kernels = tuple(replace(kernel, ptx=header) for kernel in saved.executable.kernels)
    with pytest.raises(DeviceError, match=f"cannot run on this {gpu}: .*{cause}"):
        portability.fitted(replace(saved, executable=replace(saved.executable, kernels=kernels)), resolve_target(gpu))


@pytest.mark.parametrize(
    ("features", "extra", "refusing"), [(256, [], {100, 120}), (64, ["d_bias"], {100}), (128, ["bias"], set())]
)
def test_a_gpu_whose_cudnn_lacks_the_gradient_of_an_attention(features, extra, refusing):
    tensor = Strided.dense(BF16, (1, 1, 64, features))
    parts = tuple(Part(role, 0, 0, tensor) for role in ["query", "value", "d_output", *extra])
    loop = RepeatThunk(2, (LibraryThunk(Sdpa(1.0, Band(None, None), parts), (), ()),))
    saved = Saved(Executable("step", resolve_target("sm_90"), (), (), (loop,), ()), ())
    for capability in 90, 100, 120:
        refusal = pytest.raises(DeviceError, match=f"its attention needs .* Compile it for sm_{capability}")
        with refusal if capability in refusing else nullcontext():
            portability.fitted(saved, resolve_target(f"sm_{capability}"))


@pytest.mark.gpu
def test_a_file_for_an_older_gpu_runs_on_this_one(tmp_path):
    braze.compile(forms()["text"], "sm_75").save(tmp_path / "file")
    assert_layer(braze.load(tmp_path / "file")(X, WEIGHTS))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "it is cut short, at"),
        (lambda data: b"", "it is cut short, at 0 bytes"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "its checksum does not match"),
        (lambda data: data.replace(b"\r\n", b"\n"), "it does not start as a saved executable does"),
    ],
)
def test_a_damaged_file(tmp_path, layer, damage, cause):
    layer.save(path := tmp_path / "file")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedError, match=f"file cannot be loaded: {cause}"):
        braze.load(path)


def test_a_save_that_fails_loses_nothing(tmp_path, layer):
    layer.save(tmp_path / "new")
    (old := tmp_path / "old").write_bytes(b"precious")
    script = f"""
        import resource, braze
        compiled = braze.load({str(tmp_path / "new")!r})
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        try:
            compiled.save({str(old)!r})
        except braze.errors.BrazeError as error:
            print(error)
    """
    assert output_of(script) == [f"{old} cannot be written: File too large"]
    assert old.read_bytes() == b"precious" and sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_saving_keeps_links_and_modes(tmp_path, layer):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    layer.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert_layer(braze.load(real)(X, WEIGHTS))


def test_what_cannot_be_saved(tmp_path, layer):
    with pytest.raises(BrazeError, match="Is a directory"):
        layer.save(tmp_path)
    with pytest.raises(BrazeError, match="simulator"):
        braze.compile(forms()["text"], "sim").save(tmp_path / "file")
