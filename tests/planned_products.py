"""Runs a cuBLASLt plan on random numbers, and compares each output with its value in double precision."""

import ml_dtypes
import numpy as np
from devices.cuda.programs import matrices

from braze.devices import open_device
from braze.ir.types import F32, U8
from braze.runtime.arrays import DeviceArray
from braze.runtime.libraries.matmul import FLOAT8
from braze.toolkit.cublaslt import Buffer, Descriptor, Layout, Plan

SCALES = {"a_scale": 0.5, "b_scale": 0.375, "c_scale": 3.0, "d_scale": 1.75}
_INPUT_ERRORS = {"f16": 2**-7, "tf32": 2**-9, "f32_via_f16": 2**-9, "f32_via_bf16": 2**-6}


def plan_for(a=F32, b=None, c=None, d=None, shape=(48, 80, 32), orders="rcr", batch=1, alpha=1, beta=0, **descriptor):
    """`orders` are those of op(A), op(B) and D."""
    descriptor, (m, k, n) = Descriptor(**descriptor), shape
    types, shapes = (a, b or a, d or a), ((m, k), (k, n), (m, n))
    first, second, result = (
        Layout(dtype, *size, "row" if order == "r" else "column", batch=batch)
        for dtype, size, order in zip(types, shapes, orders)
    )
    first = first if descriptor.transpose_a == "none" else first.transposed
    second = second if descriptor.transpose_b == "none" else second.transposed
    addend = c and Layout(c, m, n, result.order, batch=batch)
    return Plan(first, second, result, addend, descriptor, alpha=alpha, beta=beta)


def random_inputs(plan, seed=0):
    random, inputs = np.random.default_rng(seed), {}
    for name, layout in plan.problem.inputs.items():
        shape = (layout.batch, layout.rows, layout.columns)
        real, imaginary = random.standard_normal((2, *shape))
        if name in SCALES:
            real[...] = SCALES[name]
        elif layout.dtype.kind in "iu":
            real = random.integers(-100, 100, shape)
        inputs[name] = (real + 1j * imaginary if layout.dtype.kind == "c" else real).astype(layout.dtype)
    return inputs


def _gelu_and_slope(x):
    root = np.sqrt(2 / np.pi)
    tanh = np.tanh(root * (x + 0.044715 * x**3))
    return x * (1 + tanh) / 2, (1 + tanh) / 2 + x * (1 - tanh**2) * root * (1 + 3 * 0.044715 * x**2) / 2


def exact_outputs(problem, inputs):
    """For ReLU, "aux" is the value whose sign the mask holds."""
    descriptor, epilogue, along = problem.descriptor, problem.descriptor.epilogue, 2 if problem.d.order == "row" else 1
    x = {name: array.astype(complex if array.dtype.kind == "c" else float) for name, array in inputs.items()}
    a, b = (
        {"none": x[name], "transpose": x[name].mT, "conjugate": x[name].mT.conj()}[transpose]
        for name, transpose in (("a", descriptor.transpose_a), ("b", descriptor.transpose_b))
    )
    total = x.get("alpha", problem.alpha) * x.get("a_scale", 1) * x.get("b_scale", 1) * (a @ b)
    total = total + x.get("beta", problem.beta) * x.get("c_scale", 1) * x.get("c", 0)
    if "bias" in x:
        total = total + (x["bias"] if along == 2 else x["bias"].mT)
    outputs = {"aux": total}
    if epilogue.startswith("relu"):
        total = np.maximum(total, 0)
    elif epilogue.startswith("gelu"):
        total = _gelu_and_slope(total)[0]
    elif epilogue.startswith("drelu"):
        total = total * np.unpackbits(inputs["aux"], along, total.shape[along], "little")
    elif epilogue.startswith("dgelu"):
        total = total * _gelu_and_slope(x["aux"])[1]
    gradient = {"bgrada": a.sum(2), "bgradb": b.sum(1)}.get(epilogue, total.sum(3 - along))
    outputs |= {"d": total * x.get("d_scale", 1), "bias_gradient": gradient[:, None], "amax": np.abs(total).max()}
    return {name: outputs[name] for name in problem.outputs}


def errors(plan, inputs, **arguments):
    """For each output, its largest error as a share of what is allowed."""
    problem, device = plan.problem, open_device("cuda")
    memory = {
        name: DeviceArray.holding(device, np.full(each.nbytes, 0x7B, U8)) for name, each in problem.outputs.items()
    }
    plan.run(**inputs, **{name: Buffer(each.address, each.type.size) for name, each in memory.items()}, **arguments)
    shares = {}
    for name, exact in exact_outputs(problem, inputs).items():
        layout, allowed = problem.outputs[name], _tolerance(problem) * np.abs(exact).max()
        found = matrices(np.asarray(memory[name]), layout, layout.batch)
        if layout.dtype == U8:
            along = 2 if layout.order == "row" else 1
            wrong = np.unpackbits(found, along, exact.shape[along], "little") != (exact > 0)
            shares[name] = np.abs(exact[wrong]).max(initial=0) / allowed
        elif layout.dtype.kind == "i":
            shares[name] = 2.0 * (found != exact).any()
        else:
            # A sum of elements of D may take them after they are rounded.
            scale = np.abs(exact).max() if name == "bias_gradient" else np.abs(exact)
            rounding = float(ml_dtypes.finfo(layout.dtype).eps) * scale
            shares[name] = (np.abs(found.astype(exact.dtype) - exact) / (allowed + rounding)).max()
    return shares


def _tolerance(problem):
    """Relative to the largest element, before the result is rounded."""
    summing = 2**-53 if problem.compute == "f64" else 2**-24
    inputs = 2**-10 if problem.a.dtype in FLOAT8 else _INPUT_ERRORS.get(problem.compute, 0)
    fast_tanh = 2**-11 * ("gelu" in problem.descriptor.epilogue)
    return 4 * summing * problem.factors[0].columns ** 0.5 + inputs + fast_tanh


def check(plan, **arguments):
    shares = errors(plan, random_inputs(plan), **arguments)
    assert all(share <= 1 for share in shares.values()), shares
