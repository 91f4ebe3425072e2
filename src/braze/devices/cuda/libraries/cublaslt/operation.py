"""A problem in the library's own descriptors: lists its algorithms, and enqueues one."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from braze.devices.cuda.libraries.cublaslt.library import (
    DATA_TYPES,
    Description,
    NotSupportedError,
    bindings,
    call,
    read_algorithm,
)
from braze.devices.cuda.libraries.cublaslt.problem import Layout, Problem, Transpose, require
from braze.errors import DeviceError
from braze.ir.types import U8
from braze.runtime.executable.kernel import ALIGNMENT

_COMPUTE_TYPES = {"f16": 64, "f32": 68, "f64": 70, "i32": 72, "f32_via_f16": 74, "f32_via_bf16": 75, "tf32": 77}
"""cublasComputeType_t."""
_PLAIN, _TRANSPOSED, _CONJUGATED = range(3)
"""cublasOperation_t."""
_POINTERS = {
    **{f"{letter}_scale": f"{letter.upper()}_SCALE_POINTER" for letter in "abcd"},
    "bias": "BIAS_POINTER",
    "bias_gradient": "BIAS_POINTER",
    "aux": "EPILOGUE_AUX_POINTER",
    "amax": "AMAX_D_POINTER",
}
"""The buffers whose addresses are part of the descriptor."""
_SWAPPED = {"a": "b", "b": "a", "a_scale": "b_scale", "b_scale": "a_scale", "bgrada": "bgradb", "bgradb": "bgrada"}
_FEW_CANDIDATES = 4
_CONFIGURATION = {"tile": "TILE_ID", "stages": "STAGES_ID", "cluster": "CLUSTER_SHAPE_ID"}
_ENUMERATIONS = {"tile": "MatmulTile", "stages": "MatmulStages", "cluster": "ClusterShape"}


@dataclass(frozen=True)
class Algorithm:
    """A kernel of the library and its settings. It suits the problem that it was listed for."""

    data: bytes = field(repr=False)
    workspace_bytes: int

    def __reduce__(self) -> tuple[type, tuple[bytes, int]]:
        """Without `address`, which means nothing in another process."""
        return Algorithm, (self.data, self.workspace_bytes)

    @cached_property
    def address(self) -> int:
        return np.frombuffer(self.data, np.uint64).ctypes.data

    @property
    def numerics(self) -> int:
        """The library's flags for the instructions and the types that it computes with."""
        return read_algorithm(self.address, "cap", "NUMERICAL_IMPL_FLAGS")

    @property
    def splits(self) -> int:
        """Into how many parts it cuts the sum."""
        return max(1, read_algorithm(self.address, "config", "SPLITK_NUM"))

    def __str__(self) -> str:
        parts = [f"algorithm {read_algorithm(self.address, 'config', 'ID')}"]
        for word, attribute in _CONFIGURATION.items():
            if number := read_algorithm(self.address, "config", attribute):
                names = {int(each): each.name.partition("_")[2] for each in getattr(bindings(), _ENUMERATIONS[word])}
                parts.append(f"{word} {names.get(number, number)}")
        return ", ".join(parts + [f"{self.splits} splits"] * (self.splits > 1))


def alignment_of(start: int, layout: Layout) -> int:
    """What holds for every matrix of a batch that starts at an address, or at an offset in an allocation."""
    return math.gcd(ALIGNMENT, start, layout.batch_stride * layout.dtype.itemsize)


