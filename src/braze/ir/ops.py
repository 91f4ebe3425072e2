"""The operations, with their typing rules. No operation broadcasts: that takes a `View`."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from braze.errors import InvalidProgramError
from braze.ir.functions import CASTS, Fn
from braze.ir.graph import Graph, Op
from braze.ir.indexing import IndexMap
from braze.ir.interning import Record
from braze.ir.types import BOOL, I32, I64, U32, DType, TensorType, bit_width, kind

Types = Sequence[TensorType]
Results = tuple[TensorType, ...]
Precision = Literal["default", "tf32", "full"]
"""For float32 operands of a product: whether TF32 is left to the compiler, asked for, or forbidden."""

_SAMPLED = 4096


def require(condition: object, op: Op, message: str, operands: Types) -> None:
    if not condition:
        raise InvalidProgramError(f"{op.name}({', '.join(map(str, operands))}): {message}")


def _scalars(types: Types) -> list[TensorType]:
    return [TensorType((), type.dtype) for type in types]


def _has_signature(graph: Graph, parameters: Types, results: Types) -> bool:
    found = [[value.type for value in values] for values in (graph.parameters, graph.results)]
    return found == [list(parameters), list(results)]


def _require_one_shape(op: Op, operands: Types) -> None:
    require(all(type.shape == operands[0].shape for type in operands), op, "shapes differ", operands)


def _require_combiner(op: Op, combiner: Graph, operands: Types) -> None:
    scalars = _scalars(operands)
    require(_has_signature(combiner, scalars * 2, scalars), op, "the combiner has other types", operands)


def _require_starts(op: Op, index_map: IndexMap, starts: Types) -> None:
    fit = all(start.shape == index_map.shape and start.dtype in (I32, I64) for start in starts)
    require(fit and len(starts) == len(index_map.starts), op, "indices must be signed, of the map's shape", starts)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    array: np.ndarray = field(repr=False)

    def result_types(self, operands: Types) -> Results:
        return (TensorType(self.array.shape, self.array.dtype),)

    @property
    def data(self) -> memoryview:
        """Its bytes, without a copy if they are in order."""
        return np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data

    @cached_property
    def _sample(self) -> tuple[object, ...]:
        """All of a small array. A large one is read in full only if another looks like it."""
        step = self.array.size // _SAMPLED | 1
        return self.array.shape, self.array.dtype, (self.array.flat[::step] if step > 1 else self.array).tobytes()

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or self._sample != other._sample:
            return False
        return self.array.size < 2 * _SAMPLED or self.array is other.array or self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._sample)


@dataclass(frozen=True)
class Undefined(Op):
    """A tensor that may hold anything. Every empty tensor is one."""

    type: TensorType

    def result_types(self, operands: Types) -> Results:
        return (self.type,)


@dataclass(frozen=True)
class Iota(Op):
    """Each element is the value of the map there, as an int32 or int64."""

    map: IndexMap
    dtype: DType

    def result_types(self, operands: Types) -> Results:
        require(self.dtype in (I32, I64), self, "the type must be int32 or int64", operands)
        return (TensorType(self.map.shape, self.dtype),)


@dataclass(frozen=True, eq=False)
class Elementwise(Op, Record):
    fn: Fn
    dtype: DType
    """The type of the result."""
    narrow: bool = False
    """The program asked for this in a float of 16 bits or fewer, so it needs only that accuracy."""
    recurs = True

    @property
    def name(self) -> str:
        return self.fn.label

    def result_types(self, operands: Types) -> Results:
        fn, dtype = self.fn, self.dtype
        require(len(operands) == fn.arity, self, f"takes {fn.arity} operands", operands)
        last = operands[-1]
        if fn is Fn.SELECT:
            fit = operands[0].dtype == BOOL and operands[0].shape == last.shape and operands[1] == last
        else:
            fit = operands.count(last) == len(operands)
        require(fit and kind(last.dtype) in fn.kinds, self, "the operand types do not suit", operands)
        require(fn is not Fn.THREEFRY or last.dtype == U32, self, "the words must be uint32", operands)
        if fn is Fn.BITCAST:
            require(bit_width(last.dtype) == bit_width(dtype), self, "widths differ", operands)
        elif fn not in CASTS:
            require(dtype == fn.result_type(last.dtype), self, "wrong result type", operands)
        return (TensorType(last.shape, dtype),)


@dataclass(frozen=True, eq=False)
class View(Op, Record):
    """result[i] = operand.flat[map(i)]: every broadcast, reshape, transpose, slice, reversal and window."""

    map: IndexMap
    recurs = True

    def result_types(self, operands: Types) -> Results:
        require(len(operands) == 1 and not self.map.starts, self, "takes one operand", operands)
        return (TensorType(self.map.shape, operands[0].dtype),)


@dataclass(frozen=True)
class Gather(Op):
    """result[i] = table.flat[map(i, starts[0][i], ...)], for operands table, *starts."""

    map: IndexMap

    def result_types(self, operands: Types) -> Results:
        _require_starts(self, self.map, operands[1:])
        return (TensorType(self.map.shape, operands[0].dtype),)


@dataclass(frozen=True)
class Scatter(Op):
    """For operands *bases, *updates, mask, *starts: wherever mask[i] holds, the elements of the bases at
    map(i, starts[0][i], ...) become combiner(those elements, updates[i]). Returns the new bases.
    """

    map: IndexMap
    combiner: Graph | None
    """None replaces the element; of colliding updates, any one then wins."""
    unique: bool
    """No two unmasked updates share a position."""

    def partition(self, operands: Sequence) -> tuple[Sequence, Sequence, Sequence]:
        """The bases, the updates, and the mask followed by the starts."""
        count = (len(operands) - len(self.map.starts) - 1) // 2
        return operands[:count], operands[count : 2 * count], operands[2 * count :]

    def result_types(self, operands: Types) -> Results:
        bases, updates, (mask, *starts) = self.partition(operands)
        _require_one_shape(self, bases)
        _require_starts(self, self.map, starts)
        wanted = [TensorType(self.map.shape, type.dtype) for type in bases] + [TensorType(self.map.shape, BOOL)]
        require([*updates, mask] == wanted, self, "updates and mask must have the map's shape", operands)
        if self.combiner:
            _require_combiner(self, self.combiner, bases)
        return tuple(bases)


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def result_types(self, operands: Types) -> Results:
        def others(type: TensorType) -> tuple[object, ...]:
            return type.shape[: self.axis], type.shape[self.axis + 1 :], type.dtype

        require(len(set(map(others, operands))) == 1, self, "the other dimensions differ", operands)
        shape = list(operands[0].shape)
        shape[self.axis] = sum(type.shape[self.axis] for type in operands)
        return (TensorType(tuple(shape), operands[0].dtype),)


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces along `axes`, for operands *inputs, *identities (scalars). Elements and identities are combined in any
    order, the identities any number of times. The combiner takes all accumulators, then all elements.
    """

    axes: tuple[int, ...]
    combiner: Graph
    recurs = True

    def result_types(self, operands: Types) -> Results:
        inputs, identities = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        _require_one_shape(self, inputs)
        _require_combiner(self, self.combiner, inputs)
        require(list(identities) == _scalars(inputs), self, "needs a scalar identity for each input", operands)
        require(self.axes == tuple(sorted(set(self.axes))), self, "axes must ascend", operands)
        shape = tuple(extent for axis, extent in enumerate(inputs[0].shape) if axis not in self.axes)
        return tuple(TensorType(shape, type.dtype) for type in inputs)


