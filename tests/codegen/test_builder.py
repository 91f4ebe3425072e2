"""What the builder gives those who write kernels with it, alike on every device."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from compiled_functions import compiled, run

from braze.errors import InvalidProgramError
from braze.ir.types import BF16, F16, F32, F64
from braze.native.builder import Module, constant
from braze.runtime import registry
from braze.runtime.target import H100
from braze.toolkit import emitters

TYPES = {F16: "half", BF16: "bfloat", F32: "float", F64: "double"}
ELEMENTARY = ["exp", "exp2", "exp10", "log", "log2", "log10", "sinh", "cosh", "tanh"]
ELEMENTARY += ["sin", "cos", "tan", "asin", "acos", "atan"]


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry.EMITTERS, "entries", {})


def built(rule, x, target):
    """`rule(function, value)` gives each element of the result."""

    @emitters.register("test.map")
    class Map(emitters.LoopEmitter):
        def element(self, item, position, source, result):
            f, type = item.function, TYPES[x.dtype]
            f.store(rule(f, f.load(type, f.offset(source, position, type))), f.offset(result, position, type))

    with jax.enable_x64():
        return compiled(jax.lax.composite(lambda x: -x, "test.map"), [x], target)


def elementary(f, x):
    total = f.add(f.intrinsic("pow", x, x), f.intrinsic("atan2", x, x))
    for name in ELEMENTARY:
        total = f.add(total, f.intrinsic(name, x))
    return total


def test_elementary_intrinsics_are_right(device):
    x = np.linspace(0.3, 0.9, 50, dtype=F32)
    others = sum(getattr(np, name)(x) for name in ELEMENTARY if name != "exp10")
    (got,) = run(built(elementary, x, device.target), device, [x])
    np.testing.assert_allclose(got, x**x + np.atan2(x, x) + 10**x + others, rtol=1e-5)


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_elementary_intrinsics_assemble_for_a_gpu(dtype):
    (kernel,) = built(elementary, np.zeros(50, dtype), replace(H100, keeps_ptx=True)).kernels
    assert b"__nv_acos" in kernel.ptx


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_number_is_rounded_to_the_type_of_the_other_operand(device, dtype):
    x = np.array([0, 1, 4], dtype)
    (got,) = run(built(lambda f, x: f.select(f.compare("oeq", x, 1), 0.1, x), x, device.target), device, [x])
    np.testing.assert_array_equal(got, np.array([0, 0.1, 4], dtype))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda f, x: f.mul(f.cast("fptosi", x, "i32"), 0.5), "0.5 is not a whole number"),
        (lambda f, x: f.variable(constant("i32", 0)).set(x), "type i32 cannot be set to a value of type float"),
    ],
)
def test_a_mistake_that_llvm_would_accept_is_refused(rule, message):
    with pytest.raises(InvalidProgramError, match=message):
        built(rule, np.zeros(3, F32), H100)


def test_pasted_code_is_what_would_be_emitted():
    def build(f, operands):
        total = f.intrinsic("fma", *operands, constant("float", -0.0))
        return f.add(f.emit("float", f'call float asm "{{ mov.b32 $0, $1; }}", "=f,f"({total})'), 0.0)

    def module_with(step):
        f = (module := Module()).function("f", "float", ["float"] * 2)
        value, other = f.parameters
        for _ in range(12):
            value, other = step(f, [other, value]), value
        f.ret(value)
        return str(module)

    def paste(f, operands):
        return f.paste(f.record(build, ["float"] * 2), [operand.ref for operand in operands])

    assert module_with(paste) == module_with(build)
    assert constant("float", 0.0) != constant("float", -0.0)


def test_code_with_a_branch_is_not_recorded():
    def build(f, operands):
        with f.when(operands[0]):
            return operands[0]

    assert Module().function("f", "void", []).record(build, ["i1"]) is None