class Operation:
    """Addresses and alignments come in the order of the problem's `buffers`. Any thread may call it."""

    def __init__(self, handle: int, problem: Problem, alignments: Sequence[int]) -> None:
        self.problem, self.alignments, self._handle = problem, tuple(alignments), handle
        self._lock = threading.Lock()
        descriptor, renamed = problem.descriptor, _SWAPPED if problem.swaps_operands else {}
        positions = {renamed.get(name, name): position for position, name in enumerate(problem.buffers)}
        self._matrices = [positions.get(name, positions["d"]) for name in "abcd"]
        self._omits_c = "c" not in positions and problem.addend != problem.d  # D stands in only if it is laid out alike
        self._pointers = {_POINTERS[name]: position for name, position in positions.items() if name in _POINTERS}
        self._device_scalars = [positions[name] for name in ("alpha", "beta") if name in positions]
        scalars = np.array([problem.alpha, problem.beta], complex)
        self._scalars = (scalars if problem.scale_type.kind == "c" else scalars.real).astype(problem.scale_type)
        self._host_scalars = [self._scalars.ctypes.data, self._scalars[1:].ctypes.data]

        epilogue = renamed.get(descriptor.epilogue, descriptor.epilogue)
        operands = list(zip(problem.factors, (descriptor.transpose_a, descriptor.transpose_b)))
        first, second = reversed(operands) if problem.swaps_operands else operands
        a, b, d = map(self._matrix, (first[0], second[0], problem.d))
        self._layouts = [a, b, d if problem.addend == problem.d else self._matrix(problem.addend), d]
        self._descriptor = Description("matmul_desc", _COMPUTE_TYPES[problem.compute], DATA_TYPES[problem.scale_type])
        number = bindings().Epilogue["DEFAULT" if epilogue == "none" else epilogue.upper()]
        self._descriptor.set(TRANSA=self._operation(*first), TRANSB=self._operation(*second))
        self._descriptor.set(EPILOGUE=number, **self._settings())

    def _operation(self, factor: Layout, transpose: Transpose) -> int:
        """The library transposes a factor whose order is not D's."""
        if factor.order == self.problem.d.order:
            return _PLAIN
        return _CONJUGATED if transpose == "conjugate" and factor.dtype.kind == "c" else _TRANSPOSED

    def _matrix(self, layout: Layout) -> Description:
        lines, length = layout.lines
        described = Description("matrix_layout", DATA_TYPES[layout.dtype], length, lines, layout.leading_stride)
        if self.problem.d.batch > 1:
            described.set(BATCH_COUNT=self.problem.d.batch, STRIDED_BATCH_OFFSET=layout.batch_stride)
        return described

    def _settings(self) -> dict[str, int]:
        """The attributes that differ from the library's defaults."""
        buffers, descriptor = self.problem.buffers, self.problem.descriptor
        settings = {"FAST_ACCUM": int(descriptor.fast_accumulation), "POINTER_MODE": int(bool(self._device_scalars))}
        if aux := buffers.get("aux"):
            unit = 8 if aux.dtype == U8 else 1  # a mask's strides count bits
            settings["EPILOGUE_AUX_LD"] = aux.leading_stride * unit
            settings["EPILOGUE_AUX_BATCH_STRIDE"] = aux.batch_stride * unit
            if aux.dtype not in (U8, self.problem.d.dtype):
                settings["EPILOGUE_AUX_DATA_TYPE"] = DATA_TYPES[aux.dtype]
        if bias := buffers.get("bias") or buffers.get("bias_gradient"):
            settings["BIAS_BATCH_STRIDE"] = bias.batch_stride
            if bias.dtype != self.problem.d.dtype:
                settings["BIAS_DATA_TYPE"] = DATA_TYPES[bias.dtype]
        return {name: value for name, value in settings.items() if value}

    def _ask(self, function: str, *arguments: int) -> None:
        """The library looks at the alignment of the descriptor's addresses, but does not follow them."""
        with self._lock:
            self._descriptor.set(**{name: 16 * ALIGNMENT + self.alignments[at] for name, at in self._pointers.items()})
            call(function, self._handle, *(each.handle for each in (self._descriptor, *self._layouts)), *arguments)

    def algorithms(self, count: int, workspace_limit: int) -> list[Algorithm]:
        """Up to `count`, in the order of the library's estimates. Raises `NotSupportedError` if there are none."""
        require(count >= 1 and workspace_limit >= 0, "the count must be positive, and the workspace limit not negative")
        lt, preference = bindings(), Description("matmul_preference")
        if self.problem.descriptor.amax:  # some split kernels leave it at zero, and none splits without a workspace
            workspace_limit = 0
        # The other schemes round the partial sums of a split product to the result's type.
        preference.set(MAX_WORKSPACE_BYTES=workspace_limit, REDUCTION_SCHEME_MASK=lt.ReductionScheme.COMPUTE_TYPE)
        preference.set(**{f"MIN_ALIGNMENT_{x}_BYTES": self.alignments[at] for x, at in zip("ABCD", self._matrices)})
        room = max(count, _FEW_CANDIDATES)  # since some may be listed as failed
        results, found = np.zeros(room, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        try:
            self._ask("matmul_algo_get_heuristic", preference.handle, room, results.ctypes.data, found.ctypes.data)
        except NotSupportedError:
            found[0] = 0
        except DeviceError as error:
            raise DeviceError(f"{error}, for {self.problem}") from None
        listed = (result for result in results[: found[0]] if result["state"] == 0)
        usable = [Algorithm(result["algo"].tobytes(), int(result["workspace_size"])) for result in listed]
        if not usable:
            raise NotSupportedError(f"cuBLASLt has no algorithm on this GPU for {self.problem}")
        return usable[:count]

    def accepts(self, algorithm: Algorithm) -> bool:
        """Whether the library would run an algorithm that was listed elsewhere, within its stated workspace."""
        result = np.zeros(1, bindings().matmul_heuristic_result_dtype)
        try:
            self._ask("matmul_algo_check", algorithm.address, result.ctypes.data)
        except DeviceError:
            return False
        return result["state"][0] == 0 and result["workspace_size"][0] <= algorithm.workspace_bytes

    def enqueue(self, algorithm: Algorithm, addresses: Sequence[int], workspace: int, stream: int) -> None:
        a, b, c, d = ((addresses[at], layout.handle) for at, layout in zip(self._matrices, self._layouts))
        if self._omits_c:
            c = 0, c[1]
        alpha, beta = [addresses[at] for at in self._device_scalars] or self._host_scalars
        means = (algorithm.address, workspace, algorithm.workspace_bytes, stream)
        with self._lock:
            self._descriptor.set(**{name: addresses[at] for name, at in self._pointers.items()})
            call("matmul", self._handle, self._descriptor.handle, alpha, *a, *b, beta, *c, *d, *means)
