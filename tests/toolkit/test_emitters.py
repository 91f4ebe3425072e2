import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_functions import compiled, run
from pjrt_support import output_of
from toolkit.user_kernels import built_axpb, lowered, on

from braze.codegen.machines import machine_for
from braze.compiler import compile_cached, compile_source, pipeline
from braze.devices import open_device
from braze.errors import BrazeError
from braze.ir.linalg import Fft
from braze.native.builder import Module
from braze.runtime import registry
from braze.runtime.target import H100, SIMULATED_H100
from braze.toolkit import emitters, loading, specs, toolchain
from braze.toolkit.emitters import CaseThunk, CopyThunk, LibraryThunk, RepeatThunk, WhileThunk
from braze.toolkit.specs import Slice, WorkDimensions

EXAMPLE = Path(__file__).parents[2] / "examples" / "toolkit" / "emitters.py"
X = np.arange(1000, dtype=np.float32)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry.EMITTERS, "entries", {})


def composite(decomposition=lambda x, *others, **attributes: -x):
    """Its emitters compute something else, which shows who ran."""
    return jax.lax.composite(decomposition, "test.op")


def register(emit, *platforms, **options):
    """`emit(context, composite, *slices)` gives the thunks."""

    @emitters.register("test.op", *platforms, **options)
    class Emitter(emitters.Emitter):
        def __init__(self, composite):
            self.composite = composite

        def emit(self, context):
            arrays = self.composite.operands + self.composite.results
            return emit(context, self.composite, *(array.slice for array in arrays))


class Add(emitters.LoopEmitter):
    """The sum of its operands and of `bias`."""

    bias = 0.0

    def element(self, item, position, *buffers):
        f, total = item.function, emitters.constant("float", self.composite.attributes.get("bias", self.bias))
        for operand in buffers[:-1]:
            total = f.add(total, f.load("float", f.offset(operand, position, "float")))
        f.store(total, f.offset(buffers[-1], position, "float"))


