"""Runs elementwise operations as one kernel, and supplies their hardest inputs."""

import ml_dtypes
import numpy as np
from devices.handmade import Draft

from braze.codegen import elementwise
from braze.ir.functions import CASTS, Fn
from braze.ir.ops import Elementwise
from braze.ir.types import BOOL, F32, F64, bit_width, dtype_named, is_float, kind
from braze.native.builder import vector
from braze.runtime.call import call

INTEGERS = [dtype_named(f"{sign}int{width}") for sign in ("", "u") for width in (2, 4, 8, 16, 32, 64)]
SMALL_FLOATS = [dtype_named(name) for name in ml_dtypes.__all__ if name.startswith("float")]
NARROW_FLOATS = [dtype_named("float16"), dtype_named("bfloat16"), *SMALL_FLOATS]
FLOATS = [*NARROW_FLOATS, F32, F64]
DTYPES = [BOOL, *INTEGERS, *FLOATS]

# The most ulps from the evaluator's result, in float32 and in float64. Functions not listed are exact. For libdevice's
# functions these are CUDA's documented bounds; in float64 plus one, since there NumPy's result is inexact too.
ULPS = {
    Fn.DIV: (2, 0),
    Fn.SQRT: (1, 0),
    Fn.RSQRT: (2, 2),
    Fn.CBRT: (1, 4),  # glibc's float64 cube root is the loosest here
    Fn.EXP: (2, 2),
    Fn.EXPM1: (1, 2),
    Fn.LOG: (1, 2),
    Fn.LOG1P: (1, 2),
    Fn.LOGISTIC: (4, 4),
    Fn.TANH: (3, 2),
    Fn.ERF: (3, 3),
    Fn.SIN: (2, 3),
    Fn.COS: (2, 3),
    Fn.TAN: (4, 3),
    Fn.ATAN2: (3, 3),
    Fn.POW: (4, 3),
}


def functions_of(dtype):
    fns = [fn for fn in Fn if kind(dtype) in fn.kinds and fn not in (*CASTS, Fn.SELECT, Fn.THREEFRY, Fn.EXP2)]
    return [Elementwise(fn, fn.result_type(dtype)) for fn in fns]


def group_items(target):
    return 32 if target.is_gpu else 1


def kernel_body(target, ops, dtypes, lanes):
    """It reads a buffer of each of `dtypes` and writes one for each op, which takes the first of those operands."""

    def body(item, f, *buffers):
        index = f.cast("zext", f.add(f.mul(item.group, group_items(target)), item.item), "i64")
        places = []
        for buffer, dtype in zip(buffers, [*dtypes, *(op.dtype for op in ops)]):
            type = vector(elementwise.memory_type(dtype), lanes)
            places.append((type, f.offset(buffer, index, type), min(16, lanes * dtype.itemsize)))
        values = [elementwise.from_memory(f, item.load(*place), dtype) for place, dtype in zip(places, dtypes)]
        for op, (_, address, align) in zip(ops, places[len(dtypes) :]):
            result = elementwise.emit(f, target, op, values[: op.fn.arity], dtypes[op.fn.arity - 1])
            item.store(elementwise.to_memory(f, result, op.dtype), address, align)

    return body


def run(device, body, inputs, outputs, groups=1):
    """The results of one kernel, which have the types of `outputs`. It finds nothing packed."""
    dtypes = [each.dtype for each in outputs]
    inputs, outputs = ([bits(each) for each in arrays] for arrays in (inputs, outputs))
    draft = Draft(device, inputs, outputs)
    reads, writes = draft.slices[: len(inputs)], draft.slices[len(inputs) :]
    results = call(draft.load(draft.launch(body, reads, writes, groups, group_items(device.target))), device, inputs)
    return [result.view(dtype) for result, dtype in zip(results, dtypes)]


def apply(device, ops, operands, lanes=4):
    """The result of each op on the first of `operands`, which are flat arrays of one size."""
    size, step = operands[0].size, lanes * group_items(device.target)
    groups = -(-size // step)
    inputs = [np.resize(x, groups * step) for x in operands]
    outputs = [np.empty(groups * step, op.dtype) for op in ops]
    body = kernel_body(device.target, ops, [x.dtype for x in operands], lanes)
    return [result[:size] for result in run(device, body, inputs, outputs, groups)]


def bits(array):
    return array.view(f"u{array.dtype.itemsize}")


def every_value(dtype):
    return np.arange(2 ** bit_width(dtype), dtype=f"u{dtype.itemsize}").view(dtype)


def random_values(dtype, count, seed=0):
    """Every bit pattern is as likely as any other."""
    return (
        np.random.default_rng(seed).integers(2 ** bit_width(dtype), size=count, dtype=f"u{dtype.itemsize}").view(dtype)
    )


def special_values(dtype):
    if bit_width(dtype) <= 6:
        return every_value(dtype)
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        limits = [float(limit) for limit in (info.smallest_subnormal, info.smallest_normal, info.max)]
        below_half = 0.5 - float(info.epsneg) / 2
        values = [0, *limits, limits[2] / 3, below_half, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, 1 / float(info.eps) + 1]
        values = np.array([*values, np.inf, np.nan])
        return np.concatenate([values, -values]).astype(dtype)
    width = bit_width(dtype)
    values = [0, 1, 2, 3, 7, width - 1, width, width + 1, 100, 2 ** (width // 2) + 1]
    values += [2 ** (width - 1) - 1, 2 ** (width - 1)]
    return np.array([sign * value % 2**width for sign in (1, -1) for value in values], f"u{width // 8}").view(dtype)


def operand_triples(dtype, count=1000):
    """All pairs of special values, then random ones. NaNs are quiet: C leaves signalling ones undefined."""
    special = special_values(dtype)
    starts = [np.repeat(special, special.size), np.tile(special, special.size), np.resize(special[1:], special.size**2)]
    operands = [np.concatenate([start, random_values(dtype, count, seed)]) for seed, start in enumerate(starts)]
    for operand in operands if is_float(dtype) else ():
        operand[np.isnan(operand)] = np.nan
    return operands


def ulps_apart(found, expected):
    """How many floats lie from one to the other. NaN is 0 from NaN; it and a wrong sign are infinitely far."""
    found_nan, expected_nan = np.isnan(found), np.isnan(expected)
    steps = np.maximum(bits(found), bits(expected)) - np.minimum(bits(found), bits(expected))
    steps = np.where(np.signbit(found) == np.signbit(expected), steps, np.inf)
    return np.where(found_nan | expected_nan, np.where(found_nan == expected_nan, 0, np.inf), steps)


def assert_close(found, expected, operands, label, ulps=0):
    assert found.dtype == expected.dtype
    wrong = ulps_apart(found, expected) > ulps if kind(found.dtype) == "float" else bits(found) != bits(expected)
    first = [array[wrong][:4] for array in (*operands, found, expected)]
    assert not wrong.any(), f"{label}: {wrong.sum()} wrong; operands, found and expected: {first}"
