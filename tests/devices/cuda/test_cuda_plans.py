"""The public face of cuBLASLt."""

import itertools
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
from planned_products import check, errors, plan_for, random_inputs

from braze.devices import open_device
from braze.devices.cuda.driver.api import cuda
from braze.devices.cuda.libraries.cublaslt.problem import Epilogue, Transpose
from braze.ir.types import BF16, C64, C128, F16, F32, F64, I8, I32, U8, TensorType
from braze.runtime.arrays import DeviceArray
from braze.runtime.libraries.matmul import E4M3, E5M2, FLOAT8
from braze.toolkit.cublaslt import TYPES, Algorithm, Buffer, Descriptor, InvalidMatmulError, Layout, Plan

pytestmark = pytest.mark.gpu

EPILOGUES = get_args(Epilogue)
LONG = (16, 16384, 16)
"""A shape that invites splitting the sum, which needs a workspace."""


@pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(map(str, types)))
def test_types(types):
    compute, a, b, c, d = types
    scales = "ab" * (a in FLOAT8) + "d" * (d in FLOAT8)
    check(plan_for(a, b, c, d, compute=compute, alpha=2, beta=-1, scales=scales, amax=d in FLOAT8))


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("dtype", "orders", "batch"), [(BF16, "rrr", 1), (F16, "ccc", 3), (F32, "rrr", 3), (F64, "crr", 1)]
)
def test_epilogues(dtype, orders, batch, epilogue):
    orders = {"bgrada": "c" + orders[1:], "bgradb": f"{orders[0]}r{orders[2]}"}.get(epilogue, orders)
    check(plan_for(dtype, orders=orders, batch=batch, alpha=0.125, epilogue=epilogue))


@pytest.mark.parametrize("epilogue", [name for name in EPILOGUES if name not in ("bgrada", "bgradb")])
def test_float8_epilogues(epilogue):
    check(plan_for(E4M3, d=BF16, scales="ab", epilogue=epilogue))


@pytest.mark.parametrize("epilogue", ["none", "bias", "relu_bias", "gelu_bias", "gelu_aux_bias"])
def test_epilogues_with_a_float8_result(epilogue):
    check(plan_for(E4M3, scales="abd", amax=True, epilogue=epilogue))


@pytest.mark.parametrize("order", "rc")
@pytest.mark.parametrize("scales", ["a", "b", "c", "d", "abcd"])
def test_each_scale_and_the_amax(scales, order):
    check(plan_for(E4M3, E5M2, BF16, E4M3, orders=f"rc{order}", beta=0.5, scales=scales, amax=True))


def test_a_long_sum_keeps_its_amax():
    check(plan_for(E4M3, shape=LONG, alpha=0.125, scales="ab", amax=True))


def test_fast_accumulation():
    check(plan_for(E4M3, d=BF16, fast_accumulation=True))


@pytest.mark.parametrize("orders", ["rrr", "rcc"])
@pytest.mark.parametrize("transposes", list(itertools.product(get_args(Transpose), repeat=2)), ids="-".join)
def test_transposes_and_complex_scalars(transposes, orders):
    first, second = transposes
    other = {"r": "c", "c": "r"}[orders[2]]
    orders = "".join(other if each == "conjugate" else order for each, order in zip(transposes, orders)) + orders[2]
    check(plan_for(C64, orders=orders, alpha=0.5 - 2j, beta=1j, transpose_a=first, transpose_b=second))


@pytest.mark.parametrize(("a", "d"), [(BF16, BF16), (F64, F64), (C128, C128), (I8, I32), (E4M3, F16)], ids=str)
def test_scalars_on_the_device(a, d):
    check(plan_for(a, d=d, pointer_mode="device"))


def test_a_batch_of_one_is_broadcast_and_c_has_strides_of_its_own():
    a, b, c = Layout(F32, 8, 16, batch=3), Layout(F32, 16, 12, "column", 20), Layout(F32, 8, 12, leading_stride=16)
    check(Plan(a, b, Layout(F32, 8, 12, leading_stride=36, batch_stride=12, batch=3), c, beta=2))


def test_every_listed_algorithm_is_right_and_within_the_limit():
    plan = plan_for(BF16, shape=LONG, epilogue="bias")
    assert len(plan.algorithms(1)) == 1 and not any(each.workspace_bytes for each in plan.algorithms(8, 0))
    for algorithm in plan.algorithms(4, 1 << 20):
        assert algorithm.workspace_bytes <= 1 << 20 and str(algorithm).startswith("algorithm ")
        check(plan, algorithm=algorithm)


def on_gpu(array):
    return DeviceArray.holding(open_device("cuda"), array)


def small_integers(*shapes):
    random = np.random.default_rng(0)
    return [random.integers(-4, 5, shape).astype(F32) for shape in shapes]


def test_arrays_and_addresses_of_every_kind():
    x, w, bias = small_integers((2, 8, 16), (12, 16), (12,))
    plan = Plan(x, w.T, descriptor=Descriptor(epilogue="bias"))
    assert plan.problem.b == Layout(F32, 16, 12, "column") and plan.problem.d == Layout(F32, 8, 12, batch=2)
    held = on_gpu(x), on_gpu(w)
    foreign = SimpleNamespace(__dlpack__=held[0].__dlpack__, __dlpack_device__=held[0].__dlpack_device__)
    for a, b in [(x, w.T.copy()), (held[0], held[1].address), (foreign, Buffer(held[1].address, w.nbytes))]:
        np.testing.assert_array_equal(plan.run(a, b, bias=bias).d, x @ w.T + bias)


