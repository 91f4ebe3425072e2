"""JAX's linear algebra and Fourier transforms, compiled and run, against its CPU backend."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import lowered, program, run, sample
from jax import lax
from jax.scipy import linalg as scipy_linalg

from braze.compiler import compile_source
from braze.devices import open_device
from braze.errors import InvalidProgramError, UnsupportedError
from braze.frontend import read_module
from braze.ir.evaluate import evaluate
from braze.ir.linalg import Fft
from braze.ir.types import C64, C128, F32, F64
from braze.ir.verify import verify
from braze.jax_compat.linalg import register_linalg
from braze.passes.library import LibraryOp
from braze.passes.linear_algebra import elimination, fourier, substitution, tridiagonal
from braze.passes.linear_algebra.fourier import TransformLines
from braze.passes.linear_algebra.routines import lower_routines
from braze.runtime.call import call
from braze.runtime.executable.thunks import sequences
from braze.runtime.target import SIMULATED_H100


@pytest.fixture(scope="module", autouse=True)
def lowerings():
    jax.devices()  # finds the plugins, which makes the platform known
    register_linalg("braze")


def assert_matches(results, function, *arguments):
    with jax.enable_x64():
        expected = [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*arguments))]
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"result {index}"
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        tolerance = 500 * np.finfo(got.dtype).eps * scale if got.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=f"result {index}")


def check(device, function, *arguments):
    executable = compile_source(lowered(function, *arguments), device.target)
    assert_matches(call(device.load(executable), device, arguments), function, *arguments)


def check_evaluated(function, *arguments):
    assert_matches(run(lowered(function, *arguments), *arguments), function, *arguments)


def library_calls(graph):
    inner = [found for node in graph.nodes for each in node.op.graphs for found in library_calls(each)]
    return [node.op.call for node in graph.nodes if isinstance(node.op, LibraryOp)] + inner


def generated(function, *arguments):
    """The results of the generated algorithms alone, in NumPy."""
    module = read_module(lowered(function, *arguments))
    graph = lower_routines(module.graph, SIMULATED_H100)
    verify(graph)
    assert not library_calls(graph)
    arrays = [np.stack([each.real, each.imag], -1) if each.dtype.kind == "c" else each for each in arguments]
    results = zip(evaluate(graph, arrays), module.results)
    return [np.ascontiguousarray(array).view(type.dtype).reshape(type.shape) for array, type in results]


def check_generated(function, *arguments):
    assert_matches(generated(function, *arguments), function, *arguments)


def adjoint(a):
    return a.mT.conj()


def definite(shape, dtype):
    a = sample(shape, dtype)
    return a @ adjoint(a) / shape[-1] + np.eye(shape[-1], dtype=dtype)


def all_solves(a, b):
    flags = [
        (left, lower, bool(operation), operation == 2) for left in (0, 1) for lower in (0, 1) for operation in range(3)
    ]
    return [
        lax.linalg.triangular_solve(
            a,
            b if left else b.mT,
            left_side=bool(left),
            lower=bool(lower),
            transpose_a=transposes,
            conjugate_a=conjugates,
            unit_diagonal=index % 5 == 0,
        )
        for index, (left, lower, transposes, conjugates) in enumerate(flags)
    ]


def reflections(a):
    packed, tau = jnp.linalg.qr(a, mode="raw")
    sides = [(left, transpose) for left in (True, False) for transpose in (True, False)]
    products = [lax.linalg.ormqr(packed.mT, tau, a if left else a.mT, left=left, transpose=t) for left, t in sides]
    return packed, tau, jnp.linalg.qr(a, mode="complete"), products


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
@pytest.mark.parametrize("n", [1, 4, 7])
def test_small_square_matrices(n, dtype):
    a, b = definite((2, 3, n, n), dtype), sample((2, 3, n, 2), dtype)
    check_generated(lambda a, b: (jnp.linalg.cholesky(a), all_solves(a, b)), a, b)


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
def test_cholesky_of_a_batch_that_fills_the_device(device, dtype, monkeypatch):
    monkeypatch.setattr(elimination, "_FILLS_THE_DEVICE", 0)
    a = definite((5, 11, 11), dtype)
    a[1, 10, 10], a[2, 4, 4], a[3, 0, 7] = -1, -1, np.nan
    check(device, partial(jnp.linalg.cholesky, symmetrize_input=False), a)


def test_host_rotates_a_large_batch_of_tiny_matrices():
    def values(a):
        return jnp.linalg.svd(a, compute_uv=False), jnp.linalg.eigvalsh(a)

    a, host = definite((256, 3, 3), F32), open_device("host")
    assert not library_calls(lower_routines(read_module(lowered(values, a)).graph, host.target))
    check(host, values, a)


def test_transforms_without_scipys_extension(monkeypatch):
    monkeypatch.setattr("braze.ir.lapack._fft_module", lambda: None)
    check_evaluated(lambda x: (y := jnp.fft.rfft2(x), jnp.fft.irfft2(y), jnp.fft.ifft(y)), sample((2, 6, 10), F32))


def test_cholesky_of_a_large_batch_allows_an_infinite_variance(monkeypatch):
    monkeypatch.setattr(elimination, "_FILLS_THE_DEVICE", 0)
    a = definite((2, 7, 7), F32)
    a[0, 3, 3] = np.inf
    check_generated(jnp.linalg.cholesky, a)


@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
def test_many_right_hand_sides(dtype):
    check_generated(all_solves, definite((2, 6, 6), dtype), sample((2, 6, 4099), dtype))


@pytest.mark.parametrize(("n", "sides", "dtype"), [(19, 300, F32), (48, 17, F64)], ids=str)
def test_solves_of_medium_order_take_a_kernel_each(gpu, n, sides, dtype, monkeypatch):
    """The reference is the evaluator, since XLA:CPU deadlocks on two cores when it runs large solves side by side."""
    monkeypatch.setattr(substitution, "_PLENTY", 600)
    arguments = definite((2, n, n), dtype), sample((2, n, sides), dtype)
    arguments[0][1, 3, 18] = np.nan
    source = lowered(all_solves, *arguments)
    assert not library_calls(lower_routines(read_module(source).graph, gpu.target))
    for got, wanted in zip(run(source, *arguments, device=gpu), run(source, *arguments), strict=True):
        np.testing.assert_allclose(got, wanted, atol=100 * np.finfo(dtype).eps)


def test_many_right_hand_sides_take_one_kernel(device):
    solve, arguments = partial(scipy_linalg.solve_triangular, lower=True), (definite((9, 9), F32), sample((9, 8193)))
    check(device, solve, *arguments)
    assert len(compile_source(lowered(solve, *arguments), device.target).thunks) == 1


@pytest.mark.parametrize("dtype", [F64, C64], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 3), (2, 9, 6), (6, 9)], ids=str)
def test_small_factorisations(shape, dtype):
    check_generated(lambda a: (lax.linalg.lu(a), reflections(a)), sample(shape, dtype))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_small_factorisations_keep_their_squares_in_range(scale):
    check_generated(lambda a: (lax.linalg.lu(a), jnp.linalg.qr(a)), sample((6, 6), C64) * np.float32(scale))


@pytest.mark.parametrize("n", [3, 7])
def test_small_singular_matrices(n):
    a = np.stack([np.zeros((n, n), F32), np.ones((n, n), F32), np.eye(n, dtype=F32)[::-1], np.triu(sample((n, n)))])
    check_generated(lambda a: (lax.linalg.lu(a), jnp.linalg.qr(a[::2]), jnp.linalg.qr(a[3])), a)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 17, 17), F32), ((2, 45, 22), F64), ((2, 20, 37), F32), ((130, 70), F32)], ids=str
)
def test_medium_factorisations_keep_their_matrix_in_registers(gpu, shape, dtype):
    def factors(a, square):
        return lax.linalg.lu(a), reflections(a), jnp.linalg.cholesky(square)

    arguments = sample(shape, dtype), definite((*shape[:-2], shape[-1], shape[-1]), dtype)
    assert not library_calls(lower_routines(read_module(lowered(factors, *arguments)).graph, gpu.target))
    check(gpu, factors, *arguments)


def test_medium_matrices_that_are_singular_or_badly_scaled(gpu):
    n = 19
    a = np.stack([np.zeros((n, n), F32), np.eye(n, dtype=F32)[::-1], np.triu(sample((n, n))), np.ones((n, n), F32)])
    check(gpu, lambda a: (lax.linalg.lu(a), jnp.linalg.qr(a[:3], mode="raw")), a)
    for scale in np.float32([1e-30, 1e30]):
        check(gpu, lambda a: (lax.linalg.lu(a), jnp.linalg.qr(a, mode="raw")), sample((n, n)) * scale)


def test_a_batch_of_tall_matrices_calls_no_library():
    check_generated(lambda a: (jnp.linalg.qr(a), jnp.linalg.lstsq(a[0], a[1])[0]), sample((3, 261, 5), F64))


def awkward_matrices(rows, columns, dtype):
    a, eye = sample((rows, columns), dtype), np.eye(rows, columns)
    deficient = np.zeros_like(a), np.ones_like(a), np.eye(rows, columns, 1), a[:, :1] @ a[:1]
    scaled = a * 1e36, a * 1e-36, a * np.logspace(0, -25, columns)
    return np.stack([a, eye, np.roll(eye, 1, 0), np.linalg.qr(a)[0], *deficient, *scaled]).astype(dtype)


def assert_factors(a, left, values, right):
    """That they are orthogonal and give `a` back, to within LAPACK's error."""
    a, left, right = (each.astype(C128) for each in (a, left, right))
    tolerance = 4 * a.shape[-2] * np.finfo(values.dtype).eps
    for vectors in left, right:
        assert abs(adjoint(vectors) @ vectors - np.eye(vectors.shape[-1])).max() <= tolerance
    residual = left[..., : a.shape[-1]] * values[:, None] @ right - a
    assert (abs(residual).max((1, 2)) <= tolerance * abs(values).max(1)).all()


