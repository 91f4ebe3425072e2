"""A mock of libcublasLt, with the C interface of `cublasLt.h`.

Given a workspace, a long product is split as the real library splits it: a memset and two kernels.
"""

import ctypes
from ctypes import c_int
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from mocks.driver import export
from mocks.gpu import memory
from mocks.graphs import Launch, Memset, objects, register
from mocks.library import Refusal, c_function, load_as_library, put, words

SPLIT_DEPTH, SPLIT_WORKSPACE_BYTES = 256, 1024
_DTYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "c8", 5: "c16", 10: "i4", 14: ml_dtypes.bfloat16}
_DTYPES |= {28: ml_dtypes.float8_e4m3fn, 29: ml_dtypes.float8_e5m2}
_POINTER_MODE, _TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _FAST = 2, 3, 4, 7, 25
_BIAS_STRIDE, _AUX_STRIDE, _AUX_BATCH_STRIDE, _AUX_TYPE, _BIAS_TYPE = 10, 12, 13, 22, 26
_POINTERS = {"bias": 8, "aux": 11, "a_scale": 17, "b_scale": 18, "c_scale": 19, "d_scale": 20, "amax": 21}
_RELU, _BIAS, _DRELU, _BGRAD, _GELU, _DGELU, _AUX, _BGRAD_A, _BGRAD_B = (2 << bit for bit in range(9))
_BATCH, _BATCH_STRIDE = 5, 6
_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_ATTRIBUTE_BYTES = {
    "MatmulDesc": dict.fromkeys([_POINTER_MODE, _TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _AUX_TYPE, _BIAS_TYPE], 4)
    | dict.fromkeys([*_POINTERS.values(), _BIAS_STRIDE, _AUX_STRIDE, _AUX_BATCH_STRIDE], 8)
    | {_FAST: 1},
    "MatrixLayout": {_BATCH: 4, _BATCH_STRIDE: 8},
    "MatmulPreference": {_WORKSPACE: 8, _REDUCTIONS: 4} | dict.fromkeys(_ALIGNMENTS, 4),
}
_SCALE_TYPES = {64: ("f2",), 70: ("f8", "c16"), 72: ("i4",)} | dict.fromkeys([68, 74, 75, 77], ("f4", "c8"))
_NOT_SUPPORTED = 15

HONEST = [(3.0, "right"), (2.0, "right"), (4.0, "right")]
algorithms = list(HONEST)
"""The milliseconds of each, and whether it is "right", "wrong", "idle" or "refused"."""
state = {"numerics": 0x0202, "last_milliseconds": 0.0}

descriptions = {}
_functions = {}


def library_function(function):
    _functions[function.__name__] = export(function)


def install(directory):
    load_as_library(directory / "libcublasLt.so.13", _functions)


def _describe(out, **fields):
    handle = register(None)
    descriptions[handle] = fields
    put(out, handle)


def _add_accessors(kind, sizes):
    def set_attribute(handle, attribute: c_int, value, size):
        assert size == sizes[attribute]
        descriptions[handle][attribute] = int.from_bytes(ctypes.string_at(value, size), "little")

    def destroy(handle):
        del descriptions[handle]

    _functions[f"cublasLt{kind}SetAttribute"] = c_function(set_attribute, 7)
    _functions[f"cublasLt{kind}Destroy"] = c_function(destroy, 7)


for _kind, _sizes in _ATTRIBUTE_BYTES.items():
    _add_accessors(_kind, _sizes)
_REFUSED = ctypes.create_string_buffer(b"the mock library refuses")
_functions["cublasLtGetVersion"] = c_function(lambda: 130102, 0)
_functions["cublasLtGetStatusName"] = c_function(lambda status: ctypes.addressof(_REFUSED), 0)
_functions["cublasLtGetStatusString"] = _functions["cublasLtGetStatusName"]


@library_function
def cublasLtCreate(out):
    put(out, register(None))


@library_function
def cublasLtMatmulDescCreate(out, compute: c_int, scale: c_int):
    assert _DTYPES[scale] in _SCALE_TYPES[compute]
    _describe(out, scale=np.dtype(_DTYPES[scale]))


@library_function
def cublasLtMatrixLayoutCreate(out, dtype: c_int, rows, columns, stride):
    assert stride >= rows
    _describe(out, dtype=np.dtype(_DTYPES[dtype]), rows=rows, columns=columns, stride=stride)