def test_c_is_updated_in_place_and_python_numbers_serve_as_scalars():
    x, y = small_integers((8, 8), (8, 8))
    total = on_gpu(y)
    result = Plan(x, x, descriptor=Descriptor(pointer_mode="device")).run(x, x, c=total, d=total, alpha=2, beta=0.5)
    assert result.d is total and result.seconds is None
    np.testing.assert_array_equal(total, 2 * x @ x + y / 2)


def test_a_forward_pass_feeds_its_mask_to_the_backward_one():
    x, w, upstream = small_integers((16, 8), (8, 24), (16, 8))
    forward = Plan(x, w, descriptor=Descriptor(epilogue="relu_aux")).run(x + 0.015625, w)
    backward = Plan(upstream, w, descriptor=Descriptor(epilogue="drelu_bgrad")).run(upstream, w, aux=forward.aux)
    passed = (upstream @ w) * (np.asarray(forward.d) > 0)
    decided = (x + 0.015625) @ w != 0
    np.testing.assert_array_equal(np.asarray(backward.d)[decided], passed[decided])
    np.testing.assert_array_equal(backward.bias_gradient, np.asarray(backward.d).sum(0))


def test_a_workspace_or_an_allocator():
    plan, sizes = plan_for(shape=LONG), []
    algorithm = next(each for each in plan.algorithms() if each.workspace_bytes)

    def allocate(size):
        sizes.append(size)
        return DeviceArray(open_device("cuda"), TensorType((size,), U8))

    memory = allocate(algorithm.workspace_bytes + 256)
    for workspace in (allocate, memory, memory.address, Buffer(memory.address, algorithm.workspace_bytes)):
        check(plan, algorithm=algorithm, workspace=workspace)
    assert sizes[1:] == [algorithm.workspace_bytes]
    for workspace, message in [(Buffer(memory.address, 8), "has 8 bytes"), (memory.address + 16, "multiple of 256")]:
        with pytest.raises(InvalidMatmulError, match=message):
            check(plan, algorithm=algorithm, workspace=workspace)


def test_another_stream_and_profiling():
    [x], plan = small_integers((64, 64)), Plan(Layout(F32, 64, 64), Layout(F32, 64, 64))
    stream = cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
    square = plan.run(x, x, stream=stream).d
    cube = plan.run(square, x, stream=SimpleNamespace(__cuda_stream__=lambda: (0, int(stream))), profile=True)
    np.testing.assert_array_equal(cube.d, x @ x @ x)
    assert cube.seconds > 0


def test_threads_that_share_a_plan_keep_their_own_bias():
    plan = plan_for(epilogue="bias", shape=(16, 16, 16))
    with ThreadPoolExecutor(4) as threads:
        shares = threads.map(lambda seed: errors(plan, random_inputs(plan, seed))["d"], range(32))
    assert max(shares) <= 1


@pytest.mark.parametrize(
    "settings",
    [
        {"a": BF16, "epilogue": "relu_aux_bias", "shape": (64, 512, 128)},
        {"a": E4M3, "scales": "abd", "amax": True},
        {"a": I8, "d": I32},
        {"a": C64, "pointer_mode": "device"},
    ],
    ids=["bfloat16", "float8", "int8", "complex"],
)
def test_autotuning_is_right_and_is_remembered(settings):
    plan, again = plan_for(**settings), plan_for(**settings)
    tuning = plan.autotune(8)
    seconds = {trial.algorithm: trial.seconds for trial in tuning.trials}
    assert all(seconds.values()) and seconds[plan.algorithm] <= seconds[again.algorithm]
    assert not again.autotune(8).trials and again.algorithm == plan.algorithm == tuning.algorithm
    check(again)


def test_bad_arguments_are_refused():
    x, bias = small_integers((8, 8), (8,))
    plan, held = Plan(x, x, descriptor=Descriptor(epilogue="bias")), on_gpu(x)
    for change, message in [
        ({"bias": None}, "bias is missing: its buffers are a, b, bias, d"),
        ({"aux": x}, "it has no aux"),
        ({"a": x.astype(F16)}, r"a is float16\[8,8\], and must be float32\[8,8\]"),
        ({"bias": bias[:4]}, "bias is"),
        ({"b": x.tolist()}, "b cannot be used: a list"),
        ({"b": 0}, "null"),
        ({"b": Buffer(held.address, 64)}, "b has 64 bytes, and needs 256"),
        ({"b": held.address + 4}, "multiple of 16"),
        ({"d": x}, "d is written"),
        ({"a": held, "d": held}, "a overlaps d"),
        ({"stream": "default"}, "not a stream"),
        ({"algorithm": Algorithm(b"\xff" * 64, 0)}, "does not suit"),
    ]:
        with pytest.raises(InvalidMatmulError, match=message):
            plan.run(**{"a": x, "b": x, "bias": bias} | change)
    with pytest.raises(InvalidMatmulError, match="b has the strides"):
        Plan(x, x.T).run(x, held)
    with pytest.raises(InvalidMatmulError, match="d must be given"):
        Plan(x, x, x.T).run(x, x)
    with pytest.raises(InvalidMatmulError, match="two or three dimensions"):
        Plan(x, bias)


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "toolkit" / "cublaslt.py"), run_name="__main__")
    assert "agrees with NumPy" in capsys.readouterr().out
