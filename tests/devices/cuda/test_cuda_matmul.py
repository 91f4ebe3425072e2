import itertools
from dataclasses import replace

import numpy as np
import pytest
from devices.cuda.programs import Sketch, exact_product, matrices, mix, part

from braze.devices.cuda.graphs import replay, steps
from braze.errors import InvalidProgramError
from braze.ir.types import BF16, C64, C128, F16, F32, F64, I8, I32
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk
from braze.runtime.libraries.matmul import E4M3, E5M2, FLOAT8, Matmul, MatrixLayout

pytestmark = pytest.mark.gpu

WORKSPACE_BYTES = 4 << 20
UNIT_ROUNDOFF = {BF16: 2**-8, F16: 2**-11, F32: 2**-24, F64: 2**-53, C64: 2**-24, C128: 2**-53, I32: 0}


def layout(dtype, rows, columns, order="row", padding=0, batched=False):
    length, lines = (columns, rows) if order == "row" else (rows, columns)
    return MatrixLayout(dtype, rows, columns, order, length + padding, batched * lines * (length + padding))


def product(m=48, k=80, n=32, dtype=F32, result=None, orders=("row",) * 3, padding=0, batch=1, **options):
    shapes = [(dtype, m, k), (dtype, k, n), (result or dtype, m, n)]
    layouts = [layout(*shape, order, padding, batch > 1) for shape, order in zip(shapes, orders)]
    return Matmul(batch, *layouts, **{"compute": "f32", **options})


def check_product(rig, monkeypatch, call, skew=(), workspace=WORKSPACE_BYTES, in_place=False):
    """Launched directly, then in a graph, then patched. The buffers at the positions in `skew` start one element in."""
    layouts = list(call.buffer_layouts.values())
    offsets = [each.dtype.itemsize * (position in skew) for position, each in enumerate(layouts)]
    lines = [each.rows if each.order == "row" else each.columns for each in layouts]
    counts = [(call.batch - 1) * each.batch_stride + n * each.leading_stride + 1 for each, n in zip(layouts, lines)]
    sizes = [count * each.dtype.itemsize for count, each in zip(counts, layouts)]
    sketch = Sketch(sizes[:-1], sizes[-1:])
    *operands, result = (Slice(position, at, size - at) for position, (at, size) in enumerate(zip(offsets, sizes)))
    thunk = LibraryThunk(call, tuple(operands), (result,), sketch.temporary(workspace) if workspace else None)
    executable = sketch.executable(rig.target, [thunk], aliases=((0, 2),) * in_place)

    def numbers(dtype, count):
        if dtype.kind == "i":
            return rig.random.integers(-100, 100, count).astype(dtype)
        real = rig.random.standard_normal(count)
        return (real + 1j * rig.random.standard_normal(count) if dtype.kind == "c" else real).astype(dtype)

    for direct_steps, launches in ((2, 1), (0, 2)):
        monkeypatch.setattr(replay, "DIRECT_STEPS", direct_steps)
        program = rig.device.load(executable)
        for launch in range(launches):
            addresses = rig.addresses(executable)
            inputs = [numbers(each.dtype, count).view(np.uint8) for each, count in zip(layouts[:-1], counts)]
            for address, array in zip(addresses, inputs):
                rig.write(address, array)
            rig.launch(program, addresses)
            found = matrices(rig.read(addresses[-1], sizes[-1])[offsets[-1] :], call.d, call.batch)
            exact = exact_product(call, [array[at:] for array, at in zip(inputs, offsets)])
            error = np.abs(found.astype(exact.dtype) - exact).max() / np.abs(exact).max()
            assert error <= tolerance(call), f"launch {launch} of {'a direct call' if direct_steps else 'a graph'}"


def tolerance(call):
    """Relative to the largest element: the result's rounding, and the sum's, which grows as the root of its length."""
    summing = {"f32": 2**-24, "tf32": 2**-24, "f64": 2**-53, "i32": 0}[call.compute] * 4 * call.a.columns**0.5
    inputs = 2**-9 if call.compute == "tf32" else 2**-10 if call.a.dtype in FLOAT8 else 0
    fast_tanh = 2**-11 if call.activation == "gelu" else 0
    return 2 * UNIT_ROUNDOFF[call.d.dtype] + summing + inputs + fast_tanh


