import ctypes
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toolkit.user_kernels import built_axpb

from braze.devices import open_device
from braze.errors import BrazeError
from braze.runtime.target import H100
from braze.toolkit import loading, specs
from braze.toolkit.specs import Argument, Slice, WorkDimensions

EXAMPLE = Path(__file__).parents[2] / "examples" / "toolkit" / "specs.py"
X = np.arange(1024, dtype=np.float32)
SOURCE, DESTINATION = specs.slices_of(X, X)


def spec_of(kernel, reads=(SOURCE,), writes=(DESTINATION,), count=X.size):
    items = kernel.contract.items[0]
    return specs.launch_spec(kernel, WorkDimensions.of(count // items, items), reads, writes, [count, 3])


def test_dimensions():
    work = WorkDimensions.of((8, 4), np.int64(32), cluster=(2, 2))
    assert work == WorkDimensions((8, 4, 1), (32, 1, 1), (2, 2, 1))
    assert (work.clusters, work.group_count, work.item_count) == ((4, 2, 1), 32, 32)


def test_one_spec_type_drives_every_device(device):
    kernel = built_axpb(device.target)
    spec = spec_of(kernel, [SOURCE.part(1024, 2048)], [DESTINATION.part(2048)], count=512)
    assert (spec.arguments, spec.results, spec.invariant) == ((Slice(0, 1024, 2048),), (Slice(1, 2048, 2048),), {0})
    source, destination = specs.run(kernel, spec, X, -X, device=device.target.device)
    np.testing.assert_array_equal(source, X)
    np.testing.assert_array_equal(destination, np.concatenate([-X[:512], 3 * X[256:768] + 1]))


def test_a_function_from_ctypes_gets_each_group_once():
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int64, ctypes.c_int64)
    def count(words, first, end):
        np.frombuffer((ctypes.c_int32 * 60).from_address(words[0]), np.int32)[first:end] += 1

    kernel, zeros = loading.from_symbol(count, "count", 1), np.zeros(60, np.int32)
    spec = specs.launch_spec(kernel, WorkDimensions.of((5, 4, 3)), [], specs.slices_of(zeros))
    np.testing.assert_array_equal(specs.run(kernel, spec, zeros, device="host")[0], 1)


def test_what_is_true_of_arguments():
    buffers = [Slice(0, 0, 64), Slice(0, 32, 64), Slice(1, 0, 64), Slice(1, 60, 8), Slice(1, 256, 4), Slice(1, 8, 0)]
    assert specs.describe_arguments(buffers, {0, 1, 2}) == (
        Argument(written=False, exclusive=True, alignment=256, size=64),  # overlapping is harmless until one writes
        Argument(written=False, exclusive=True, alignment=32, size=64),
        Argument(written=False, exclusive=False, alignment=256, size=64),
        Argument(written=True, exclusive=False, alignment=4, size=8),
        Argument(written=True, exclusive=True, alignment=256, size=4),
        Argument(written=True, exclusive=True, alignment=8, size=0),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffers": (SOURCE, SOURCE)}, "buffer 0, which overlaps buffer 1"),
        ({"buffers": (SOURCE.part(4), DESTINATION)}, "not aligned to 256 bytes"),
        ({"invariant": frozenset({0, 1})}, "takes buffer 1 to write"),
        ({"buffers": (SOURCE,), "scalars": (1, 2, 3)}, "takes 2 buffers, but is given 1"),
        ({"work": WorkDimensions.of(1, 64)}, r"needs groups of \(32, 1, 1\) items"),
        ({"work": WorkDimensions.of(2, 32, 2)}, "needs clusters of"),
        ({"work": WorkDimensions.of((2, 2), 32)}, "along x alone"),
        ({"scratch_bytes": -1}, "-1 bytes of scratch"),
    ],
)
def test_a_launch_must_keep_what_the_kernel_assumes(change, message):
    kernel = built_axpb(H100)
    specs.check(kernel, spec_of(kernel), "sm_90")
    with pytest.raises(BrazeError, match=message):
        specs.check(kernel, replace(spec_of(kernel), **change), "sm_90")


def test_other_mistakes():
    built, symbol = built_axpb(open_device("host").target), loading.from_symbol(8, "never_called", 0)

    def on_host(*extents, **options):
        specs.check(symbol, specs.launch_spec(symbol, WorkDimensions.of(*extents), [], [], **options), "host")

    for mistake, message in [
        (lambda: on_host(1, 2), "2 items, but the limit is 1"),
        (lambda: on_host(2, 1, 2), "clusters of"),
        (lambda: on_host(2, cooperative=True), "only a GPU can run"),
        (lambda: specs.check(built_axpb(H100), spec_of(built_axpb(H100)), "sm_80"), "built for sm_90"),
        (lambda: specs.run(built, spec_of(built), X, device="host"), "uses allocation 1, but has 1 arrays"),
        (lambda: specs.run(built, spec_of(built), X, X[1:], device="host"), "4092 bytes has no 4096 bytes"),
        (lambda: spec_of(built, reads=[X.shape]), "is a Slice"),
        (lambda: SOURCE.part(-4), "has no"),
    ]:
        with pytest.raises(BrazeError, match=message):
            mistake()


def test_the_example(device, monkeypatch, capsys):
    monkeypatch.setenv("BRAZE_DEVICE", device.target.device)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "reversed: True" in printed and printed.count("Refused") == 2
