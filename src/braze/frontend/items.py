"""What a StableHLO value becomes: a tensor, a pair of tensors for a complex one, or a tuple of items.

The graph knows only real tensors, so items are flattened on their way into it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from braze.ir import build, movement
from braze.ir.graph import Value
from braze.ir.types import C64, C128, F32, DType, Shape, TensorType, component_type, kind


@dataclass(frozen=True, slots=True)
class Complex:
    real: Value
    imag: Value

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def dtype(self) -> DType:
        return C64 if self.real.dtype == F32 else C128

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


Tensor = Value | Complex
Item = Tensor | tuple["Item", ...]
ItemType = TensorType | tuple["ItemType", ...]


def leaves(nested: Iterable[Any]) -> list[Any]:
    """The tensors in items, or the tensor types in item types."""
    return [leaf for entry in nested for leaf in (leaves(entry) if isinstance(entry, tuple) else (entry,))]


def parts(tensor: Tensor) -> tuple[Value, ...]:
    return (tensor.real, tensor.imag) if isinstance(tensor, Complex) else (tensor,)


def flatten(items: Iterable[Item]) -> list[Value]:
    """The real tensors that hold the data of `items`. Empty ones and tokens hold none."""
    return [part for tensor in leaves(items) if 0 not in tensor.shape for part in parts(tensor)]


def flat_types(types: Iterable[ItemType]) -> list[TensorType]:
    """The types of what `flatten` returns."""
    return [
        TensorType(type.shape, component_type(type.dtype))
        for type in leaves(types)
        if type.size
        for _ in range(2 if kind(type.dtype) == "complex" else 1)
    ]


def assemble(types: Iterable[ItemType], tensor_of: Callable[[TensorType], Tensor]) -> list[Item]:
    """Items of the given types, from a tensor for each leaf."""
    return [tuple(assemble(type, tensor_of)) if isinstance(type, tuple) else tensor_of(type) for type in types]


def undefined(type: TensorType) -> Tensor:
    part = build.undefined(TensorType(type.shape, component_type(type.dtype)))
    return Complex(part, part) if kind(type.dtype) == "complex" else part


def unflatten(types: Iterable[ItemType], values: Iterable[Value]) -> list[Item]:
    """Undoes `flatten`. Given an iterator, it takes only the values that it needs."""
    remaining: Iterator[Value] = iter(values)

    def take(type: TensorType) -> Tensor:
        if not type.size:
            return undefined(type)
        return Complex(next(remaining), next(remaining)) if kind(type.dtype) == "complex" else next(remaining)

    return assemble(types, take)


def partwise(function: Callable[..., Value]) -> Callable[..., Tensor]:
    """Lift a function that treats the parts of complex arguments separately. Both calls see the other arguments."""

    @wraps(function)
    def lifted(*arguments: Any) -> Tensor:
        if Complex not in map(type, arguments):
            return function(*arguments)
        columns = [parts(each) if isinstance(each, Complex) else (each, each) for each in arguments]
        return Complex(*(function(*row) for row in zip(*columns)))

    return lifted


def convert(tensor: Tensor, dtype: DType) -> Tensor:
    """A real type takes the real part."""
    real = build.convert(parts(tensor)[0], component_type(dtype))
    if kind(dtype) != "complex":
        return real
    if isinstance(tensor, Complex):
        return Complex(real, build.convert(tensor.imag, real.dtype))
    return Complex(real, build.full(real.shape, 0, real.dtype))


def stack(values: Sequence[Value], axis: int) -> Value:
    shape = values[0].shape
    return movement.concatenate([movement.reshape(value, (*shape[:axis], 1, *shape[axis:])) for value in values], axis)


def unstack(value: Value) -> list[Value]:
    """The slices along the last axis."""
    *shape, count = value.shape
    return [movement.reshape(movement.slice_axis(value, len(shape), range(i, i + 1)), (*shape,)) for i in range(count)]


def interleaved(tensor: Tensor) -> Value:
    """A tensor as it lies in memory: a complex one gains a last axis for its parts."""
    return stack(parts(tensor), len(tensor.shape)) if isinstance(tensor, Complex) else tensor


def deinterleaved(value: Value, dtype: DType) -> Tensor:
    return Complex(*unstack(value)) if kind(dtype) == "complex" else value


def from_memory(types: Sequence[ItemType], values: Sequence[Value]) -> list[Item]:
    """Makes items from a value for each tensor, in which the parts of complex numbers are interleaved."""
    remaining = iter(values)

    def tensor(type: TensorType) -> Tensor:
        value = next(remaining)
        return deinterleaved(value, type.dtype) if type.size else undefined(type)

    return assemble(types, tensor)
