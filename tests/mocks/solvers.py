"""Mocks of libcusolver, libcublas and libcufft, with the C interfaces of their headers, that compute with SciPy.

Each function is described by the names of its parameters. An `int` is read from the low half of its register.
"""

import ctypes
import inspect
from ctypes import c_double, c_int

import numpy as np
import scipy.fft
import scipy.sparse
from mocks.cublaslt import LibraryKernel
from mocks.driver import export
from mocks.gpu import memory
from mocks.graphs import Launch, objects, register
from mocks.library import c_function, load_as_library, put, words

from braze.ir.lapack import run_routine
from braze.ir.linalg import Linalg, typed_name
from braze.ir.types import I32

DTYPES = [np.dtype(name) for name in ("f4", "f8", "c8", "c16")]
WORK_LENGTH, FFT_WORK_BYTES = 1000, 4096
_TYPE_CODES = dict(zip((0, 1, 4, 5), DTYPES))
_INTEGERS = set("m n k lda ldb ldu ldv lwork count side uplo trans diag jobz econ jobu jobvt type real compute".split())  # noqa: SIM905

_libraries = {"libcusolver.so.12": {}, "libcublas.so.13": {}, "libcufft.so.12": {}}
_solver, _blas, _fft = _libraries.values()
_sparse, _streams, fft_plans = {}, {}, {}


def install(directory):
    dependencies = {"libnvJitLink.so.13": {}, "libcusparse.so.12": _sparse}  # the bindings load these too
    for name, functions in (dependencies | _libraries).items():
        load_as_library(directory / name, functions)


def _define(library, name, parameters, body):
    """`body` gets a dictionary of the arguments."""
    names = parameters.split()

    def function(*arguments):
        body(dict(zip(names, arguments, strict=True)))

    kind, wide = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.empty
    listed = [inspect.Parameter(each, kind, annotation=c_int if each in _INTEGERS else wide) for each in names]
    function.__name__, function.__signature__ = name, inspect.Signature(listed)
    library[name] = export(function)


def _enqueue(given, work):
    stream = objects[_streams[given["handle"]]]
    assert not stream.graph, "linear algebra is captured"
    stream.enqueue(work)


for _name in ("Create", "CreateParams", "CreateSyevjInfo", "CreateGesvdjInfo"):
    _define(_solver, f"cusolverDn{_name}", "out", lambda given, name=_name: put(given["out"], register(name)))
_define(_blas, "cublasCreate_v2", "out", lambda given: put(given["out"], register(None)))
for _library, _name in (
    (_solver, "cusolverDnSetStream"),
    (_solver, "cusolverSpSetStream"),
    (_blas, "cublasSetStream_v2"),
):
    _define(_library, _name, "handle stream", lambda given: _streams.update({given["handle"]: given["stream"]}))
_solver["cusolverGetProperty"] = c_function(lambda part, out: put(out, (12, 0, 4)[c_int(part).value], c_int), 1)
_fft["cufftGetProperty"] = c_function(lambda part, out: put(out, (12, 1, 3)[c_int(part).value], c_int), 1)
_REFUSED = ctypes.create_string_buffer(b"the mock library refuses")
_blas["cublasGetStatusName"] = _blas["cublasGetStatusString"] = c_function(lambda _: ctypes.addressof(_REFUSED), 0)


def _describe(routine, dtype, given):
    """The problem of one member of the batch."""
    n = given["n"]
    m, modes = given.get("m", n), ""
    for mode, letters in ("side", "LR"), ("uplo", "LU"), ("trans", "NTC"), ("diag", "NU"):
        modes += letters[given[mode]] if mode in given else ""
    if routine == "gesvd":
        assert m >= n and given.get("jobu") == given.get("jobvt")
        modes = (chr(given["jobu"]) if "jobu" in given else "S" if given.get("econ") else "A") + "D"
        assert "count" not in given or m <= 32
    assert given.get("jobz", 1) == 1 or routine == "gesvd"
    assert routine != "potrf" or modes == "L"
    call = Linalg(routine, dtype, (), m, n, modes, given.get("k", 0))
    for name, type in call.buffers:
        assert given.get(f"ld{name}", type.shape[-1]) == type.shape[-1], f"ld{name} is wrong"
    return call


