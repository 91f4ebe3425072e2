"""Files that any release has saved must load and run. Never change or remove a sample: add a migration."""

import platform

import numpy as np
import pytest
from standalone.saved_samples import SAMPLES, expected, inputs, schema

import braze
from braze.compiler.targets import resolve_target
from braze.ir.types import dtype_named
from braze.runtime.executable import migrations
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.file_format import deserialise, records
from braze.standalone.portability import fitted

INT4 = dtype_named("int4")
every_version = pytest.mark.parametrize(
    "folder", [SAMPLES / str(n + 1) for n in range(migrations.version())], ids=lambda f: f.name
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is machine code for x86-64")


def test_the_schema_changes_only_with_a_new_version():
    recorded = (SAMPLES / str(migrations.version()) / "schema.txt").read_text().splitlines()
    assert schema() == recorded, (
        "A class in saved files has changed. braze/runtime/executable/migrations.py says what to do."
    )


@every_version
def test_a_record_of_every_class_still_loads(folder):
    loaded = deserialise((folder / "records.braze").read_bytes(), tuple)
    classes = {line.partition(".")[0] for line in (folder / "schema.txt").read_text().splitlines()}
    assert len(loaded) == len(classes) and all(type(record) in records() for record in loaded)


@every_version
@pytest.mark.parametrize(
    "target",
    [pytest.param("x86-64", marks=on_x86), *(pytest.param(f"sm_{n}", marks=pytest.mark.gpu) for n in (75, 90))],
)
def test_a_sample_still_runs(folder, target, monkeypatch):
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)
    if target == "sm_90" and resolve_target("cuda").capability != 90:
        pytest.skip("the sample is for Hopper")
    for result, wanted in zip(braze.load(folder / f"{target}.braze")(**inputs()), expected(), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("target", [pytest.param("x86-64", marks=on_x86), pytest.param("sm_75", marks=pytest.mark.gpu)])
def test_a_sample_that_gives_each_int4_a_byte_takes_and_returns_int4(target, monkeypatch, tmp_path):
    """It computes `codes + codes[::-1], codes.astype(float32) * scale`."""
    monkeypatch.delenv("BRAZE_DEVICE", raising=False)
    wide, old = np.arange(-7, 8).reshape(3, 5) * 3 % 16 - 8, braze.load(SAMPLES / "1" / f"int4-{target}.braze")
    old.save(tmp_path / "again.braze")
    codes, summed = wide.astype(INT4), (wide + wide[::-1]).astype(INT4)
    for model in old, braze.load(tmp_path / "again.braze"):
        assert (str(model.inputs["codes"]), str(model.results[0])) == ("int4[3,5]", "int4[3,5]")
        sums, scaled = model(codes, 2.0)
        assert (sums.dtype, sums.tolist(), scaled.tolist()) == (INT4, summed.tolist(), (2 * wide).tolist())
        assert model(model.on_device(codes, 2.0)[0], 1.0)[1].tolist() == summed.tolist()


@every_version
@pytest.mark.parametrize(("target", "gpu", "start"), [("sm_90", "sm_90", b"\x7fELF"), ("sm_75", "sm_120", b"//")])
def test_a_sample_for_a_gpu_is_still_read_and_fitted_without_one(folder, target, gpu, start):
    executable = fitted(deserialise((folder / f"{target}.braze").read_bytes(), Saved), resolve_target(gpu))
    assert executable.kernels and all(kernel.image.startswith(start) for kernel in executable.kernels)
