"""The compiler's work grows in step with a program's length, and its stack not at all."""

import cProfile
import pstats

import pytest
import scaling

from braze.compiler import compile_source, pipeline
from braze.devices.host.target import host_target
from braze.runtime.executable.kernel import LoaderSpec
from braze.runtime.target import H100


def calls_to_compile(source, target):
    profile = cProfile.Profile()
    profile.runcall(compile_source, source, target)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("target", [H100, host_target()], ids=["gpu", "host"])
@pytest.mark.parametrize("name", scaling.PROGRAMS)
def test_ten_times_the_operations_take_at_most_twelve_times_the_calls(name, target, monkeypatch):
    empty = LoaderSpec("ptx", b"", "", 0)
    monkeypatch.setattr(pipeline, "assemble_kernels", lambda kernels, *_: tuple(empty for _ in kernels))
    short, long = (scaling.of_length(name, operations) for operations in (250, 2500))
    growth = long.count(" = ") / short.count(" = ")
    assert calls_to_compile(long, target) < scaling.ALLOWED * growth * calls_to_compile(short, target)
