"""Matrix products on `host`. Small whole numbers make every sum exact."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, library_thunks, run
from devices.handmade import Draft

from braze.devices import open_device
from braze.devices.host import products
from braze.devices.host.target import host_target
from braze.errors import DeviceError
from braze.ir.sizes import round_up
from braze.ir.types import BF16, F16, F32, F64
from braze.runtime.call import call
from braze.runtime.executable.thunks import LibraryThunk
from braze.runtime.libraries.contraction import PART_UNIT, Contraction, Digit, Operand, extent_of


def whole_numbers(shape, dtype=F32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def random_operand(random, dtype, extents):
    """Each axis has two digits. One of the minor ones is contiguous, and the others go anywhere, backwards too."""
    contiguous = random.choice([1, 2])
    axes = [
        (
            Digit(major, int(random.integers(-300, 300))),
            Digit(minor, 1 if axis == contiguous else int(random.integers(9))),
        )
        for axis, (major, minor) in enumerate(extents)
    ]
    operand = Operand(dtype, 0, *axes)
    return replace(operand, start=-operand.span.start)


def elements(operand, array):
    axes = operand.batch, operand.kept, operand.summed
    extents, strides = zip(*(digit for axis in axes for digit in axis))
    places = operand.start + np.tensordot(strides, np.indices(extents), 1)
    return array[places].astype(F64).reshape([extent_of(axis) for axis in axes])


def multiply(contraction, arrays, result):
    device = open_device("host")
    draft = Draft(device, [*arrays, result], [result])
    left, right, _, output = draft.slices
    program = draft.load(LibraryThunk(contraction, (left, right), (output,)), aliases=((0, 2),))
    return call(program, device, [*arrays, result])[0]


@pytest.mark.parametrize("seed", range(36))
def test_any_digits_tiles_and_tasks(seed, monkeypatch):
    random = np.random.default_rng(seed)
    target = replace(host_target(), cores=int(random.choice([1, 5])), vector_bytes=[64, 64, 32, 16][seed % 4])
    monkeypatch.setitem(open_device("host").libraries, Contraction, lambda *a: products.contraction_steps(target, *a))
    monkeypatch.setattr(products, "_SMALLEST_TASK", 1 << 12)
    batch = random.integers(1, 3, 2).tolist()
    rows, columns, depth = ((int(random.integers(1, 8)), int(random.choice([1, 5, 16, 37, 80]))) for _ in range(3))
    types = [(F32, F32), (BF16, F32), (F64, F64)][seed % 3]
    left, right = (random_operand(random, t, (batch, kept, depth)) for t, kept in zip(types, (rows, columns)))
    arrays = [whole_numbers(operand.span.stop, operand.dtype) for operand in (left, right)]
    a, b = elements(left, arrays[0]), elements(right, arrays[1])

    pitch, part_depth = b.shape[1] + 3, round_up(a.shape[2] // int(random.choice([1, 1, 3])) + 1, PART_UNIT)
    contraction = Contraction(left, right, a.shape[1] * pitch + 1, pitch, part_depth)
    wanted = np.full((contraction.parts, contraction.part_size), np.nan, contraction.dtype)
    got = multiply(contraction, arrays, wanted.copy())
    places = np.tensordot((contraction.batch_stride, pitch, 1), np.indices(contraction.shape), 1)
    for part, start in zip(wanted, range(0, a.shape[2], part_depth), strict=True):
        part[places] = a[..., start : start + part_depth] @ b[..., start : start + part_depth].mT
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("start", [-1, 1])
def test_an_operand_outside_its_buffer_is_refused(start):
    square, array = Operand(F32, 0, (), (Digit(4, 4),), (Digit(4, 1),)), np.zeros(16, F32)
    with pytest.raises(DeviceError, match="reaches elements"):
        multiply(Contraction(replace(square, start=start), square, 0, 4, 16), [array, array], array)


@pytest.mark.parametrize(
    ("formula", "left", "right", "dtype", "thunks"),
    [
        ("bqhd,bkhd->bhqk", (2, 19, 3, 24), (2, 21, 3, 24), BF16, 1),
        ("akb,ack->bc", (5, 7, 50), (5, 33, 7), F32, 1),
        ("ik,kj->ji", (40, 30), (30, 24), F32, 1),
        ("ki,kj->ij", (5000, 9), (5000, 20), F32, 2),  # the sum is cut into parts
        ("ikb,kjb->bij", (20, 30, 2), (30, 25, 2), F32, 3),  # no element has a neighbour, so both are copied
        ("ik,kj->ij", (40, 30), (30, 24), F16, 3),
    ],
)
def test_views_are_read_in_place(formula, left, right, dtype, thunks):
    def function(a, b):
        return jnp.einsum(formula, a, b, preferred_element_type=F32)

    device, arguments = open_device("host"), (whole_numbers(left, dtype), whole_numbers(right, dtype))
    executable = compiled(function, arguments, replace(device.target, cores=4))
    assert len(library_thunks(executable.thunks, Contraction)) == 1
    assert len(executable.thunks) == thunks
    wanted = np.einsum(formula, *(argument.astype(F64) for argument in arguments))
    np.testing.assert_array_equal(run(executable, device, arguments)[0], wanted)


def test_what_is_not_finite_reaches_only_its_own_results():
    a, b = whole_numbers((29, 37)), whole_numbers((37, 21))
    a[28, 36], b[0, 20] = np.nan, np.inf
    device = open_device("host")
    with np.errstate(invalid="ignore"):
        wanted = (a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(run(compiled(jnp.matmul, (a, b), device.target), device, (a, b))[0], wanted)