@pytest.mark.parametrize(("rows", "columns", "dtype"), [(3, 3, F32), (8, 6, C64), (16, 16, F64)], ids=str)
def test_jacobi_on_deficient_and_badly_scaled_matrices(rows, columns, dtype):
    a = awkward_matrices(rows, columns, dtype)
    u, s, vh = generated(jnp.linalg.svd, a)
    assert_factors(a, u, s, vh)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    hermitian = a[:, :columns] + adjoint(a[:, :columns])
    w, v = generated(jnp.linalg.eigh, hermitian)
    assert_factors(hermitian, v, w, adjoint(v))
    assert (np.diff(w) >= 0).all()


def clustered_matrices(n):
    """Symmetric ones with equal or nearly equal eigenvalues."""
    q, beside = np.linalg.qr(sample((n, n), F64))[0], np.eye(n, k=1) + np.eye(n, k=-1)
    spectra = np.ones(n), np.arange(n) % 3, np.logspace(0, -20, n)
    wilkinson = np.diag(abs(np.arange(n) - n // 2)) + beside
    return np.stack([*(q * each @ q.T for each in spectra), wilkinson, np.eye(n) + 1e-9 * beside]).astype(F32)


@pytest.mark.parametrize("n", [17, 40, 131])
def test_eigenvectors_of_medium_matrices_call_no_library(gpu, n, monkeypatch):
    a = np.concatenate([clustered_matrices(n), awkward_matrices(n, n, F32)])
    if gpu.target.device == "sim" and n > 40:  # which is slow at running many threads
        monkeypatch.setattr(tridiagonal, "_PROBES_IN_ALL", 1)
        a = a[:2]
    a = a + a.mT
    assert not library_calls(lower_routines(read_module(lowered(jnp.linalg.eigh, a)).graph, gpu.target))
    w, v = run(lowered(jnp.linalg.eigh, a), a, device=gpu)
    assert_factors(a, v, w, v.mT)
    assert (np.diff(w) >= 0).all()


def test_the_eigenvalues_of_a_diagonal_matrix_are_exact(gpu):
    diagonal = np.float32([0] * 7 + [1e-6, 0.3] + [1] * 11)
    w, v = run(lowered(jnp.linalg.eigh, np.diag(diagonal)), np.diag(diagonal), device=gpu)
    np.testing.assert_array_equal(w, diagonal)
    np.testing.assert_array_equal(v, np.eye(20))


@pytest.mark.parametrize("n", [3, 7, 20])
def test_only_the_matrices_that_are_not_definite_become_nan(device, n):
    a = definite((4, n, n), F32)
    a[1, 0, 0], a[2, -1, :], a[2, :, -1] = -1, 0, 0
    check(device, jnp.linalg.cholesky, a)


@pytest.mark.parametrize(("n", "dtype"), [(3, C64), (6, F64), (18, F32), (18, C128)], ids=str)
def test_solves(device, n, dtype):
    def solves(a, b):
        factor = scipy_linalg.cho_factor(a @ adjoint(a) + n * jnp.eye(n, dtype=dtype))
        return scipy_linalg.cho_solve(factor, b), lax.linalg.lu(a), jnp.linalg.qr(a)

    check(device, solves, sample((2, n, n), dtype), sample((2, n, 3), dtype))


def decompositions(a):
    """Only what does not depend on the phases or the order that a library chooses."""
    square = a[..., : min(a.shape[-2:]), : min(a.shape[-2:])]
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    w, v = jnp.linalg.eigh(square, UPLO="U", symmetrize_input=False)
    values, vectors = jnp.linalg.eig(square)
    return s, u @ vh, w, v * jnp.tanh(w)[..., None, :] @ adjoint(v), abs(values).max(-1), abs(vectors).sum((-2, -1))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 7, 5), F64), ((5, 7), C64)], ids=str)