def _solve(routine, dtype, given):
    dtype = dtype or _TYPE_CODES[given["type"]]
    call = _describe(routine, dtype, given)
    for settings, maker in ("params", "CreateParams"), ("syevj", "CreateSyevjInfo"), ("gesvdj", "CreateGesvdjInfo"):
        assert settings not in given or objects[given[settings]] == maker
    if "alpha" in given:
        assert np.frombuffer(ctypes.string_at(given["alpha"], dtype.itemsize), dtype) == 1
    if "host_info" in given:
        put(given["host_info"], 0, c_int)
    if "host_work" in given:
        ctypes.memset(given["host_work"], 0, given["host_bytes"])
    assert given.get("lwork", WORK_LENGTH) == WORK_LENGTH

    def member(name, size, index):
        if f"{name}_table" in given:
            return memory.view(int(memory.view(given[f"{name}_table"] + 8 * index, 8).view(np.int64)[0]), size)
        return memory.view(given[name] + index * size, size) if name in given else np.zeros(size, np.uint8)

    def work():
        if "work" in given:
            memory.view(given["work"], given.get("work_bytes", WORK_LENGTH * dtype.itemsize))[:] = 0xEE
        for index in range(given.get("count", 1)):
            arrays = [member(name, type.nbytes, index) for name, type in call.buffers]
            run_routine(call, arrays)
            if "jobu" in given and "v" in call.results:  # gesvd gives the adjoint
                v = arrays[-2].view(dtype).reshape(call.columns, -1)
                v[...] = v.T.conj()

    _enqueue(given, work)


_SVD = "m n a lda s u ldu v ldv"
_SOLVER = {
    "potrf": ("uplo n a lda", "work lwork info"),
    "getrf": ("m n a lda", "work pivots info"),
    "geqrf": ("m n a lda", "tau work lwork info"),
    "orgqr": ("m n k a lda tau", "work lwork info"),
    "ormqr": ("side trans m n k a lda tau b ldb", "work lwork info"),
    "syevd": ("jobz uplo n a lda w", "work lwork info"),
    "sytrd": ("uplo n a lda d e tau", "work lwork info"),
    "syevjBatched": ("jobz uplo n a lda w", "work lwork info syevj count"),
    "gesvdj": (f"jobz econ {_SVD}", "work lwork info gesvdj"),
    "gesvdjBatched": (f"jobz {_SVD}", "work lwork info gesvdj count"),
    "gesvd": (f"jobu jobvt {_SVD}", "work lwork rwork info"),
    "potrfBatched": ("uplo n a_table lda", "info count"),
}
"""The parameters that the query for the work array's length has too, and the others."""
_BLAS = {
    "trsm_v2": "side uplo trans diag m n alpha a lda b ldb",
    "trsmBatched": "side uplo trans diag m n alpha a_table lda b_table ldb count",
    "geqrfBatched": "m n a_table lda tau_table host_info count",
}


def _adjoint(dtype, given):
    one, zero = (np.frombuffer(ctypes.string_at(given[name], dtype.itemsize), dtype) for name in ("alpha", "beta"))
    assert (given["trans"], one, zero) == (2, 1, 0) and given["m"] == given["n"] == given["lda"] == given["ldu"]

    def work():
        a, c = (memory.view(given[name], given["n"] ** 2 * dtype.itemsize).view(dtype) for name in "ac")
        c[:] = a.reshape(given["n"], -1).T.conj().ravel()

    _enqueue(given, work)


def _define_sparse_solve(dtype):
    def solve(handle, m: c_int, count: c_int, kind, a, starts, indices, b, tol: c_double, order: c_int, x, singular):
        assert (objects[handle], objects[kind]) == ("SpCreate", "MatDescr") and handle in _streams and order in range(4)
        parts = (a, count, dtype), (indices, count, I32), (starts, m + 1, I32), (b, m, dtype), (x, m, dtype)
        *parts, b, x = (memory.view(at, length * type.itemsize).view(type) for at, length, type in parts)
        matrix = scipy.sparse.csr_array(tuple(parts), (m, m))
        assert matrix.has_canonical_format
        rank = np.linalg.matrix_rank(matrix.toarray())
        put(singular, rank if rank < m else -1, c_int)
        x[:] = np.linalg.lstsq(matrix.toarray(), b)[0]

    solve.__name__ = f"cusolverSp{typed_name('csrlsvqr', dtype).capitalize()}"
    _solver[solve.__name__] = export(solve)


_define(_solver, "cusolverSpCreate", "out", lambda given: put(given["out"], register("SpCreate")))
_define(_sparse, "cusparseCreateMatDescr", "out", lambda given: put(given["out"], register("MatDescr")))