def twice_plus_one(context, source, destination=None):
    kernel, count = built_axpb(context.target, in_place=not destination), source.size // 4
    work = WorkDimensions.of(-(-count // kernel.contract.items[0]), kernel.contract.items)
    return context.launch(kernel, work, [source] * bool(destination), [destination or source], [count, 2])


@pytest.mark.parametrize("size", [0, 1, 511, 512, 9001])
def test_an_emitter_replaces_the_decomposition(device, size):
    emitters.register("test.op")(Add)
    x, op = np.arange(size, dtype=np.float32), composite()
    np.testing.assert_array_equal(on(device, lambda x: op(x, 2 * x, x, bias=0.5) + 1, x), 4 * x + 1.5)


def test_an_emitter_gets_a_byte_for_each_element_of_a_packed_type(device):
    def emit(context, composite, source, result):
        assert (str(composite.operands[0].type), source.size) == ("int4[5]", 5)
        return [
            CopyThunk(source.part(1, 4), result.part(0, 4)),
            CopyThunk(source.part(0, 1), result.part(4, 1)),
        ]

    register(emit)
    assert on(device, composite(), np.array([-8, 7, -1, 2, 3], jnp.int4)).tolist() == [7, -1, 2, 3, -8]


def test_equal_uses_share_a_kernel_and_others_get_names_of_their_own(device):
    emitters.register("test.op")(Add)
    op = composite()

    def function(x):
        return jax.lax.scan(lambda x, _: (op(op(x, bias=1), bias=1), None), op(x, bias=2), length=5)[0]

    executable = compiled(function, [X], device.target)
    assert sorted(name.rpartition(".")[2] for k in executable.kernels if "test" in (name := k.entry)) == [
        "test_op",
        "test_op_2",
    ]
    np.testing.assert_array_equal(run(executable, device, [X])[0], X + 12)


def test_what_an_emitter_declines_fuses_as_if_it_had_none(device):
    def function(z):
        return composite(lambda z, empty: (z * 2, empty))(z + 1, z[:0])[0].real.sum()

    z = X.astype(np.complex64)
    plain = compiled(function, [z], device.target)
    emitters.register("test.op", *{"cuda", "host", "sim"} - {device.target.device})(Add)
    assert compiled(function, [z], device.target).thunks == plain.thunks
    emitters.register("test.op", device.target.device)(lambda composite: None)
    assert compiled(function, [z], device.target).thunks == plain.thunks
    np.testing.assert_array_equal(on(device, function, z), 2 * (X + 1).sum())


def test_a_composite_inside_one_that_is_declined_gets_its_emitter():
    emitters.register("test.op")(Add)
    emitters.register("test.outer")(lambda composite: None)
    outer = jax.lax.composite(lambda x: composite()(x, x) + 1, "test.outer")
    np.testing.assert_array_equal(on(open_device("host"), outer, X), 2 * X + 1)


def test_a_decomposition_that_is_replaced_is_not_compiled():
    emitters.register("test.op")(Add)
    op = composite(lambda x: loading.call("never.registered", x, x, groups=1))
    np.testing.assert_array_equal(on(open_device("host"), op, X), X)


def test_attributes_arrive_as_python_values():
    seen = []
    emitters.register("test.op")(seen.append)
    given = {
        "n": 3,
        "flag": True,
        "rate": 0.1,
        "mode": "é",
        "raw": b"\xff",
        "sizes": (1, 2),
        "nested": {"a": np.float32(2)},
    }
    compiled(partial(composite(), **given, table=np.arange(3, dtype=np.int32)), [X], H100)
    attributes = dict(seen[0].attributes)
    np.testing.assert_array_equal(attributes.pop("table"), [0, 1, 2])
    assert attributes == given and seen[0].target == H100 and str(seen[0].results[0].type) == "float32[1000]"


def test_thunks_need_not_be_kernels(device):
    def emit(context, composite, x, index, y):
        first, flag = context.temporary(x.size), context.temporary(1)

        def is_small(item, values, flag):
            f = item.function
            f.store(f.cast("zext", f.compare("olt", f.load("float", values), 100), "i8"), flag)

        test = context.build("is small", is_small, WorkDimensions.of(1), [first], [flag])
        step = twice_plus_one(context, first)
        return [
            CopyThunk(x, first),
            RepeatThunk(2, (step,)),
            WhileThunk((test,), flag, (step,)),
            CaseThunk(index, ((CopyThunk(first, y),), (twice_plus_one(context, first, y),))),
        ]

    register(emit)
    for index, factor in (0, 128), (1, 256):
        np.testing.assert_array_equal(on(device, composite(), X, np.int32(index)), factor * (X + 1) - 1)


def test_a_library_call(device):
    def transform(z):
        return jnp.fft.fft(z)

    z = X[:257].astype(np.complex64)  # a length that no generated transform takes
    (call,) = (
        thunk.call for thunk in compiled(transform, [z], device.target).thunks if isinstance(thunk, LibraryThunk)
    )
    assert isinstance(call, Fft)
    register(lambda context, composite, x, y: [LibraryThunk(call, (x,), (y,))])
    np.testing.assert_allclose(on(device, composite(), z), np.fft.fft(z), rtol=1e-4, atol=1e-2)


def test_an_alias_may_need_no_thunk_at_all(device):
    register(lambda context, composite, x, y: [], aliases={0: 0})
    np.testing.assert_array_equal(on(device, composite(), X), X)


def test_an_operand_that_is_also_updated_keeps_its_old_value_as_another_operand(device):
    emitters.register("test.op", aliases={1: 0})(Add)
    op = composite()
    np.testing.assert_array_equal(on(device, lambda x: op(y := x + 1, y, y) + y, X), 4 * (X + 1))


def test_a_built_kernel_may_write_what_it_reads_through_another_pointer(device):
    def shift(item, source, destination):
        f = item.function
        with f.loop(0, emitters.constant("i32", 999)) as i:
            f.store(f.add(f.load("float", f.offset(source, i, "float")), 2), f.offset(destination, i, "float"))

    def emit(context, composite, x, y):
        return [context.build("shift", shift, WorkDimensions.of(1), [y.part(0, y.size - 4)], [y.part(4)])]

    register(emit, aliases={0: 0})
    np.testing.assert_array_equal(on(device, composite(), np.zeros_like(X)), 2 * X)


def test_prototypes_promise_only_what_is_true():
    buffers = [Slice(0, 0, 64), Slice(1, 0, 64), Slice(1, 32, 64), Slice(2, 256, 16)]
    prototype = emitters.kernel_prototype(
        "k", specs.describe_arguments(buffers, {0, 1}), 0, WorkDimensions.of(1), 0, False
    )

    def parameters(target):
        with machine_for(target).kernel(module := Module(), prototype):
            return re.findall(r"ptr (?:addrspace\(1\) )?([\w() ]*) %p\d", str(module))

    assert parameters(open_device("host").target) == [
        "noalias readonly dereferenceable(64)",
        "readonly dereferenceable(64)",
        "dereferenceable(64)",
        "noalias dereferenceable(16)",
    ]
    assert [text.split()[1] for text in parameters(H100)] == ["256", "256", "32", "256"]


def test_names_are_sanitised_and_then_made_unique():
    names = emitters.Names()
    given = ["a-b", "a.b", "a_b_2", "3d", "", "_", "$", "naïve", "WARP_SZ"]
    made = list(map(names.unique, given))
    assert made == ["a_b", "a_b_2", "a_b_2_2", "_3d", "__unnamed", "__unnamed_2", "__unnamed_3", "na_ve", "_WARP_SZ"]
    ptx = ".version 8.0\n.target sm_90\n" + "".join(f".visible .entry {name}() {{ ret; }}\n" for name in made)
    assert set(toolchain.assemble(ptx, "sm_90").kernels) == set(made)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jax.nn.softmax, "reduce_max_sum_sub_exp_div"),
        (lambda x: jnp.tanh(x) * 3, "tanh_mul"),
        (jnp.transpose, "transpose"),
        (lambda x: x[::-1], "copy"),
        (lambda x: x.astype(jnp.int8), "convert"),
        (lambda x: jnp.cumsum(x, 1), "scan_tiles"),
    ],
)
def test_a_kernel_is_named_after_its_operations(function, words):
    (fusion,) = emitters.fusions(lowered(function, np.zeros((512, 256), np.float32)), "sim")
    assert re.fullmatch(f"braze_{words}_[0-9a-f]{{6}}", fusion.name)


