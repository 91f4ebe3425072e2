import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from standalone.programs import WEIGHTS, X, assert_layer, forms, text_of

import braze
from braze.compiler import sources
from braze.errors import BrazeError, InvalidProgramError


@pytest.mark.parametrize("form", ["text", "bytecode", "portable", "hlo", "proto", "exported", "artifact"])
def test_every_form_gives_the_same_program(form):
    compiled = braze.compile(forms()[form], "host")
    assert list(compiled.inputs) == ["x", "weights"]
    assert_layer(compiled(X, WEIGHTS))


def test_a_proto_may_be_wrapped_as_xla_dumps_it():
    proto = forms()["proto"]
    assert 128 <= len(proto) < 128**2
    assert_layer(braze.compile(bytes([10, 128 + len(proto) % 128, len(proto) // 128]) + proto, "host")(X, WEIGHTS))


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r")])
def test_text_as_editors_save_it(tmp_path, encoding, end):
    (path := tmp_path / "layer.TXT").write_text("// café\n" + forms()["text"], encoding, newline=end)
    assert_layer(braze.compile(path, "host")(X, WEIGHTS))


def test_an_export_takes_the_inputs_of_its_function():
    def function(key, unused, z):
        shift = jax.lax.platform_dependent(cpu=lambda: 1.0, cuda=lambda: 2.0)
        return z * 1j + shift, jax.random.bits(key)

    key, z = jax.random.key(3), np.complex64([1, 2j])
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(key, X, z)
    turned, bits = braze.compile(exported, "host")(jax.random.key_data(key), X, z=z)
    np.testing.assert_array_equal(turned, z * 1j + 2)
    assert bits == jax.random.bits(key)


def refusal(source):
    with pytest.raises(BrazeError) as caught:
        braze.compile(source, "host")
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 450
    return str(caught.value)


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("text", "not valid StableHLO"),
        ("bytecode", "not valid StableHLO"),
        ("hlo", "not valid HLO"),
        ("proto", "a whole HLO proto"),
        ("artifact", "or jax.export artifact"),
    ],
)
def test_a_truncated_program_is_refused_in_one_line(form, cause):
    whole = forms()[form]
    end = whole.index("stablehlo.") + 20 if form == "text" else len(whole) // 3  # text starts with paths of any length
    assert cause in refusal(whole[:end])


def test_other_mistakes_name_their_cause(tmp_path):
    assert "not plain UTF-8 text" in refusal(forms()["text"].encode("utf-16"))
    assert "StableHLO: line 2: " in refusal("func.func @main() {\n  nonsense\n}")
    assert "empty" in refusal(b"\xef\xbb\xbf\r\n")
    assert "not a NoneType" in refusal(None)
    assert "give Path(" in refusal(__file__)
    assert "No such file" in refusal(tmp_path / "absent.mlir")
    assert "leaves out a large constant" in refusal("HloModule m\nENTRY e { ROOT c = f32[99] constant({...}) }")
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    assert "symbolic shape" in refusal(jax.export.export(jax.jit(jnp.sin))(symbolic))
    assert "calls Python functions" in refusal(text_of(lambda x: jax.debug.print("{}", x), X))


def test_a_name_that_is_not_text_does_not_abort_the_process():
    """jaxlib aborts when it is asked for such a file's name."""
    bytecode = forms()["bytecode"].replace(b"/programs.py", b"/programs.\xff\xff")
    assert bytecode != forms()["bytecode"]
    assert "bytecode is damaged" in refusal(bytecode)
    assert "cannot be read" in refusal(forms()["text"].replace("programs.py", r"\FF"))


@pytest.mark.parametrize(("ending", "cause"), [("kill -SEGV $$", "crashed with SIGSEGV"), ("exec sleep 9", "not end")])
def test_a_reader_that_crashes_or_hangs_leaves_the_process_alive(tmp_path, monkeypatch, ending, cause):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nulimit -c 0\n{ending}\n")
    os.chmod(python, 0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(sources, "_SECONDS", 1)
    with pytest.raises(InvalidProgramError, match=f"bytecode is damaged.*{cause}"):
        braze.compile(forms()["bytecode"], "host")
