"""Every library routine on every device, as thunks. Results are judged by the equations that define them."""

import importlib.util
import itertools
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from devices.cuda.programs import Rig

from braze.errors import InvalidProgramError
from braze.ir.linalg import Fft, Linalg
from braze.ir.types import C64, C128, F32, F64, I32, U8, TensorType
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk, WhileThunk

DTYPES = pytest.mark.parametrize("dtype", [F32, F64, C64, C128], ids=str)


@pytest.fixture
def rig(device):
    rig = Rig(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Braze rebuilds")
        yield rig
    rig.close()


def noise(rig, shape, dtype):
    real, imag = rig.random.standard_normal((2, *shape))
    return (real + 1j * imag if dtype.kind == "c" else real).astype(dtype)


def load(rig, parameters, results, thunks_for, arena_bytes=0):
    """`thunks_for` gets a slice for each parameter and result."""
    slices = [Slice(index, 0, type.nbytes) for index, type in enumerate([*parameters, *results])]
    thunks = tuple(thunks_for(*slices))
    return rig.device.load(
        Executable("routines", rig.target, (*parameters,), (*results,), thunks, (), b"", arena_bytes)
    )


def launch(rig, program, arrays):
    """At new addresses, with results that start as garbage."""
    executable, addresses = program.executable, rig.addresses(program.executable)
    arrays = [np.ascontiguousarray(array) for array in arrays]
    for address, array in zip(addresses, [*arrays, *(rig.noise(type.nbytes) for type in executable.results)]):
        rig.write(address, array)
    rig.launch(program, addresses)
    types = executable.parameters + executable.results
    found = [rig.read(at, type.nbytes).view(type.dtype).reshape(type.shape) for at, type in zip(addresses, types)]
    assert all(a.tobytes() == b.tobytes() for a, b in zip(arrays, found)), "an operand has changed"
    return found[len(arrays) :]


def run(rig, call, *arrays):
    def thunks(*slices):
        return [LibraryThunk(call, slices[: len(arrays)], slices[len(arrays) :])]

    return launch(rig, load(rig, call.operands.values(), call.results.values(), thunks), arrays)


def solve(rig, call, *matrices):
    """Operands and results are row-major here, and a vector is a column."""
    results = dict(zip(call.results, run(rig, call, *(each.mT for each in matrices))))
    return {name: array.mT for name, array in results.items()}


def assert_close(call, got, wanted):
    error = np.abs(got - wanted).max() / max(1, np.abs(wanted).max())
    assert error <= 1000 * np.finfo(call.dtype).eps, f"{call} is off by {error}"


def adjoint(a):
    return a.mT.conj()


def hermitian(a, triangle):
    strict = np.tril(a, -1) if triangle == "L" else np.triu(a, 1)
    return strict + adjoint(strict) + a.real * np.eye(a.shape[-1])


def reflections(packed, tau, shift=0):
    """The product of the reflectors below a diagonal, which `shift` moves down."""
    rows = np.arange(packed.shape[-2])[:, None]
    q = np.eye(rows.size)
    for k in range(tau.shape[-2] - shift):
        v = np.where(rows > k + shift, packed[..., k : k + 1], rows == k + shift)
        q = q - (q @ v) * tau[..., k : k + 1, :] @ adjoint(v)
    return q + np.zeros((*packed.shape[:-2], 1, 1))


def cases(rig, routine, dtype, shapes, modes=("",), reflectors=0):
    """A shape is (members, rows, columns). Yields each call with a matrix of that shape."""
    for (count, rows, columns), mode in itertools.product(shapes, modes):
        yield (
            Linalg(routine, dtype, (count,), rows, columns, mode, reflectors),
            noise(rig, (count, rows, columns), dtype),
        )


# One matrix, a batch for the batched routines, and a batch of matrices too large for those.
SQUARE = [(1, 20, 20), (5, 9, 9), (2, 260, 260)]
SMALL = [(1, 1, 1), (1, 20, 20), (3, 9, 9)]
OBLONG = [(1, 23, 7), (3, 7, 23), (3, 23, 7)]


@DTYPES
def test_potrf(rig, dtype):
    for call, a in cases(rig, "potrf", dtype, SQUARE):
        a = a @ adjoint(a) / call.rows + np.eye(call.rows, dtype=dtype)
        a[1:2, -2, -2] = -1
        found = solve(rig, call, np.tril(a))
        failed = np.arange(call.count) == 1
        assert np.array_equal(found["info"].ravel() != 0, failed), call
        factor = np.tril(found["a"][~failed])
        assert_close(call, factor @ adjoint(factor), a[~failed])


@DTYPES
def test_trsm(rig, dtype):
    modes = ["".join(letters) for letters in itertools.product("LR", "LU", "NTC", "NU")]
    large = cases(rig, "trsm", dtype, [(2, 260, 3)], ["LLNN"])
    for call, b in itertools.chain(cases(rig, "trsm", dtype, [(1, 20, 7), (3, 5, 9)], modes), large):
        (side, triangle, operation, diagonal), n = call.modes, call.order
        a = noise(rig, (call.count, n, n), dtype) / n + 3 * np.eye(n, dtype=dtype)
        x = solve(rig, call, a, b)["b"]
        a = np.tril(a) if triangle == "L" else np.triu(a)
        a = np.where(np.eye(n), 1, a) if diagonal == "U" else a
        a = {"N": a, "T": a.mT, "C": adjoint(a)}[operation]
        assert_close(call, a @ x if side == "L" else x @ a, b)


@DTYPES
def test_getrf(rig, dtype):
    for call, a in cases(rig, "getrf", dtype, SQUARE + OBLONG):
        a[1:2, :, 2] = 0  # a singular matrix is factorised all the same
        found, k = solve(rig, call, a), min(call.rows, call.columns)
        for member, pivots in zip(a, found["pivots"]):
            for row, other in enumerate(pivots[:, 0] - 1):
                member[[row, other]] = member[[other, row]]
        lower = np.tril(found["a"][..., :k], -1) + np.eye(call.rows, k)
        assert_close(call, lower @ np.triu(found["a"][..., :k, :]), a)


@DTYPES
def test_geqrf_and_geqp3(rig, dtype):
    for call, a in cases(rig, "geqrf", dtype, [*SMALL, *OBLONG, (2, 260, 4)]):
        found = solve(rig, call, a)
        assert_close(call, reflections(found["a"], found["tau"]) @ np.triu(found["a"]), a)
    for call, a in cases(rig, "geqp3", dtype, OBLONG):
        fixed = np.zeros((call.count, call.columns, 1), I32)
        fixed[:, 3] = 1
        found = solve(rig, call, a, fixed)
        assert (found["pivots"][:, 0] == 4).all(), call
        moved = np.take_along_axis(a, found["pivots"].mT - 1, -1)
        assert_close(call, reflections(found["a"], found["tau"]) @ np.triu(found["a"]), moved)


@DTYPES
@pytest.mark.parametrize(
    ("indices", "starts", "is_solvable"),
    [
        ([0, 2, 1, 0, 2], [0, 2, 3, 5], True),
        ([2, 0, 1, 2, 2], [0, 2, 3, 5], True),  # out of order, and repeated
        ([0, 1, 2, 9, 9], [0, 1, 2, 3], True),  # with unused entries
        ([0, 1, 0, 1, 2], [0, 2, 2, 5], False),
        ([0, 3, 1, 0, 2], [0, 2, 3, 5], False),
        ([0, 2, 1, 0, 2], [0, 900, 3, 0], False),
    ],
)
def test_csrlsvqr(rig, dtype, indices, starts, is_solvable):
    call, a, b = Linalg("csrlsvqr", dtype, (), 3, 5, "1"), noise(rig, (5, 1), dtype), noise(rig, (3, 1), dtype)
    found = solve(rig, call, a, np.int32([indices]).T, np.int32([starts]).T, b)
    assert found["info"].any() != is_solvable
    if is_solvable:
        assert_close(call, scipy.sparse.csr_array((a[:, 0], indices, starts), (3, 3)) @ found["x"], b)


def some_reflectors(rig, call, rows, columns):
    packed, tau = zip(*(scipy.linalg.qr(a, mode="raw")[0] for a in noise(rig, (call.count, rows, columns), call.dtype)))
    return np.array(packed), np.array(tau)[:, : call.reflectors, None]


@DTYPES
def test_orgqr_and_ormqr(rig, dtype):
    for call, _ in cases(rig, "orgqr", dtype, [(1, 20, 20), (3, 23, 7)], reflectors=5):
        a, tau = some_reflectors(rig, call, call.rows, call.columns)
        assert_close(call, solve(rig, call, a, tau)["a"], reflections(a, tau)[..., : call.columns])
    modes = [side + operation for side in "LR" for operation in ("NC" if dtype.kind == "c" else "NT")]
    for call, b in cases(rig, "ormqr", dtype, OBLONG[:2], modes, reflectors=5):
        a, tau = some_reflectors(rig, call, call.order, call.reflectors)
        q = reflections(a, tau) if call.modes[1] == "N" else adjoint(reflections(a, tau))
        assert_close(call, solve(rig, call, a, b, tau)["b"], q @ b if call.modes[0] == "L" else b @ q)


@DTYPES
def test_syevd(rig, dtype):
    for call, a in cases(rig, "syevd", dtype, [*SMALL, (3, 35, 35)], "LU"):
        whole = hermitian(a, call.modes).astype(dtype)
        found = solve(rig, call, np.tril(whole) if call.modes == "L" else np.triu(whole))
        assert not found["info"].any(), call
        assert_close(call, found["w"][..., 0], np.linalg.eigvalsh(whole))
        assert_close(call, found["a"] * found["w"].mT @ adjoint(found["a"]), whole)


def test_syevd_of_more_matrices_than_one_call_takes(rig, monkeypatch):
    monkeypatch.setattr("braze.devices.cuda.libraries.cusolver._MOST_EIGENPROBLEMS", 2)
    for call, a in cases(rig, "syevd", F32, [(5, 33, 33)], "L"):
        assert_close(call, solve(rig, call, a)["w"][..., 0], np.linalg.eigvalsh(a))


@DTYPES
def test_sytrd_and_gehrd(rig, dtype):
    for call, a in cases(rig, "sytrd", dtype, SMALL, "LU"):
        whole = hermitian(a, call.modes).astype(dtype)
        found = solve(rig, call, whole)
        values = [scipy.linalg.eigvalsh_tridiagonal(d[:, 0], e[:-1, 0]) for d, e in zip(found["d"], found["e"])]
        assert_close(call, np.array(values), np.linalg.eigvalsh(whole))
        if call.modes == "L":
            q = reflections(found["a"], found["tau"], shift=1)
            assert_close(call, (adjoint(q) @ whole @ q).diagonal(0, -2, -1), found["d"][..., 0])
    for call, a in cases(rig, "gehrd", dtype, SMALL):
        found = solve(rig, call, a)
        q = reflections(found["a"], found["tau"], shift=1)
        assert_close(call, q @ np.triu(found["a"], -1) @ adjoint(q), a)


@DTYPES
def test_gesvd(rig, dtype):
    shapes = [(1, 1, 1), (1, 23, 7), (3, 9, 9), (3, 12, 5), (2, 35, 6)]
    for call, a in cases(rig, "gesvd", dtype, shapes, [job + method for job in "ASN" for method in "DQ"]):
        found = solve(rig, call, a)
        assert not found["info"].any(), call
        assert_close(call, found["s"][..., 0], np.linalg.svdvals(a))
        if call.modes[0] != "N":
            u, v = found["u"], found["v"]
            assert_close(call, u[..., : call.columns] * found["s"].mT @ adjoint(v), a)
            assert_close(call, adjoint(u) @ u, np.eye(u.shape[-1]))


@DTYPES
def test_geev_and_gees(rig, dtype):
    for call, a in cases(rig, "geev", dtype, SMALL, ["NN", "NV", "VN", "VV"]):
        found = solve(rig, call, a)
        assert_close(call, found["w"].sum((1, 2)), np.trace(a, 0, 1, 2))
        for side, matrix, values in ("right", a, found["w"]), ("left", adjoint(a), found["w"].conj()):
            if side in found:
                assert_close(call, matrix @ found[side], found[side] * values.mT)
                assert_close(call, np.linalg.norm(found[side], axis=-2), 1)
    for call, a in cases(rig, "gees", dtype, SMALL, "NV"):
        found = solve(rig, call, a)
        assert not np.tril(found["a"], -2).any(), call
        assert_close(call, np.linalg.norm(found["a"]), np.linalg.norm(a))
        if "z" in found:
            assert_close(call, found["z"] @ found["a"] @ adjoint(found["z"]), a)


@pytest.mark.parametrize("dtype", [C64, C128], ids=str)
@pytest.mark.parametrize("kind", ["FFT", "IFFT", "RFFT", "IRFFT"])
def test_fft(rig, kind, dtype):
    for batch, lengths in ((), (1,)), ((3,), (131,)), ((2, 2), (8, 6)), ((), (4, 1, 5)):
        call = Fft(kind, dtype, batch, lengths, spoils_input=kind == "IRFFT")
        axes, source = range(-len(lengths), 0), call.operands["x"]
        x = noise(rig, source.shape, source.dtype)
        if kind == "IRFFT":
            x = np.fft.rfftn(noise(rig, (*batch, *lengths), F64), axes=axes).astype(dtype)
        wanted = getattr(np.fft, f"{kind.lower()}n")(x, lengths, axes, "forward" if kind[0] == "I" else "backward")
        assert_close(call, run(rig, call, x)[0], wanted)


def there_and_back(x, spare):
    """Multiplies x, of 64 real numbers, by 64."""
    half, copy, whole = (Slice(spare.allocation, spare.offset + 1024 * index, 33 * 8) for index in range(3))
    return [
        LibraryThunk(Fft("RFFT", C64, (), (64,)), (x,), (half,)),
        CopyThunk(half, whole),
        LibraryThunk(Fft("IRFFT", C64, (), (64,), spoils_input=True), (whole,), (x, copy)),
    ]


def factorise(routine):
    def thunks(x, spare):
        """Replaces x, an 8x8 matrix, by its packed factors."""
        call = Linalg(routine, F32, (), 8, 8)
        results = [
            Slice(spare.allocation, spare.offset + 256 * i, t.nbytes) for i, t in enumerate(call.results.values())
        ]
        return [LibraryThunk(call, (x,), (*results,)), CopyThunk(results[0], x)]

    return thunks


@pytest.mark.parametrize(
    "body", [there_and_back, factorise("geqrf"), factorise("gehrd")], ids=["captured", "direct", "on host"]
)
def test_calls_in_loops_and_branches_at_changing_addresses(rig, body):
    matrix, spare = TensorType((8, 8), F32), Slice(4, 1024, 3072)
    queue, shifted, predicate = Slice(4, 0, 8), Slice(4, 256, 7), Slice(4, 512, 1)

    def nested(source, flags, x):
        """Two trips, each with a trip for every leading flag, then a branch on the last four bytes of the flags."""
        once = tuple(body(x, spare))
        advance = CopyThunk(Slice(4, 1, 7), shifted), CopyThunk(shifted, Slice(4, 0, 7))
        loop = WhileThunk((CopyThunk(Slice(4, 0, 1), predicate),), predicate, once + advance)
        branch = CaseThunk(Slice(1, 4, 4), ((), once, once * 2))
        return CopyThunk(source, x), RepeatThunk(2, (CopyThunk(flags, queue), loop)), branch

    program = load(rig, [matrix, TensorType((8,), U8)], [matrix], nested, 4096)
    single = load(rig, [matrix, matrix], [matrix], lambda a, _, x: [CopyThunk(a, x), *body(x, spare)], 4096)
    for trips, index in (2, 0), (0, 1), (1, -1), (3, 2):
        flags = np.frombuffer(bytes([7] * trips).ljust(4, b"\0") + np.int32(index).tobytes(), U8)
        wanted = start = noise(rig, (8, 8), F32)
        for _ in range(2 * trips + index % 3):
            (wanted,) = launch(rig, single, [wanted, wanted])
        np.testing.assert_array_equal(launch(rig, program, [start, flags])[0], wanted, f"{trips} trips, branch {index}")


def test_a_slice_of_the_wrong_size_is_refused(rig):
    call = Fft("FFT", C64, (), (8,))
    types = [TensorType((7,), C64)], [TensorType((8,), C64)]
    with pytest.raises(InvalidProgramError, match=r"needs aligned slices of \[64\] bytes"):
        load(rig, *types, lambda x, y: [LibraryThunk(call, (x,), (y,))])


@pytest.mark.skipif(not importlib.util.find_spec("nvmath"), reason="needs cuda-bindings and nvmath")
def test_the_gpu_cases_on_mocks():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "mocks.plugin",
        "-p",
        "no:cacheprovider",
        "-k",
        "cuda and not mocks",
        __file__,
    ]
    done = subprocess.run(
        command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-20_000:] + done.stderr