TYPES = [
    *[(BF16, BF16, "f32"), (BF16, F32, "f32"), (F16, F16, "f32"), (F16, F32, "f32")],
    *[(F32, F32, "f32"), (F32, F32, "tf32"), (F64, F64, "f64")],
]
OTHER_TYPES = [(C64, C64, "f32"), (C64, C64, "tf32"), (C128, C128, "f64"), (I8, I32, "i32"), (I8, F32, "f32")]


@pytest.mark.parametrize(("dtype", "result", "compute"), TYPES + OTHER_TYPES, ids=str)
def test_types(rig, monkeypatch, dtype, result, compute):
    call = product(dtype=dtype, result=result, compute=compute, orders=("row", "column", "row"))
    check_product(rig, monkeypatch, call)


@pytest.mark.parametrize("orders", list(itertools.product(["row", "column"], repeat=3)), ids="-".join)
@pytest.mark.parametrize(("dtype", "result", "compute"), [TYPES[0], TYPES[4]], ids=str)
def test_orders(rig, monkeypatch, orders, dtype, result, compute):
    check_product(rig, monkeypatch, product(dtype=dtype, result=result, compute=compute, orders=orders, padding=16))


def byte_product(a=E4M3, b=E4M3, result=BF16, order="row", **options):
    call = product(dtype=a, result=result, orders=("row", "column", order), **options)
    return replace(call, b=replace(call.b, dtype=b))


BYTE_PRODUCTS = {
    "int8": byte_product(I8, I8, I32, compute="i32", m=37, padding=16),
    "int8 by columns": byte_product(I8, I8, I32, "column", compute="i32"),
    "int8 batch": byte_product(I8, I8, I32, compute="i32", batch=3, m=5),
    "float8": byte_product(m=37, padding=16),
    "float8 by columns": byte_product(order="column", scaled=True),
    "float8 batch": byte_product(batch=3, scaled=True),
    "float8 to float32": byte_product(result=F32, k=1024, scaled=True),
    "float8 with e5m2 first": byte_product(a=E5M2, scaled=True),
    "float8 with e5m2 second": byte_product(b=E5M2, scaled=True),
    "float8 relu": byte_product(scaled=True, bias=True, activation="relu"),
    "float8 gelu": byte_product(scaled=True, bias=True, activation="gelu"),
    "float8 addend": byte_product(scaled=True, bias=True, beta=1.0),
}


@pytest.mark.parametrize("name", BYTE_PRODUCTS)
def test_byte_operands(rig, monkeypatch, name):
    check_product(rig, monkeypatch, BYTE_PRODUCTS[name])


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize(("dtype", "result", "compute"), TYPES, ids=str)
def test_bias_epilogues(rig, monkeypatch, dtype, result, compute, activation):
    call = product(dtype=dtype, result=result, compute=compute, alpha=0.125, bias=True, activation=activation)
    check_product(rig, monkeypatch, call)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("order", ["row", "column"])
def test_activation_alone(rig, monkeypatch, activation, order):
    call = product(dtype=BF16, orders=("row", "row", order), alpha=0.125, activation=activation)
    check_product(rig, monkeypatch, call)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_addend(rig, monkeypatch, in_place, bias):
    check_product(rig, monkeypatch, product(dtype=BF16, alpha=-0.5, beta=2.0, bias=bias), in_place=in_place)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("shared", ["nothing", "a", "b"])
def test_batch(rig, monkeypatch, dtype, shared):
    call = product(dtype=dtype, batch=3, bias=shared == "b")
    if shared != "nothing":
        call = replace(call, **{shared: replace(getattr(call, shared), batch_stride=0)})
    check_product(rig, monkeypatch, call)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("position", range(5))