@dataclass(frozen=True)
class Scan(Op):
    """Inclusive prefixes along an axis, under an associative combiner."""

    axis: int
    combiner: Graph
    wide: bool = False
    """Whether float32 elements must be combined in float64, so that their grouping hardly matters."""

    def result_types(self, operands: Types) -> Results:
        _require_one_shape(self, operands)
        _require_combiner(self, self.combiner, operands)
        return tuple(operands)


@dataclass(frozen=True)
class Sort(Op):
    """A stable sort of all operands together. `less` takes all of one element, then all of the other."""

    axis: int
    less: Graph

    def result_types(self, operands: Types) -> Results:
        _require_one_shape(self, operands)
        fits = _has_signature(self.less, _scalars(operands) * 2, [TensorType((), BOOL)])
        require(fits, self, "the comparator has other types", operands)
        return tuple(operands)


@dataclass(frozen=True)
class Dot(Op):
    """[batch, m, k] times [batch, k, n], of one element type or two of float8. Sums have at least float32."""

    dtype: DType
    precision: Precision = "default"

    def result_types(self, operands: Types) -> Results:
        left, right = operands
        fit = len(left.shape) == len(right.shape) == 3 and left.shape[::2] == right.shape[:2]
        require(
            fit and (left.dtype == right.dtype or left.dtype.itemsize == right.dtype.itemsize == 1),
            self,
            "the operands do not multiply",
            operands,
        )
        return (TensorType((*left.shape[:2], right.shape[2]), self.dtype),)


@dataclass(frozen=True)
class While(Op):
    """A loop, for operands *carries, *invariants. Both graphs take them all; the body returns the next carries."""

    condition: Graph
    body: Graph
    trip_count: int | None = None
    """The number of iterations, if that is known."""

    def result_types(self, operands: Types) -> Results:
        carries = operands[: len(self.body.results)]
        require(_has_signature(self.condition, operands, [TensorType((), BOOL)]), self, "bad condition", operands)
        require(_has_signature(self.body, operands, carries), self, "the body has other types", operands)
        return tuple(carries)


@dataclass(frozen=True)
class Case(Op):
    """Runs one branch, for operands index, *arguments. An index that is out of range runs the last branch."""

    branches: tuple[Graph, ...]

    def result_types(self, operands: Types) -> Results:
        results = tuple(result.type for result in self.branches[0].results)
        require(operands[0] == TensorType((), I32), self, "the index must be an int32 scalar", operands)
        fit = all(_has_signature(branch, operands[1:], results) for branch in self.branches)
        require(fit, self, "the branches have other types", operands)
        return results


@dataclass(frozen=True)
class Barrier(Op):
    """Returns its operands. No work moves or merges across it, which rematerialisation relies on."""

    def result_types(self, operands: Types) -> Results:
        return tuple(operands)


@dataclass(frozen=True)
class Sink(Barrier):
    """A barrier whose operands are computed even if nothing uses them."""

    has_effect = True