@library_function
def cublasLtMatmulPreferenceCreate(out):
    _describe(out)


@library_function
def cublasLtMatmulAlgoGetHeuristic(handle, descriptor, a, b, c, d, preference, room: c_int, results, count):
    """An algorithm needs all the alignment that it is promised. The first result is a failed one."""
    wishes, operation = descriptions[preference], descriptions[descriptor]
    assert wishes[_REDUCTIONS] == 2 and room >= 2
    if descriptions[a]["dtype"].itemsize == 1 and (operation[_TRANSPOSE_A], operation[_TRANSPOSE_B]) != (1, 0):
        raise Refusal(_NOT_SUPPORTED)
    depth = _depth(descriptions[a], operation)
    workspace = SPLIT_WORKSPACE_BYTES * (depth >= SPLIT_DEPTH and wishes[_WORKSPACE] >= SPLIT_WORKSPACE_BYTES)
    bias, listed = operation.get(_POINTERS["bias"]) or 256, min(len(algorithms), room - 1)
    failed, *chosen = (words(results + 96 * index, 12) for index in range(1 + listed))
    failed[9] = _NOT_SUPPORTED
    for number, result in enumerate(chosen):
        result[:6] = [*(wishes[alignment] for alignment in _ALIGNMENTS), min(256, bias & -bias), workspace]
        result[6:9] = number, depth, workspace
    put(count, 1 + listed, c_int)


def _depth(a, operation):
    return a["rows" if operation[_TRANSPOSE_A] else "columns"]


@library_function
def cublasLtMatmulAlgoCheck(handle, descriptor, a, b, c, d, algorithm, result):
    *_, workspace, number, depth = words(algorithm, 8)
    if number >= len(algorithms) or depth != _depth(descriptions[a], descriptions[descriptor]):
        raise Refusal(_NOT_SUPPORTED)
    words(result, 12)[8] = workspace


@library_function
def cublasLtMatmulAlgoCapGetAttribute(algorithm, attribute: c_int, out, size, written):
    assert (attribute, size) == (15, 8)
    put(out, state["numerics"])


@library_function
def cublasLtMatmulAlgoConfigGetAttribute(algorithm, attribute: c_int, out, size, written):
    assert size == (2 if attribute == 8 else 4)
    *_, workspace, number, _ = words(algorithm, 8)
    ctypes.memmove(out, {0: number, 1: 20, 2: 4 if workspace else 1}.get(attribute, 0).to_bytes(size, "little"), size)


@export
def cuEventElapsedTime(out, start, end):
    put(out, state["last_milliseconds"], ctypes.c_float)


def _array(address, dtype, shape, steps):
    dtype = np.dtype(dtype)
    strides = [step * dtype.itemsize for step in steps]
    size = sum((extent - 1) * stride for extent, stride in zip(shape, strides)) + dtype.itemsize
    return np.ndarray(shape, dtype, memory.view(address, size), 0, strides)


def _matrices(address, layout):
    shape = (layout.get(_BATCH, 1), layout["rows"], layout["columns"])
    return _array(address, layout["dtype"], shape, (layout.get(_BATCH_STRIDE, 0), 1, layout["stride"]))


@dataclass
class LibraryKernel:
    run: object
    arity: int
    awaits = loaded = True
    max_scratch_bytes = 0

    def __call__(self, launch):
        self.run(*launch.words)