def test_an_operand_inside_an_array(rig, monkeypatch, dtype, position):
    check_product(rig, monkeypatch, product(dtype=dtype, beta=1.0, bias=True), skew=(position,))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (1, 300, 7, 1), (7, 300, 1, 1), (33, 1, 5, 1), (5, 7, 3, 4), (512, 512, 768, 1)], ids=str
)
@pytest.mark.parametrize("workspace", [0, WORKSPACE_BYTES])
def test_shapes(rig, monkeypatch, shape, workspace):
    m, k, n, batch = shape
    check_product(rig, monkeypatch, product(m, k, n, BF16, batch=batch), workspace=workspace)


@pytest.mark.parametrize(("dtype", "result", "compute"), [TYPES[0], TYPES[4], TYPES[5]], ids=str)
def test_a_long_sum_which_invites_splitting(rig, monkeypatch, dtype, result, compute):
    check_product(rig, monkeypatch, product(16, 16384, 16, dtype, result, compute=compute, bias=True))


@pytest.mark.parametrize("control", ["none", "unrolled", "counted", "while", "case", "after"])
@pytest.mark.parametrize(("dtype", "depth"), [(F32, 4096), (BF16, 64), (BF16, 4096)], ids=str)
def test_products_among_kernels_and_in_bodies(rig, monkeypatch, control, dtype, depth):
    """The operands are small integers, whether they are read as float32 or bfloat16, so every sum is exact."""
    monkeypatch.setattr(steps, "CHUNK_NODES", 100 if control == "unrolled" else 4)
    sketch = Sketch([dtype.itemsize * 16 * depth] * 2, [1024, 1024])
    (a, b), (y, z), workspace = sketch.parameters, sketch.results, sketch.temporary(WORKSPACE_BYTES)
    staged, t = sketch.temporary(a.size), sketch.temporary(1024)
    body = (
        CopyThunk(a, staged),
        LibraryThunk(product(16, depth, 16, dtype, F32, beta=1.0), (staged, b, y), (y,), workspace),
        LibraryThunk(product(16, depth, 16, dtype, F32, bias=True), (b, a, part(y, 0, 64)), (t,), workspace),
        mix(t, z, z),
    )
    thunks = {
        "none": body,
        "unrolled": [RepeatThunk(3, body)],
        "counted": [RepeatThunk(3, body)],
        "while": sketch.loop(2, lambda _: body),
        "case": sketch.loop(2, lambda counter: (CaseThunk(counter, (body, body[:2])),)),
        "after": [body[0], *sketch.loop(2, lambda _: (CopyThunk(z, y),)), *body[1:]],
    }[control]
    rig.check(sketch, thunks, fill=lambda size: rig.random.integers(1, 4, size // 4).astype(np.float32).view(np.uint8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (product(compute="f64"), "does not take"),
        (product(dtype=BF16, result=F16), "does not take"),
        (replace(product(), b=layout(F32, 79, 32)), "shapes"),
        (product(k=0), "empty"),
        (product(padding=-1), "stride"),
        (replace(product(), batch=2), "overlap"),
        (product(orders=("column",) * 3, bias=True), "row-major"),
        (product(dtype=I8, result=I32, compute="i32", activation="relu"), "epilogue"),
        (product(dtype=I8, result=I32, compute="i32", alpha=0.5), "integers"),
        (product(dtype=I8, result=I32, compute="i32"), "column-major B"),
        (product(dtype=E4M3, result=BF16, orders=("column",) * 3), "row-major A"),
        (byte_product(k=72), "multiples of 16"),
        (byte_product(E5M2, E5M2), "does not take"),
        (product(beta=1.0), "3 operands"),
        (product(m=4800), "too small"),
    ],
)
def test_invalid_products_are_refused(rig, call, message):
    sketch = Sketch([1 << 16] * 2, [1 << 16])
    with pytest.raises(InvalidProgramError, match=message):
        rig.device.load(sketch.executable(rig.target, [LibraryThunk(call, (*sketch.parameters,), (*sketch.results,))]))
