"""Formats, the boundary, constants, source lines and errors."""

import io
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from imported_programs import assert_close, check, lowered, nodes, program, run, sample
from jax import lax

from braze.errors import InvalidProgramError, UnsupportedError
from braze.frontend import read_module
from braze.ir import ops
from braze.ir.functions import Fn
from braze.ir.types import C64, F32, TOKEN, TensorType

X = sample((3, 5))


def special_functions(x):
    return lax.erf(x), lax.erfc(x), *lax.top_k(x, 2)


def encodings():
    function = jax.jit(special_functions)
    bytecode = io.BytesIO()
    function.lower(X).compiler_ir().operation.write_bytecode(bytecode)
    text = function.lower(X).as_text()
    portable = jax.export.export(function)(X).mlir_module_serialized
    return {"text": text, "encoded": text.encode(), "bytecode": bytecode.getvalue(), "portable": portable}


@pytest.mark.parametrize("encoding", ["text", "encoded", "bytecode", "portable"])
def test_every_encoding_is_read_and_keeps_erf_whole(encoding):
    source = encodings()[encoding]
    for pair in zip(run(source, X), special_functions(X), strict=True):
        assert_close(*pair)
    assert read_module(source).name == "jit_special_functions"
    assert Fn.ERF in [node.op.fn for node in nodes(source, ops.Elementwise)]


def test_threads_read_at_once():
    sources = list(encodings().values())
    with ThreadPoolExecutor(4) as pool:
        graphs = [module.graph for module in pool.map(read_module, sources * 6)]
    assert graphs == [read_module(source).graph for source in sources] * 6


def test_complex_arrays_gain_an_axis_at_the_boundary():
    module = read_module(lowered(lambda z: (z * z, z[:0]), sample((3,), C64)))
    assert module.parameters == (TensorType((3,), C64),)
    assert module.results == (TensorType((3,), C64), TensorType((0,), C64))
    assert [value.type for value in module.graph.results] == [TensorType((3, 2), F32), TensorType((0, 2), F32)]


def test_tuples_are_flattened_and_tokens_are_empty():
    pair = "tuple<tensor<f32>, !stablehlo.token>"
    body = f"""%x = stablehlo.get_tuple_element %p[0] : ({pair}) -> tensor<f32>
        %t = stablehlo.after_all : !stablehlo.token
        %y = stablehlo.negate %x : tensor<f32>
        %r = stablehlo.tuple %y, %t : {pair}"""
    text = program(f"%p: {pair}", body, f"%r : {pair}")
    assert read_module(text).results == (TensorType((), F32), TOKEN)
    assert run(text, np.float32(2), np.zeros(0, bool))[0] == -2


CONSTANT_TYPES = "bool int2 uint4 int4 int8 uint64 float4_e2m1fn float8_e4m3fn float8_e5m2 bfloat16 float16 complex64"


@pytest.mark.parametrize("name", CONSTANT_TYPES.split())
@pytest.mark.parametrize("shape", [(), (3,), (7, 41)])
def test_constants(name, shape):
    array = sample(shape, getattr(ml_dtypes, name, name))
    uniform = np.full(shape, array.flat[0])
    for got, wanted in zip(run(lowered(lambda: (array, uniform))), (array, uniform), strict=True):
        assert_close(got, wanted, exact=True)


def test_a_splat_is_one_number():
    type = "tensor<100000x100000xf32>"
    text = program("", f"%c = stablehlo.constant dense<2.5> : {type}", f"%c : {type}")
    assert [node.op.array.tolist() for node in nodes(text, ops.Constant)] == [2.5]


def test_empty_arrays():
    def function(empty, x):
        joined = jnp.concatenate([empty, x])
        return joined, empty.sum(0), empty + 1, empty.T @ empty, jnp.pad(empty, 1), jnp.sort(empty), jnp.cumsum(empty)

    check(function, sample((0, 5)), X)