def test_a_name_does_not_depend_on_the_program_or_on_the_cache():
    alone = compile_cached(lowered(jax.nn.softmax, X), SIMULATED_H100)
    source = lowered(lambda x, y: (jnp.exp(y[:7]), jax.nn.softmax(x)), X, X)
    for executable in compile_cached(source, SIMULATED_H100), compile_source(source, SIMULATED_H100):
        assert alone.thunks[0].spec.name in [thunk.spec.name for thunk in executable.thunks]
        assert all(executable.kernels[thunk.kernel].entry.endswith(thunk.spec.name) for thunk in executable.thunks)


def test_the_cache_knows_an_emitter_by_what_it_emits(tmp_path, monkeypatch):
    host, compilations, compilation_of = open_device("host"), [], pipeline.compilation_of
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "compilation_of", lambda *given: compilations.append(1) or compilation_of(*given))
    source = lowered(composite(), X)

    def outcome(bias=0.0):
        compilations.clear()
        monkeypatch.setattr(Add, "bias", bias)  # which no digest of the emitter's own code would show
        return run(compile_cached(source, host.target), host, [X])[0][1], len(compilations)

    assert outcome() == (-1, 1)
    emitters.register("test.op")(Add)
    assert list(map(outcome, [1.0, 2.0, 1.0, 2.0])) == [(2, 1), (3, 1), (2, 0), (3, 0)]
    emitters.unregister("test.op")
    assert outcome() == (-1, 0)


@pytest.mark.parametrize(
    ("emit", "message"),
    [
        (lambda context, _, x, y: None, "must give a list of thunks"),
        (lambda context, _, x, y: [RepeatThunk(2, (x,))], "must give a list of thunks"),
        (lambda context, _, x, y: [], "writes nothing to result 0"),
        (lambda context, _, x, y: [CopyThunk(y, x)], "writes operand 0, which is not aliased"),
        (lambda context, _, x, y: [CopyThunk(x.part(4), y)], "a copy reads 3996 bytes but writes 4000"),
        (lambda context, _, x, y: [CopyThunk(Slice(0, 4, 4000), y)], "lies outside its arrays"),
        (lambda context, _, x, y: [CopyThunk(Slice(7, 0, 4000), y)], "lies outside its arrays"),
        (lambda context, _, x, y: [context.temporary(-1)], "has no -1 bytes"),
        (lambda context, c, x, y: [context.build("k", print, WorkDimensions.of(1), c.operands, [y])], "is a Slice"),
        (lambda context, _, x, y: [context.build("k", print, WorkDimensions.of(1, 2048), [x], [y])], "2048 items"),
        (lambda context, _, x, y: [context.build("k", print, WorkDimensions.of((2, 2)), [x], [y])], "along x alone"),
    ],
)
def test_a_mistake_of_an_emitter_gets_one_line(emit, message):
    register(emit)
    with pytest.raises(BrazeError, match=message) as raised:
        compiled(composite(), [X], SIMULATED_H100)
    assert "\n" not in str(raised.value)


def test_a_factory_must_give_an_emitter():
    emitters.register("test.op")(lambda composite: [])
    with pytest.raises(BrazeError, match="must give an Emitter or None"):
        compiled(composite(), [X], H100)


def test_the_example(device):
    script = f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    lines = output_of(script, BRAZE_DEVICE=device.target.device)
    assert lines[0] == "[-0.5  -0.25  0.    1.    2.  ]" and lines[-1] == "Each element is written once: True"
