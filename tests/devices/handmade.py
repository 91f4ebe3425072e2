"""Kernels and executables built by hand, for testing devices without the compiler."""

import numpy as np

from braze.codegen.machines import machine_for
from braze.codegen.machines.base import Prototype
from braze.ir.types import TensorType
from braze.native.builder import Module
from braze.runtime.call import call
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import ALIGNMENT, KernelSpec, Slice, WorkDimensions
from braze.runtime.executable.thunks import KernelThunk


class Draft:
    """An executable under construction. Arrays stand for the types of its parameters and results."""

    def __init__(self, device, parameters, results):
        self.device = device
        self.types = [tuple(TensorType(a.shape, a.dtype) for a in arrays) for arrays in (parameters, results)]
        self.slices = [Slice(index, 0, array.nbytes) for index, array in enumerate([*parameters, *results])]
        self.machine, self.module, self.prototypes = machine_for(device.target), Module(), []
        self.arena_bytes = 0

    def temporary(self, size):
        offset = -(-self.arena_bytes // ALIGNMENT) * ALIGNMENT
        self.arena_bytes = offset + size
        return Slice(len(self.slices) + 1, offset, size)

    def launch(self, body, reads, writes, groups=1, items=1, scalars=(), scratch=0, cluster=1, cooperative=False):
        """A thunk for the kernel that `body(item, function, *buffers)` emits, named after `body`."""
        name = f"{body.__name__.strip('<>')}_{len(self.prototypes)}"
        written = (False,) * len(reads) + (True,) * len(writes)
        prototype = Prototype(name, written, len(scalars), items, scratch, cluster, cooperative)
        with self.machine.kernel(self.module, prototype) as item:
            body(item, item.function, *item.buffers)
        self.prototypes.append(prototype)
        work = WorkDimensions((groups, 1, 1), (items, 1, 1), (cluster, 1, 1))
        spec = KernelSpec(name, work, (*reads, *writes), frozenset(range(len(reads))), scalars, scratch, cooperative)
        return KernelThunk(len(self.prototypes) - 1, spec)

    def load(self, *thunks, **fields):
        kernels = tuple(self.machine.compile(self.module, self.prototypes)) if self.prototypes else ()
        fields = {"arena_bytes": self.arena_bytes, **fields}
        return self.device.load(Executable("handmade", self.device.target, *self.types, thunks, kernels, **fields))


def run_kernel(device, body, inputs, output, **launch):
    """The result of one kernel that reads `inputs` and updates a copy of `output`."""
    draft = Draft(device, [*inputs, output], [output])
    thunk = draft.launch(body, draft.slices[: len(inputs)], draft.slices[-1:], **launch)
    [result] = call(draft.load(thunk, aliases=((0, len(inputs)),)), device, [*inputs, output])
    return result


def get(item, buffer, index=0, type="i32"):
    return item.load(type, item.function.offset(buffer, index, type), 8 if type in ("i64", "double") else 4)


def put(item, buffer, index, value):
    item.store(value, item.function.offset(buffer, index, value.type), 8 if value.type in ("i64", "double") else 4)


def ints(*values):
    return np.array(values, np.int32)