def test_donation():
    parameters = """%a: tensor<4xf32> {jax.buffer_donor = true}, %b: tensor<4xi32> {tf.aliasing_output = 0 : i32},
        %c: tensor<9xf32> {jax.buffer_donor = true}, %d: tensor<2xf32>"""
    module = read_module(program(parameters, "", "%b, %d, %b : tensor<4xi32>, tensor<2xf32>, tensor<4xi32>"))
    assert (module.aliases, module.donated) == (((0, 1), (2, 0)), {0, 1, 2})


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_nodes_name_the_users_line():
    def function(x):
        y = jnp.sin(x)
        z = jnp.where(x > 0, x, y)
        return jnp.where(x > 0, z, y)

    found = nodes(lowered(function, X), ops.Elementwise)
    sources = [node.source.line for node in found if node.op.fn in (Fn.SIN, Fn.SELECT)]
    assert sources == [line_of(function, offset) for offset in (1, 2, 3)]


def test_a_foreign_call_is_refused_by_name_and_line():
    def step(_, x):
        return jax.ffi.ffi_call("my_kernel", X)(x)

    with pytest.raises(UnsupportedError, match="custom call my_kernel") as caught:
        read_module(lowered(lambda x: lax.fori_loop(0, 2, step, x), X))
    assert line_of(step, 1) in str(caught.value)


def unary(operation, type="tensor<2xf32>"):
    return program(f"%x: {type}", f"%y = {operation} : ({type}) -> {type}", f"%y : {type}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (unary("stablehlo.custom_call @tpu_custom_call(%x)"), "custom call tpu_custom_call.*<program>:2"),
        (unary('"mhlo.tanh"(%x)'), "operation mhlo.tanh"),
        (unary("func.call @main(%x)"), "recursive function @main"),
        (unary("stablehlo.abs %x", "tensor<?xf32>"), "dynamic shape"),
        (program("%x: tensor<2xi7>", "", "%x : tensor<2xi7>"), "element type i7"),
        ("func.func private @main()", "no body"),
        (
            "module attributes {mhlo.num_partitions = 2 : i32, mhlo.num_replicas = 2 : i32} "
            "{ func.func @main() { return } }",
            "several replicas and several partitions",
        ),
    ],
)
def test_refusals(source, message):
    with pytest.raises(UnsupportedError, match=message):
        read_module(source)


@pytest.mark.parametrize(
    "source",
    [
        "",
        "not a program",
        b"\xff\xfe\x00",
        unary("stablehlo.not %x"),
        unary("stablehlo.custom_call @ApproxTopK(%x)"),
        program("%x: tensor<2xf32> {tf.aliasing_output = 1 : i32}", "", "%x : tensor<2xf32>"),
    ],
)
def test_malformed_programs(source):
    with pytest.raises(InvalidProgramError):
        read_module(source)


@pytest.mark.parametrize("encoding", ["bytecode", "portable"])
def test_truncated_bytecode(encoding):
    source = encodings()[encoding]
    for length in (4, 30, len(source) // 2, len(source) - 1):
        with pytest.raises(InvalidProgramError):
            read_module(source[:length])


def test_dynamic_shapes_are_refined():
    body = """%n = stablehlo.get_dimension_size %x, dim = 0 : (tensor<3xi32>) -> tensor<i32>
        %s = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
        %i = stablehlo.dynamic_iota %s, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
        %y = stablehlo.add %x, %i : (tensor<3xi32>, tensor<?xi32>) -> tensor<?xi32>"""
    assert run(program("%x: tensor<3xi32>", body, "%y : tensor<?xi32>"), np.int32([5, 5, 5]))[0].tolist() == [5, 6, 7]


def test_quantised_types_are_legalised():
    quantised = "tensor<4x!quant.uniform<i8:f32, 0.5:3>>"
    body = f"""%q = stablehlo.uniform_quantize %x : (tensor<4xf32>) -> {quantised}
        %s = stablehlo.add %q, %q : {quantised}
        %y = stablehlo.uniform_dequantize %s : ({quantised}) -> tensor<4xf32>"""
    (result,) = run(program("%x: tensor<4xf32>", body, "%y : tensor<4xf32>"), np.float32([0.1, 1.4, -2, 100]))
    assert result.tolist() == [0, 3, -4, 62]


def test_deprecated_operations_are_rewritten():
    body = "%y = stablehlo.dot %x, %x : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>"
    x = sample((3, 3))
    assert_close(run(program("%x: tensor<3x3xf32>", body, "%y : tensor<3x3xf32>"), x)[0], x @ x)
