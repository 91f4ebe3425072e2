"""Kernels as a user would bring them: PTX, host functions, and bodies for the builder."""

import ctypes

import jax
import numpy as np
from pjrt_support import jax_device

from braze.devices.cpu.interpreter import define_entry
from braze.native.builder import Module
from braze.native.jit import jit
from braze.toolkit import loading

_HEADER = ".version 8.0\n.target sm_{}\n.address_size 64\n"
_AXPB = """
    .reg .pred %done; .reg .b32 %n, %i, %group, %items; .reg .f32 %a, %value; .reg .b64 %x, %y;
    ld.param.u64 %x, [{x}]; ld.param.u64 %y, [{y}]; ld.param.u32 %n, [{n}]; ld.param.f32 %a, [{a}];
    mov.u32 %i, %tid.x; mov.u32 %group, %ctaid.x; mov.u32 %items, %ntid.x; mad.lo.u32 %i, %group, %items, %i;
    setp.ge.u32 %done, %i, %n; @%done ret;
    mad.wide.u32 %x, %i, 4, %x; mad.wide.u32 %y, %i, 4, %y;
    ld.global.f32 %value, [%x]; fma.rn.f32 %value, %a, %value, 0f3F800000; st.global.f32 [%y], %value;
    ret;
"""
PTX = f"""{_HEADER.format(75)}
// .entry commented_out(.param .u64 x) {{ }}
.visible .entry axpb(.param .u64 .ptr .global .align 4 x, .param .u64 y, .param .u32 n, .param .f32 a)
{{{_AXPB.format(x="x", y="y", n="n", a="a")}}}
.visible .entry axpb_of_structure(.param .f32 a, .param .align 8 .b8 s[24]) .reqntid 64, 1
{{{_AXPB.format(x="s+8", y="s+16", n="s", a="a")}}}
"""
"""y = a * x + 1, twice."""
STRUCTURE = [loading.Scalar(1, 4), [loading.Scalar(0, 4), loading.Address(0), loading.Address(1)]]

NEIGHBOURS = f"""{_HEADER.format(90)}
.extern .shared .align 4 .b8 scratch[];
.visible .entry neighbours(.param .u64 y, .param .u32 offset)
{{
    .reg .b32 %own, %rank, %at, %value, %columns; .reg .b64 %y;
    ld.param.u64 %y, [y]; ld.param.u32 %at, [offset];
    mov.u32 %own, %ctaid.x; mov.u32 %value, %ctaid.y; mov.u32 %columns, %nctaid.x;
    mad.lo.u32 %own, %value, %columns, %own;
    mov.u32 %value, scratch; add.u32 %at, %at, %value; st.shared.u32 [%at], %own;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %rank, %cluster_ctarank; xor.b32 %rank, %rank, 1;
    mapa.shared::cluster.u32 %at, %at, %rank; ld.shared::cluster.u32 %value, [%at];
    barrier.cluster.arrive; barrier.cluster.wait;
    mad.wide.u32 %y, %own, 4, %y; st.global.u32 [%y], %value;
    ret;
}}
"""
"""Each group stores the number that its neighbour in the cluster keeps at `offset` in scratch."""


def structure_by_function(addresses, scalars):
    return [np.uint32(scalars[1]), np.array([scalars[0], *addresses], np.uint64)]


def host_axpb(x=0, y=1, a=3, b=1.0):
    """A C function with a group for each element, given the words in which it finds its arguments."""
    module = Module()
    f = define_entry(module, "axpb")
    words, first, end = f.parameters
    with f.loop(first, end) as i:
        value = f.load("float", f.offset(f.load_word(words, x, "ptr"), i, "float"))
        f.store(
            f.add(f.mul(value, f.load_word(words, a, "float")), b), f.offset(f.load_word(words, y, "ptr"), i, "float")
        )
    library = jit(module)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(library.address("axpb"))
    function.library = library
    return function


def built_axpb(target, b=1.0, in_place=False):
    items = 32 if target.is_gpu else 1

    def axpb(item, *parameters):
        f, x, (y, n, a) = item.function, parameters[0], parameters[-3:]
        i = f.add(f.mul(item.group, items), item.item)
        with f.when(f.compare("slt", i, n)):
            f.store(f.add(f.mul(f.load("float", f.offset(x, i, "float")), a), b), f.offset(y, i, "float"))

    return loading.from_builder(axpb, target, reads=int(not in_place), writes=1, scalars=["i32", "float"], items=items)


def axpb(kernel, x, a=2.0, **launch):
    return loading.call(kernel, x, x, cover=x.size, scalars=[x.size, np.float32(a)], **launch)


def on(device, function, *arguments):
    """Through `jax.jit` and the plugin."""
    return jax.tree.map(np.asarray, jax.jit(function)(*jax.device_put(arguments, jax_device(device))))


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("braze",)).as_text()