def test_decompositions(device, shape, dtype):
    check(device, decompositions, sample(shape, dtype))


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
def test_routines_that_agree_with_lapack_element_for_element(dtype):
    def routines(a):
        reduced = lax.linalg.hessenberg(a), lax.linalg.tridiagonal(a), lax.linalg.tridiagonal(a, lower=False)
        t, z = lax.linalg.schur(a)
        schur = abs(t), abs(z), z @ t @ adjoint(z)  # the phases depend on rounding
        return reduced, schur, lax.linalg.eig(a), lax.linalg.qr(a[..., :4], pivoting=True), reflections(a)

    check_evaluated(routines, sample((2, 6, 6), dtype))


def test_matrices_that_are_not_finite_give_nan(device):
    def routines(a):
        return jnp.linalg.eigh(a), jnp.linalg.svd(a), jnp.linalg.eig(a), lax.linalg.schur(a)

    a = sample((3, 5, 5))
    a[0, 2, 1], a[2, 3, 3] = np.nan, np.inf
    for result in call(device.load(compile_source(lowered(routines, a), device.target)), device, [a]):
        assert np.isnan(result[::2]).all() and np.isfinite(result[1]).all()


def test_subsets_of_the_spectrum():
    a = definite((6, 6), F64)
    source = lowered(
        lambda a: (
            lax.linalg.eigh(a, subset_by_index=(1, 3)),
            lax.linalg.svd(a, full_matrices=False, subset_by_index=(2, 5)),
        ),
        a,
    )
    v, w, u, s, vh = run(source, a)
    np.testing.assert_allclose(w, np.linalg.eigvalsh(a)[1:3])
    np.testing.assert_allclose(s, np.linalg.svdvals(a)[2:5])
    np.testing.assert_allclose(np.hstack([a @ v, a @ vh.T]), np.hstack([v * w, u * s]), atol=1e-12)


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (2, 0, 3), (0, 3, 3)], ids=str)
def test_empty_matrices(shape):
    check_evaluated(
        lambda a: (jnp.linalg.svd(a), lax.linalg.lu(a)[2], jnp.linalg.qr(a, mode="complete")), sample(shape)
    )


