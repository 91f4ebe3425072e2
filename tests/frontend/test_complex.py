"""Complex arithmetic, against NumPy in a wider type."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from imported_programs import check, lowered, program, run, sample
from jax import lax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = [1e-38, 1e-30, 1e-10, 1e-3, 0.3, 0.6, 0.8, 1, 1.7, 9, 25, 89, 1e10, 1e30, 3e38]


def grid(sizes, dtype=np.complex64):
    signed = [sign * size for size in sizes for sign in (1.0, -1.0)]
    return np.array([complex(*pair) for pair in itertools.product(signed, signed)], dtype)


def log1p(z):
    a, b = z.real, z.imag
    real = np.where(abs(z) < 0.5, np.log1p(2 * a + a * a + b * b) / 2, np.log(abs(1 + z)))
    return real + 1j * np.arctan2(b, 1 + a)


STANDARD = {name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "tanh")}
OTHERS = {
    "expm1": np.expm1,
    "log1p": log1p,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "sign": lambda z: z / abs(z),
    "square": np.square,
}


SPELLINGS = {
    "exp": "exponential",
    "sin": "sine",
    "cos": "cosine",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
}


def applied(name, z):
    """JAX expands some of these functions itself, so the program is written out."""
    operation = "chlo.square" if name == "square" else f"stablehlo.{SPELLINGS.get(name, name)}"
    part = f"f{4 * z.itemsize}"
    type = f"tensor<{z.size}xcomplex<{part}>>"
    result = f"tensor<{z.size}x{part}>" if name == "abs" else type
    body = f'%r = "{operation}"(%z) : ({type}) -> {result}'
    return run(program(f"%z: {type}", body, f"%r : {result}"), z)[0]


def assert_accurate(got, wanted):
    """Wherever the result is representable, to a few units in the last place of its magnitude."""
    fits = np.isfinite(wanted.astype(got.dtype))
    np.testing.assert_allclose(got[fits], wanted[fits], rtol=1e-6, atol=1e-43)


@pytest.mark.parametrize("name", STANDARD | OTHERS)
def test_accuracy_over_the_whole_range(name):
    z = grid(SIZES)
    assert_accurate(applied(name, z), (STANDARD | OTHERS)[name](z.astype(np.complex128)))


@pytest.mark.parametrize("name", STANDARD)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_special_values(name, dtype):
    z = grid([0.0, 2, np.inf, np.nan], dtype)
    got, wanted = applied(name, z), STANDARD[name](z)
    specified = np.isfinite(z)  # elsewhere C leaves some signs open
    for ours, theirs in ((got.real, wanted.real), (got.imag, wanted.imag)):
        np.testing.assert_allclose(abs(ours), abs(theirs), rtol=1e-6)
        np.testing.assert_array_equal(np.signbit(ours[specified]), np.signbit(theirs[specified]))


def test_expm1_without_an_angle_is_nan():
    z = np.complex64([complex(a, b) for a in (-np.inf, 0, np.inf) for b in (np.inf, np.nan)])
    assert np.isnan(applied("expm1", z).view(np.float32)).all()


def test_logarithms_keep_a_small_real_part():
    z = np.exp(1j * np.linspace(0.1, 3, 30)).astype(np.complex64)
    np.testing.assert_allclose(run(lowered(lax.log, z), z)[0].real, np.log(abs(z.astype(np.complex128))), rtol=1e-5)


def test_division_does_not_overflow():
    z, w = np.meshgrid(*[grid([1e-38, 1e-20, 1, 7, 1e20, 3e38])] * 2)
    assert_accurate(run(lowered(lax.div, z, w), z, w)[0], z.astype(np.complex128) / w)


def test_division_by_zero_and_infinity():
    z, w = np.complex64([[1 + 2j, 1 + 2j, complex(np.inf, np.inf)], [0, complex(np.inf, np.inf), 1]])
    assert run(lowered(lax.div, z, w), z, w)[0].tolist() == [complex(np.inf, np.inf), 0, complex(np.inf, np.inf)]


def test_powers_of_zero_and_one():
    z, w = np.complex64([[0, 0, 0, 1, np.nan, 1e30], [0, 2, 1 + 1j, np.nan, 0, 0.5]])
    np.testing.assert_allclose(run(lowered(lax.pow, z, w), z, w)[0], [1, 0, 0, 1, 1, 1e15], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_agreement_with_xla(dtype):
    def function(z, w):
        binary = lax.mul, lax.sub, lax.pow, lax.atan2, lax.max, lax.min, lax.eq, lax.ne
        return [f(z, w) for f in binary] + [f(z) for f in (lax.logistic, lax.conj, lax.asin, lax.cosh)]

    check(function, sample((20,), dtype), sample((20,), dtype, seed=1))


def test_operations_that_move_or_combine_pairs():
    def function(z, index):
        moved = jnp.pad(z.T[::-1], 1, constant_values=2j), jnp.where(z.real > 0, z, 1j), z[index], jnp.sort(z)
        return *moved, z.sum(0), z.prod(1), z.cumprod(0), z @ z.T, z.at[index].add(1j), z.at[index].mul(z[0])

    check(function, sample((4, 5), np.complex64), np.array([3, 0, 3]))


def test_the_sign_of_an_infinity_divides_each_part_by_the_magnitude():
    z = np.complex64([complex(np.inf, 2), complex(-3, -np.inf)])
    np.testing.assert_array_equal(run(lowered(lax.sign, z), z)[0].view(np.float32), [np.nan, 0, 0, np.nan])
