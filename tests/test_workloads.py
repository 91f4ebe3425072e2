"""The benchmark's workloads agree with JAX's CPU backend, and assemble for real GPUs."""

import multiprocessing
from functools import cache

import numpy as np
import pytest
import workload_worker
from compare import relative_error
from workloads import REGISTRY

from braze.compiler import compile_source
from braze.compiler.targets import resolve_target
from braze.devices.sim.checks import check_executable

WORKER_TIMEOUT_SECONDS = 300

reference = cache(workload_worker.run_small)


@pytest.fixture(scope="module")
def on_braze():
    """Calls a function in the worker process of a device, since a process's plugin serves one device."""
    workers = {}

    def call(device_name, function, *arguments):
        if device_name not in workers:
            workers[device_name] = multiprocessing.get_context("spawn").Pool(1, workload_worker.start, [device_name])
        return workers[device_name].apply_async(function, arguments).get(WORKER_TIMEOUT_SECONDS)

    yield call
    for worker in workers.values():
        worker.terminate()


@pytest.mark.parametrize("device_name", ["host", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", REGISTRY)
def test_agrees_with_the_cpu_backend(on_braze, name, device_name):
    backend, results = on_braze(device_name, workload_worker.run_small, name)
    assert any(line.endswith(f" on {device_name}") for line in backend.splitlines())
    for got, wanted in zip(results, reference(name)[1], strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert (
            relative_error(*(array.astype(np.float64).ravel() for array in (got, wanted))) <= REGISTRY[name].tolerance
        )


@pytest.mark.parametrize(("architecture", "small"), [("sm_90", False), ("sm_80", True), ("sm_75", True)])
@pytest.mark.parametrize("name", REGISTRY)
def test_assembles_with_ptxas(on_braze, name, architecture, small):
    target = resolve_target(architecture)
    executable = compile_source(on_braze("host", workload_worker.lower, name, small), target)
    assert executable.thunks
    check_executable(executable, target)
    for kernel in executable.kernels:
        assert (kernel.format, kernel.image[:4]) == ("cubin", b"\x7fELF")
        assert f".text.{kernel.entry}\0".encode() in kernel.image