def test_pivots_out_of_range_exchange_nothing():
    pivots, host = np.array([2, 9, -1, 5, 4, 6], np.int32), open_device("host")
    source = lowered(partial(lax.linalg.lu_pivots_to_permutation, permutation_size=7), pivots)
    for (order,) in run(source, pivots), call(host.load(compile_source(source, host.target)), host, [pivots]):
        assert order.tolist() == [2, 1, 0, 5, 4, 6, 3]


@pytest.mark.parametrize("perturb", [False, True])
def test_tridiagonal_solve_pivots(device, perturb):
    lower, diagonal, upper = sample((3, 2, 9), C128)
    diagonal[:, ::2] = [0, 0, 0, 0, 1]
    check(
        device,
        partial(lax.linalg.tridiagonal_solve, perturb_singular=perturb),
        lower,
        diagonal,
        upper,
        sample((2, 9, 3), C128),
    )


def test_a_long_tridiagonal_system_is_solved_in_parallel(device):
    lower, diagonal, upper = sample((3, 2, 1025), C128)
    diagonal[:, 1::2], lower[:, 0], upper[:, -1] = 0, np.nan, np.nan
    diagonal[1, 500] = lower[1, 501] = upper[1, 499] = 0
    sides = sample((2, 1025, 2), C128)
    executable = compile_source(lowered(lax.linalg.tridiagonal_solve, lower, diagonal, upper, sides), device.target)
    ((x, singular),) = call(device.load(executable), device, [lower, diagonal, upper, sides])
    matrix = np.diag(lower[0, 1:], -1) + np.diag(diagonal[0]) + np.diag(upper[0, :-1], 1)
    assert abs(matrix @ x - sides[0]).max() < 1e-14 * abs(matrix).max() * abs(x).max() and np.isnan(singular).all()


