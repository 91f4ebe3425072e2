"""The rules of a GPU that an executable can break before it runs. Each check yields what is wrong."""

from collections.abc import Iterator

from braze.errors import DeviceError
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Argument, KernelSpec, LoaderSpec
from braze.runtime.executable.launch_checks import broken_promises, copy_problems
from braze.runtime.executable.thunks import CopyThunk, KernelThunk, LibraryThunk, accesses, leaves
from braze.runtime.libraries.matmul import Matmul
from braze.runtime.target import Target


def check_executable(executable: Executable, target: Target) -> None:
    reused = {parameter for _, parameter in executable.aliases}
    kept = set(range(len(executable.parameters))) - executable.donated - reused
    read_only = {parameter: f"parameter {parameter}, which is not donated" for parameter in kept}
    read_only[executable.constants_allocation] = "the constants"
    for thunk in leaves(executable.thunks):
        problems = [f"writes {read_only[s.allocation]}" for s in accesses(thunk)[1] if s.allocation in read_only]
        match thunk:
            case KernelThunk(kernel, spec):
                subject = f"kernel {spec.name}"
                problems += _check_launch(executable.kernels[kernel], spec, target)
            case CopyThunk():
                subject = "a copy"
                problems += copy_problems(thunk)
            case LibraryThunk(call):
                subject = f"a {type(call).__name__}"
                problems += _check_matmul(call, thunk) if isinstance(call, Matmul) else ()
        if problems:
            raise DeviceError(f"In {executable.name}, {subject} {'; '.join(problems)}")


def _check_launch(loader: LoaderSpec, spec: KernelSpec, target: Target) -> Iterator[str]:
    """Beyond what every device checks."""
    if spec.work.cluster[1:] != (1, 1):
        yield f"has clusters of {spec.work.cluster}, but only those along x are simulated"
    if spec.cooperative and spec.work.group_count > target.cores:
        yield f"is cooperative with {spec.work.group_count} blocks, but only {target.cores} are sure to run at once"
    if not loader.contract:
        yield from broken_promises([Argument(i not in spec.invariant) for i in range(len(spec.buffers))], spec)


def _check_matmul(matmul: Matmul, thunk: LibraryThunk) -> Iterator[str]:
    a, b, d = matmul.a, matmul.b, matmul.d
    layouts, slices = matmul.buffer_layouts, thunk.operands + thunk.results
    if (len(thunk.operands), len(thunk.results)) != (len(layouts) - 1, 1):
        yield f"needs a slice for each of {', '.join(layouts)}"
        return
    if (a.rows, a.columns, b.columns) != (d.rows, b.rows, d.columns):
        yield f"multiplies {a.rows}x{a.columns} by {b.rows}x{b.columns} into {d.rows}x{d.columns}"
    if matmul.bias and d.order != "row":
        yield "has a bias, but D is not row-major"
    if problem := matmul.byte_product_problem([slice.offset for slice in slices]):
        yield f"breaks the rule that {problem}"
    if matmul.batch > 1 and d.batch_stride == 0:
        yield "writes its whole batch to one matrix"
    for (name, layout), slice in zip(layouts.items(), slices):
        if (span := layout.span_bytes(matmul.batch)) > slice.size:
            yield f"goes out of bounds: {name} spans {span} bytes, but its slice has {slice.size}"
        if slice.offset % layout.dtype.itemsize:
            yield f"has {name} at offset {slice.offset}, which is not aligned to its elements"
        if layout.leading_stride < (length := layout.lines[1]):
            yield f"gives {name} a leading stride of {layout.leading_stride}, less than its {layout.order}s' {length}"
        if name != "D" and slice.overlaps(slices[-1]) and (name, slice.offset) != ("C", slices[-1].offset):
            yield f"writes D over {name}"
