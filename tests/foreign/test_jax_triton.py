"""Calls as `jax_triton` makes them. All but the last test write the call's message themselves, to need no Triton."""

import zlib

import jax
import numpy as np
import pytest
from pjrt_support import jax_device, put

from braze.codegen.interface import Emitter
from braze.compiler import compile_source
from braze.compiler.triton.launch import zero_fill
from braze.errors import BrazeError
from braze.runtime.executable.parameters import pack
from braze.runtime.executable.thunks import CopyThunk
from braze.runtime.target import H100, SIMULATED_H100
from braze.toolkit import emitters

PTX = b""".version 8.0
.target sm_75
.address_size 64
.visible .entry total(.param .u64 x, .param .s32 step, .param .u64 y, .param .u64 scratch, .param .u64 profile)
{
    .reg .b32 %i, %value, %step; .reg .b64 %x, %y;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; ld.param.s32 %step, [step];
    mov.u32 %i, %tid.x; mad.wide.u32 %x, %i, 4, %x; mad.wide.u32 %y, %i, 4, %y;
    ld.global.s32 %value, [%x]; add.s32 %value, %value, %step; red.global.add.s32 [%y], %value;
    ret;
}"""
"""Each group adds x + step to y."""
X = np.arange(64, dtype=np.int32)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def message(*fields):
    def encoded(number, value):
        if isinstance(value, int):
            return varint(8 * number) + varint(value)
        return varint(8 * number + 2) + varint(len(value)) + value

    return b"".join(encoded(*field) for field in fields)


def kernel_call(groups=3, shared_bytes=0, step=(3, -5)):
    kernel = message((1, b"total"), (2, 2), (3, shared_bytes), (4, PTX))
    parameters = message((1, b"")), message(step), message((1, message((1, X.nbytes))))
    return message((1, kernel), (2, groups), (3, 1), (4, 1), *((5, each) for each in parameters))


def autotuned(*calls):
    return message((2, message(*((2, message((1, call))) for call in calls))))


def program(any_call):
    return jax.jit(lambda x: jax.ffi.ffi_call("triton_kernel_call_ffi", x)(x, opaque=zlib.compress(any_call)))


def compiled(any_call, target=H100):
    return compile_source(program(any_call).lower(X).as_text(), target)


def test_the_launch_is_that_of_the_first_configuration_that_fits():
    executable = compiled(autotuned(kernel_call(9, 1 << 20), kernel_call(3, 1 << 16), kernel_call(7)))
    fill, launch = executable.thunks
    spec = launch.spec
    assert (spec.work.groups, spec.work.items, spec.scratch_bytes) == ((3, 1, 1), (64, 1, 1), 1 << 16)
    assert fill.spec.results == spec.results and len(spec.arguments) == 1
    words = [np.int64(256), np.int32(-5), np.int64(512), np.int64(0), np.int64(0)]
    assert pack(executable.kernels[launch.kernel].packing, [256, 512], ()) == [word.tobytes() for word in words]


@pytest.mark.parametrize(
    ("any_call", "target", "reason"),
    [
        (message((1, kernel_call())), SIMULATED_H100, "Triton kernel on sim"),
        (message((1, kernel_call(shared_bytes=1 << 20))), H100, "needs 1048576 bytes of shared memory"),
        (message((1, kernel_call(step=(9, b"")))), H100, "takes a TensorDescriptor"),
        (message((1, kernel_call()))[:-3], H100, "damaged"),
        (b"", H100, "damaged"),
    ],
    ids=["sim", "too large", "descriptor", "cut short", "empty"],
)
def test_what_cannot_run_is_explained(any_call, target, reason):
    with pytest.raises(BrazeError, match=reason):
        compiled(any_call, target)


@pytest.mark.parametrize("size", [1, 6, 4100, 4112])
def test_only_the_bytes_to_zero_are_filled(gpu, size):
    class Clear(Emitter):
        def __init__(self, composite):
            self.x, self.y = composite.operands[0].slice, composite.results[0].slice

        def emit(self, context):
            return [CopyThunk(self.x, self.y), zero_fill(context, self.y.part(0, size))]

    emitters.register(name := f"test.clear_{size}", gpu.target.device)(Clear)
    try:
        ones = jax.device_put(np.ones(5000, np.uint8), jax_device(gpu))
        result = jax.jit(jax.lax.composite(lambda x: x, name))(ones)
    finally:
        emitters.unregister(name)
    np.testing.assert_array_equal(result, np.arange(5000) >= size)


@pytest.mark.gpu
def test_a_zeroed_result_is_zeroed_on_every_run():
    total = program(message((1, kernel_call())))
    for _ in range(3):
        np.testing.assert_array_equal(total(put(X)), 3 * (X - 5))


@pytest.mark.gpu
def test_a_kernel_from_jax_triton():
    triton, jax_triton = pytest.importorskip("triton"), pytest.importorskip("jax_triton")

    @triton.jit
    def scale(x, factor, y):
        at = triton.language.program_id(0) * 32 + triton.language.arange(0, 32)
        triton.language.store(y + at, factor * triton.language.load(x + at))

    def step(_, x):
        return jax_triton.triton_call(x, -1.5, kernel=scale, out_type=jax.typeof(x), grid=2) + 1

    result = jax.jit(lambda x: jax.lax.fori_loop(0, 2, step, x))(put(np.float32(X)))
    np.testing.assert_array_equal(result, 2.25 * X - 0.5)