def test_a_singular_tridiagonal_system():
    arguments = *np.array([[0, 1], [1, 3], [3, 0]], F32), np.array([[1], [4]], F32)
    plain, perturbed = (partial(lax.linalg.tridiagonal_solve, perturb_singular=flag) for flag in (False, True))
    assert np.isnan(run(lowered(plain, *arguments), *arguments)).all()
    (x,) = run(lowered(perturbed, *arguments), *arguments)
    assert np.isfinite(x).all() and abs(x).min() > 1e6


def test_cholesky_update():
    check_evaluated(lax.linalg.cholesky_update, np.linalg.cholesky(definite((5, 5), F64)).T, sample((5,), F64))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_fourier_transforms(device, dtype):
    def transforms(x, z):
        # z is no spectrum of a real signal, so an inverse real transform must ignore part of it.
        inverses = jnp.fft.irfft(z), jnp.fft.irfft2(z, (5, 7)), jnp.fft.irfft2(z, (17, 6)), jnp.fft.irfftn(z)
        return jnp.fft.rfft2(x), jnp.fft.fftn(z), jnp.fft.ifft(z, axis=1), inverses

    check(device, transforms, sample((3, 4, 6), dtype), sample((2, 5, 4), np.result_type(dtype, C64)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("fft", (3, 384), C64),
        ("ifft", (3, 143), C128),
        ("rfft2", (70, 45), F32),
        ("irfft2", (2, 64, 11), C64),
        ("rfft2", (2, 6, 66), F32),
        ("irfft2", (2, 6, 35), C64),
        ("fft", (2, 8192), C64),
    ],
    ids=str,
)
def test_a_transform_takes_a_kernel_for_each_axis_with_its_operand(gpu, name, shape, dtype):
    def transform(x):
        return getattr(jnp.fft, name)(x * x)

    x = sample(shape, dtype)
    check(gpu, transform, x)
    assert len(compile_source(lowered(transform, x), gpu.target).thunks) == 1 + name.endswith("2")


