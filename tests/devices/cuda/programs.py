"""Executables made of small PTX kernels, and a rig that checks a CUDA device against running them in order."""

import ctypes
import itertools

import numpy as np

from braze.ir.types import U8, TensorType
from braze.runtime.device import DECLINED
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.thunks import CaseThunk, CopyThunk, KernelThunk, LibraryThunk, RepeatThunk, WhileThunk

# Each kernel has its arity and its body, which finds the parameters in %x0, %x1 and so on.
_MIX = """
    mov.u32 %r0, %ctaid.x; mov.u32 %r1, %tid.x; mad.lo.u32 %r0, %r0, 64, %r1;
    cvt.u32.u64 %r1, %x3; setp.lt.u32 %p, %r0, %r1;
    mad.wide.u32 %x0, %r0, 4, %x0; mad.wide.u32 %x1, %r0, 4, %x1; mad.wide.u32 %x2, %r0, 4, %x2;
    cvt.u32.u64 %r2, %x5; nanosleep.u32 %r2;
    @%p ld.global.u32 %r0, [%x0]; @%p ld.global.u32 %r1, [%x1];
    mad.lo.u32 %r0, %r0, 3, %r1; cvt.u32.u64 %r2, %x4; add.u32 %r0, %r0, %r2;
    @%p st.global.u32 [%x2], %r0;"""
_SHAPE_REGISTERS = [f"%{name}.{axis}" for name in ("nctaid", "ntid", "cluster_nctaid") for axis in "xyz"]
_KERNELS = {
    "mix": (6, _MIX),
    "mix_early": (6, "griddepcontrol.launch_dependents; griddepcontrol.wait;" + _MIX),
    "below": (
        3,
        """ld.global.u32 %r0, [%x0]; cvt.u32.u64 %r1, %x2; setp.lt.u32 %p, %r0, %r1;
        selp.u32 %r0, 128, 0, %p; st.global.u8 [%x1], %r0;""",
    ),
    "shape": (
        1,
        "".join(f"mov.u32 %r0, {r}; st.global.u32 [%x0+{4 * i}], %r0;" for i, r in enumerate(_SHAPE_REGISTERS)),
    ),
    "through_scratch": (
        3,
        """mov.u64 %x3, scratch; add.u64 %x3, %x3, %x1;
        st.shared.u64 [%x3], %x2; ld.shared.volatile.u64 %x4, [%x3]; st.global.u64 [%x0], %x4;""",
    ),
}
NAMES = list(_KERNELS)


def ptx_for(target, comment=""):
    """Before sm_90, the instructions that need it are left out."""
    text = f".version 8.0\n.target sm_{90 if target.capability >= 90 else 75}\n.address_size 64\n// {comment}\n"
    text += ".extern .shared .align 16 .b8 scratch[];\n"
    for name, (arity, body) in _KERNELS.items():
        if target.capability < 90:
            body = ";".join(line for line in body.split(";") if "griddep" not in line and "%cluster" not in line)
        parameters = ", ".join(f".param .u64 p{index}" for index in range(arity))
        loads = "".join(f"ld.param.u64 %x{index}, [p{index}];" for index in range(arity))
        registers = ".reg .b64 %x<6>; .reg .b32 %r<3>; .reg .pred %p;"
        text += f".visible .entry {name}({parameters}) {{\n{registers}\n{loads}\n{body}\nret;\n}}\n"
    return text


def kernel(name, reads, writes, scalars=(), groups=(1, 1, 1), items=(1, 1, 1), cluster=(1, 1, 1), scratch=0):
    work, invariant = WorkDimensions(groups, items, cluster), frozenset(range(len(reads)))
    return KernelThunk(NAMES.index(name), KernelSpec(name, work, (*reads, *writes), invariant, scalars, scratch))