def _gelu(x):
    return x * (0.5 + 0.5 * np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def _finish(total, left, right, operation, dtype, bias, aux):
    """The epilogue. A mask has a bit for each element of a column."""
    epilogue, (batch, rows, columns) = operation[_EPILOGUE], total.shape
    bias_type, aux_type = (_DTYPES.get(operation.get(attribute), dtype) for attribute in (_BIAS_TYPE, _AUX_TYPE))
    aux_steps = (operation.get(_AUX_BATCH_STRIDE, 0), operation.get(_AUX_STRIDE, 0))

    def vectors(length):
        return _array(bias, bias_type, (batch, length), (operation.get(_BIAS_STRIDE, 0), 1))

    if epilogue & _BIAS:
        total += vectors(rows).astype(float)[..., None]
    if epilogue & _AUX and epilogue & (_RELU | _DRELU):
        assert aux_steps[1] >= rows and not any(step % 128 for step in aux_steps)
        mask = _array(aux, "u1", (batch, -(-rows // 8), columns), (aux_steps[0] // 8, 1, aux_steps[1] // 8))
        if epilogue & _RELU:
            mask[...] = np.packbits(total > 0, axis=1, bitorder="little")
        else:
            total *= np.unpackbits(mask, axis=1, count=rows, bitorder="little")
    elif epilogue & _AUX:
        assert aux_steps[1] >= rows and not any(step % 8 for step in aux_steps)
        saved = _array(aux, aux_type, total.shape, (aux_steps[0], 1, aux_steps[1]))
        if epilogue & _GELU:
            saved[...] = total
        else:
            total *= _gelu(saved.astype(float) + 1e-30j).imag * 1e30
    for flag, summed, axis in (_BGRAD, total, 2), (_BGRAD_A, left, 2), (_BGRAD_B, right, 1):
        if epilogue & flag:
            vectors(summed.shape[3 - axis])[...] = summed.sum(axis)
    return total.clip(0) if epilogue & _RELU else _gelu(total) if epilogue & _GELU else total


@np.errstate(all="ignore")
def _multiply(problem, a, b, c, d, workspace, bias, aux, *others):
    operation, layouts, scalars, (state["last_milliseconds"], conduct) = objects[problem]
    if workspace:
        assert memory.view(workspace, 1)[0] == 1, "the kernels of a split product are out of order"
    *scales, amax = others
    a_scale, b_scale, c_scale, d_scale = (memory.view(at, 4).view("f4")[0] if at else 1 for at in scales)
    scale = operation["scale"]
    if operation.get(_POINTER_MODE):
        scalars = [memory.view(address, scale.itemsize).view(scale)[0] for address in scalars]
    wide = np.result_type(scale, np.float64)
    (alpha, beta), result = np.array(scalars, wide), _matrices(d, layouts[3])
    left, right = (
        [matrices := _matrices(address, layout).astype(wide), matrices.mT, matrices.conj().mT][operation[attribute]]
        for address, layout, attribute in zip((a, b), layouts, (_TRANSPOSE_A, _TRANSPOSE_B))
    )
    total = alpha * a_scale * b_scale * (left @ right)
    assert total.shape == result.shape
    if beta:
        total += beta * c_scale * _matrices(c, layouts[2]).astype(wide)
    total = _finish(total, left, right, operation, result.dtype, bias, aux)
    if amax:
        memory.view(amax, 4).view("f4")[0] = 0 if workspace else np.abs(total).max()
    if result.itemsize == 1:
        largest = float(ml_dtypes.finfo(result.dtype).max)
        total = (total * d_scale).clip(-largest, largest)
    if conduct != "idle":
        result[...] = total * (1.25 if conduct == "wrong" else 1)


def _count_in(workspace):
    memory.view(workspace, 1)[0] += 1


_MULTIPLY, _COUNT_IN = register(LibraryKernel(_multiply, 13)), register(LibraryKernel(_count_in, 1))


@library_function
def cublasLtMatmul(handle, descriptor, alpha, a, A, b, B, beta, c, C, d, D, algorithm, workspace, size, stream):
    operation = dict(descriptions[descriptor])
    *alignments, needed, number, _ = words(algorithm, 8)
    if algorithms[number][1] == "refused":
        raise Refusal(_NOT_SUPPORTED)
    pointers = [operation.get(attribute, 0) for attribute in _POINTERS.values()]
    assert not any(at % alignment for at, alignment in zip((a, b, c, d, *pointers), alignments)), "misaligned operand"
    assert c != d or descriptions[C] == descriptions[D], "C and D are the same memory, in two layouts"
    assert size >= needed and workspace % 256 == 0
    scale, scalars = operation["scale"], (alpha, beta)
    if not operation.get(_POINTER_MODE):
        scalars = [np.frombuffer(ctypes.string_at(address, scale.itemsize), scale)[0] for address in scalars]
    layouts = [dict(descriptions[layout]) for layout in (A, B, C, D)]
    problem = register((operation, layouts, scalars, algorithms[number]))
    if needed:
        objects[stream].enqueue(Memset(workspace, needed))
        objects[stream].enqueue(Launch(_COUNT_IN, (workspace,)), early=True)
    arguments = (problem, a, b, c, d, workspace if needed else 0, *pointers)
    objects[stream].enqueue(Launch(_MULTIPLY, arguments), early=True)