def test_an_operand_of_several_arrays_is_stored_for_the_pass_along_columns(gpu, monkeypatch):
    monkeypatch.setattr(fourier, "_FEWEST_STORED_BYTES", 0)
    arguments = [sample((4, 6, 33), C64, seed) for seed in range(3)]
    check(gpu, lambda a, b, c: (jnp.fft.irfft2(a * b + c), jnp.fft.rfftn(jnp.fft.irfftn(a * b - c))), *arguments)


def test_independent_transforms_share_their_launches(gpu):
    def products(z):
        first = jnp.fft.irfft2(z * 2)
        return first * jnp.fft.irfft2(z * z), jnp.fft.rfft2(first), jnp.fft.irfft2(z + 1)

    z = sample((3, 12, 9), C64)
    check(gpu, products, z)
    graph = lower_routines(read_module(lowered(products, z)).graph, gpu.target)
    assert [len(node.results) for node in graph.nodes if isinstance(node.op, TransformLines)] == [3, 3, 1, 1]


def test_an_inverse_real_transform_in_the_library_gets_a_hermitian_copy():
    z = sample((3, 17, 4), C128)
    graph = lower_routines(read_module(lowered(jnp.fft.irfftn, z)).graph, SIMULATED_H100)
    (node,) = (node for node in graph.nodes if isinstance(node.op, LibraryOp))
    assert node.op.call == Fft("IRFFT", C128, (), (3, 17, 6), spoils_input=True)
    (given,) = evaluate(type(graph)(graph.parameters, node.operands), [np.stack([z.real, z.imag], -1)])
    np.testing.assert_allclose(given.view(C128)[..., 0], np.fft.rfftn(np.fft.irfftn(z), norm="forward"), atol=1e-12)


@pytest.mark.parametrize(("order", "dtype"), [(20, F32), (32, F64), (17, C64)])
def test_a_loop_of_medium_factorisations_is_one_kernel(gpu, order, dtype):
    def iterate(a, x):
        def step(_, x):
            matrix = a + jnp.diag(abs(x)).astype(dtype)
            return scipy_linalg.cho_solve((jnp.linalg.cholesky(matrix), True), x) + jnp.linalg.solve(matrix, x + 1)

        return lax.fori_loop(0, 9, step, x)

    arguments = definite((order, order), dtype), sample((order,), dtype)
    check(gpu, iterate, *arguments)
    thunks = compile_source(lowered(iterate, *arguments), gpu.target).thunks
    assert not any(map(sequences, thunks))


def test_library_calls_in_a_loop_and_a_branch_with_gradients(device):
    def loss(a, x):
        def step(x, index):
            matrix = a + jnp.diag(x**2)
            x = lax.cond(
                index % 2 == 0, lambda: scipy_linalg.cho_solve((jnp.linalg.cholesky(matrix), True), x), lambda: x
            )
            return jnp.fft.irfft(jnp.fft.rfft(x) * 1.5), None

        return jnp.sum(lax.scan(step, x, jnp.arange(3))[0] ** 2)

    check(device, jax.value_and_grad(loss, 1), definite((34, 34), F64), sample((34,), F64))


@pytest.mark.parametrize(
    ("operand", "result", "error"),
    [
        ("3x4xf32", "3x4xf32", InvalidProgramError),
        ("3xf32", "3xf32", InvalidProgramError),
        ("3x3xf32", "4x4xf32", InvalidProgramError),
        ("3x3xi32", "3x3xi32", UnsupportedError),
    ],
)
def test_malformed_custom_calls(operand, result, error):
    body = f"%r = stablehlo.custom_call @braze_schur(%a) : (tensor<{operand}>) -> tensor<{result}>"
    with pytest.raises(error, match=r"braze_schur|linear algebra"):
        read_module(program(f"%a: tensor<{operand}>", body, f"%r : tensor<{result}>"))