def _define_typed(dtype):
    _define_sparse_solve(dtype)

    def define(library, prefix, name, parameters):
        routine = name[:5].rstrip("_B").replace("syevj", "syevd")
        typed = typed_name(name, dtype)
        spelled = prefix + typed[0].upper() + typed[1:]
        _define(library, spelled, f"handle {parameters}", lambda given: _solve(routine, dtype, given))
        return spelled

    for name, (problem, others) in _SOLVER.items():
        spelled = define(_solver, "cusolverDn", name, f"{problem} {others}")
        question = f"handle {'m n' if name == 'gesvd' else problem} out {others.partition('info')[2]}"
        if "work" in others:
            _define(_solver, f"{spelled}_bufferSize", question, lambda given: put(given["out"], WORK_LENGTH, c_int))
    for name, parameters in _BLAS.items():
        define(_blas, "cublas", name, parameters)
    parameters = "handle trans side m n alpha a lda beta b ldb c ldu"
    _define(_blas, f"cublas{typed_name('geam', dtype).capitalize()}", parameters, lambda given: _adjoint(dtype, given))


def _size_eigenproblems(given):
    put(given["out"], 100 * given["count"])
    put(given["host_out"], 64)


for _dtype in DTYPES:
    _define_typed(_dtype)
_TYPED = "handle params jobz uplo n type a lda real w compute"
_define(_solver, "cusolverDnXsyevBatched_bufferSize", f"{_TYPED} out host_out count", _size_eigenproblems)
_define(
    _solver,
    "cusolverDnXsyevBatched",
    f"{_TYPED} work work_bytes host_work host_bytes info count",
    lambda given: _solve("syevd", None, given),
)


def fft_function(function):
    _fft[function.__name__] = export(function)


@fft_function
def cufftCreate(out):
    handle = register(None)
    fft_plans[handle] = {}
    put(out, handle, c_int)


@fft_function
def cufftDestroy(plan: c_int):
    del fft_plans[plan]


@fft_function
def cufftSetAutoAllocation(plan: c_int, enabled: c_int):
    fft_plans[plan]["allocates"] = enabled


@fft_function
def cufftMakePlanMany64(
    plan: c_int, rank: c_int, n, inembed, istride, idist, onembed, ostride, odist, type: c_int, batch, out
):
    assert not (inembed or onembed or fft_plans[plan]["allocates"]) and 1 <= rank <= 3
    fft_plans[plan].update(shape=(batch, *words(n, rank)), type=type)
    put(out, FFT_WORK_BYTES)


@fft_function
def cufftSetStream(plan: c_int, stream):
    fft_plans[plan]["stream"] = stream


@fft_function
def cufftSetWorkArea(plan: c_int, address):
    fft_plans[plan]["work"] = address


def _transform(plan, source, result, work, inverse):
    shape, type = fft_plans[plan]["shape"], fft_plans[plan]["type"]
    real, complex = DTYPES[type > 0x60 :: 2]
    half = (*shape[:-1], shape[-1] // 2 + 1)
    name, *layouts = {
        0x9: ("ifftn" if inverse else "fftn", (shape, complex), (shape, complex)),
        0xA: ("rfftn", (shape, real), (half, complex)),
        0xC: ("irfftn", (half, complex), (shape, real)),
    }[type & 0xF]
    x, y = (
        memory.view(address, np.prod(extents) * dtype.itemsize).view(dtype).reshape(extents)
        for address, (extents, dtype) in zip((source, result), layouts)
    )
    memory.view(work, FFT_WORK_BYTES)[:] = 0xEE
    y[...] = getattr(scipy.fft, name)(x, shape[1:], norm="forward" if name[0] == "i" else "backward")
    if name == "irfftn":
        x[...] = np.nan


_TRANSFORM = register(LibraryKernel(_transform, 5))


def _execute(type, given):
    handle = c_int(given["plan"]).value
    plan = fft_plans[handle]
    assert plan["type"] == type and given.get("k", 1) in (-1, 1)
    arguments = (handle, given["source"], given["result"], plan["work"], given.get("k") == 1)
    objects[plan["stream"]].enqueue(Launch(_TRANSFORM, arguments))


for _name, _type in {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}.items():
    _parameters = "plan source result" + " k" * (_name[0] == _name[2])
    _define(_fft, f"cufftExec{_name}", _parameters, lambda given, type=_type: _execute(type, given))