def mix(a, b, out, salt=0, early=True, delay=0):
    """out = 3 a + b + salt, on 32-bit words, after about `delay` nanoseconds."""
    count = out.size // 4
    name = "mix_early" if early else "mix"
    return kernel(name, (a, b), (out,), (count, salt, delay), (-(-count // 64), 1, 1), (64, 1, 1))


def part(whole, offset, size):
    return Slice(whole.allocation, whole.offset + offset, size)


class Sketch:
    """The allocations of an executable. Its constants are `SMALL_NUMBERS`, as int32."""

    SMALL_NUMBERS = (0, 1, 2, 3, 4, -1, 2**31 - 1, -(2**31))

    def __init__(self, parameters, results):
        self._sizes = parameters, results
        arrays = [Slice(allocation, 0, size) for allocation, size in enumerate([*parameters, *results])]
        self.parameters, self.results = arrays[: len(parameters)], arrays[len(parameters) :]
        self._constants, self._arena_bytes = len(arrays), 0

    def number(self, value):
        return Slice(self._constants, 4 * self.SMALL_NUMBERS.index(value), 4)

    def temporary(self, size):
        self._arena_bytes += size + -size % 256
        return Slice(self._constants + 1, self._arena_bytes - size - -size % 256, size)

    def loop(self, trips, body):
        """Thunks for a while loop. `body` makes its body from the slice that counts the trips."""
        counter, predicate, zero = self.temporary(4), self.temporary(1), self.number(0)
        condition = (kernel("below", (counter,), (predicate,), (trips,)),)
        steps = (*body(counter), mix(zero, counter, counter, salt=1))
        return CopyThunk(zero, counter), WhileThunk(condition, predicate, steps)

    def executable(self, target, thunks, aliases=(), image=None, format="ptx"):
        image = image or ptx_for(target).encode()
        loaders = [LoaderSpec(format, image, name, arity, name == "mix_early") for name, (arity, _) in _KERNELS.items()]
        types = [tuple(TensorType((size,), U8) for size in sizes) for sizes in self._sizes]
        constants = np.array(self.SMALL_NUMBERS, np.int32).tobytes()
        return Executable(
            "sketch", target, *types, tuple(thunks), tuple(loaders), constants, self._arena_bytes, aliases
        )


def matrices(memory, layout, batch):
    """A view of the bytes in `memory`."""
    strides = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray((batch, layout.rows, layout.columns), layout.dtype, memory, 0, strides)


def exact_product(call, operands):
    """The value of a `Matmul` in double precision, from the bytes of its operands."""
    wide = np.complex128 if call.d.dtype.kind == "c" else np.float64
    a, b = (matrices(memory, layout, call.batch).astype(wide) for memory, layout in zip(operands, (call.a, call.b)))
    total = call.alpha * (a @ b)
    if call.scaled:
        total *= operands[2 + (call.beta != 0)].view(np.float32)[0]
    if call.beta:
        total += call.beta * matrices(operands[2], call.d, call.batch).astype(wide)
    if call.bias:
        total += operands[-1].view(call.d.dtype)[: call.d.columns].astype(wide)
    if call.activation == "gelu":
        return total * (1 + np.tanh(np.sqrt(2 / np.pi) * (total + 0.044715 * total**3))) / 2
    return np.maximum(total, 0) if call.activation == "relu" else total


def run_in_order(thunks, allocations):
    def view(slice, dtype=np.uint8):
        return allocations[slice.allocation][slice.offset : slice.offset + slice.size].view(dtype)

    for thunk in thunks:
        match thunk:
            case KernelThunk(spec=KernelSpec(name="below", buffers=(counter, predicate), scalars=(limit,))):
                view(predicate)[0] = 128 * (view(counter, np.uint32)[0] < limit)
            case KernelThunk(spec=spec):
                a, b, out = (view(buffer, np.uint32) for buffer in spec.buffers)
                out[:] = 3 * a + b + np.uint32(spec.scalars[1])
            case CopyThunk():
                view(thunk.destination)[:] = view(thunk.source)
            case LibraryThunk(call=call):
                result = matrices(view(thunk.results[0]), call.d, call.batch)
                result[...] = exact_product(call, [view(operand) for operand in thunk.operands])
            case RepeatThunk():
                run_in_order(thunk.body * thunk.count, allocations)
            case WhileThunk():
                run_in_order(thunk.condition, allocations)
                while view(thunk.predicate)[0]:
                    run_in_order(thunk.body + thunk.condition, allocations)
            case CaseThunk(branches=branches):
                index = view(thunk.index, np.int32)[0]
                run_in_order(branches[index if 0 <= index < len(branches) else -1], allocations)


class Rig:
    """Owns the device memory of one test."""

    def __init__(self, device):
        self.device, self.target, self.random = device, device.target, np.random.default_rng(0)
        self._owned = []

    def close(self):
        self._owned.clear()

    def allocate(self, size):
        self._owned.append(self.device.pool.allocate(size))
        return self._owned[-1].address

    def write(self, address, array):
        self.device.upload(address, array.ctypes.data, array.nbytes)

    def read(self, address, size):
        array = np.empty(size, np.uint8)
        self.device.download(array.ctypes.data, address, size)
        return array

    def noise(self, size):
        return np.frombuffer(self.random.bytes(size), np.uint8).copy()

    def addresses(self, executable):
        """A new set of them."""
        addresses = [self.allocate(type.nbytes) for type in executable.parameters + executable.results]
        for result, parameter in executable.aliases:
            addresses[len(executable.parameters) + result] = addresses[parameter]
        return addresses

    def launch(self, program, addresses):
        """As the plugin does. Says whether the shortcut served."""
        table, status = np.array(addresses, np.uint64), DECLINED
        if shortcut := program.shortcut:
            function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(shortcut.function)
            status = function(shortcut.argument, table.ctypes.data)
        if status == DECLINED:
            program.launch(table.ctypes.data)
        elif status:
            shortcut.fail(status)
        return status == 0

    def start(self, program, addresses, fill=None):
        """Enqueue a run on new data from `fill(size)`, and return what must then be at each address."""
        executable, fill = program.executable, fill or self.noise
        sizes = [type.nbytes for type in executable.parameters + executable.results]
        contents = {address: fill(size) for address, size in zip(addresses, sizes)}
        for address, array in contents.items():
            self.write(address, array)
        self.launch(program, addresses)
        private = [np.frombuffer(executable.constants, np.uint8), np.zeros(executable.arena_bytes, np.uint8)]
        run_in_order(executable.thunks, [contents[address] for address in addresses] + private)
        return contents

    def expect(self, contents, when=""):
        for position, (address, array) in enumerate(contents.items()):
            np.testing.assert_array_equal(self.read(address, array.size), array, f"buffer {position} {when}")

    def check(self, sketch, thunks, fill=None, **options):
        """Run at one set of addresses twice, at a second, with one address moved, and at sets that alternate."""
        program = self.device.load(sketch.executable(self.target, thunks, **options))
        first, second = self.addresses(program.executable), self.addresses(program.executable)
        mixed = [first[-1] if address == second[-1] else address for address in second]
        for launch, addresses in enumerate([first, first, second, mixed, first, second]):
            self.expect(self.start(program, addresses, fill), f"after launch {launch}")
        return program


def random_thunks(random, sketch, writable, count, depth):
    """Work on overlapping ranges of the parameters and of `writable`, all of 512 bytes."""

    def ranges():
        size = 4 * random.choice([1, 7, 16, 40])
        out = part(random.choice(writable), 4 * random.randrange(129 - size // 4), size)
        places = (random.choice(writable + sketch.parameters[1:]) for _ in itertools.count())
        sources = (part(place, 4 * random.randrange(129 - size // 4), size) for place in places)
        return *itertools.islice((source for source in sources if not source.overlaps(out)), 2), out

    def inner():
        return random_thunks(random, sketch, writable, random.randrange(4), depth - 1)

    thunks = []
    for _ in range(count):
        a, b, out = ranges()
        kind = random.choice(["mix"] * 6 + ["update", "copy"] * 2 + ["repeat", "while", "case"] * bool(depth))
        if kind in ("mix", "update"):
            options = {"early": random.random() < 0.8, "delay": random.choice([0, 0, 5000])}
            thunks.append(mix(out if kind == "update" else a, b, out, random.randrange(100), **options))
        elif kind == "copy":
            thunks.append(CopyThunk(a, out))
        elif kind == "repeat":
            thunks.append(RepeatThunk(random.randrange(4), inner()))
        elif kind == "while":
            thunks += sketch.loop(random.randrange(3), lambda counter: (CaseThunk(counter, (inner(), inner())),))
        else:
            index = sketch.number(random.choice(sketch.SMALL_NUMBERS))
            thunks.append(CaseThunk(index, tuple(inner() for _ in range(random.randint(1, 3)))))
    return tuple(thunks)
