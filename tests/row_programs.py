"""Runs one graph of scans or sorts on a device, planned so that small arrays take the paths of large ones."""

from dataclasses import replace

from fuzz.forced_plans import module_of

from braze.compiler import Options, compile_module
from braze.cost.tuning import Tuning
from braze.ir.evaluate import evaluate
from braze.ir.graph import trace
from braze.ir.types import TensorType
from braze.runtime.call import call


def traced(function, arrays):
    return trace([TensorType(array.shape, array.dtype) for array in arrays], function)


def _kind(kernel_name):
    _, first, second, *_ = kernel_name.split("_")
    return first + second if second in ("tiles", "totals", "runs", "digits") else first


def check_exactly(device, graph, arrays, cores=4, **tuning):
    """Returns the kind of each kernel."""
    options = Options(tuning=Tuning(**tuning))
    executable = compile_module(module_of(graph), replace(device.target, cores=cores), options)
    results = call(device.load(replace(executable, target=device.target)), device, arrays)
    for got, wanted in zip(results, evaluate(graph, arrays), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert got.tobytes() == wanted.tobytes()
    return [_kind(thunk.spec.name) for thunk in executable.thunks if hasattr(thunk, "spec")]
