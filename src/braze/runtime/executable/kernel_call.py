"""A call of a user's kernel, and the attributes in which a program carries it."""

import base64
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from braze.errors import InvalidProgramError
from braze.ir.types import dtype_named, kind
from braze.runtime.executable.file_format import deserialise, serialise
from braze.runtime.executable.kernel import Extent3, KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.parameters import WORD_BYTES, Scalar
from braze.runtime.registry import BY_NAME

Number = int | float | np.generic

_unsavable: WeakValueDictionary[str, LoaderSpec] = WeakValueDictionary()
"""By a token that no other program, and no other process, has."""


@dataclass(frozen=True)
class KernelCall:
    """What is None is taken from the kernel, once the target has chosen one."""

    kernel: LoaderSpec | str
    groups: Extent3 | None
    cover: int | None
    items: Extent3 | None
    cluster: Extent3 | None
    scalars: tuple[tuple[str, str], ...]
    """Scalars as `spelled` gives them. As numbers they would compare equal across types, and signs of zero."""
    scratch_bytes: int | None
    cooperative: bool
    aliases: tuple[tuple[int, int], ...]

    def attributes(self) -> dict[str, str]:
        """They hold the kernel's code where they can, so that whatever identifies the program covers it."""
        launch = {"launch": json.dumps([getattr(self, field.name) for field in fields(self)[1:]])}
        if isinstance(self.kernel, str):
            return launch | {BY_NAME: self.kernel}
        if self.kernel.is_savable:
            return launch | {"loader": base64.b64encode(serialise(self.kernel)).decode()}
        _unsavable[token := secrets.token_hex()] = self.kernel
        return launch | {"token": token}

    @staticmethod
    def from_attributes(attributes: Mapping[str, Any]) -> "KernelCall":
        kernel: LoaderSpec | str | None
        try:
            if "loader" in attributes:
                kernel = deserialise(base64.b64decode(attributes["loader"]), LoaderSpec)
            elif not (kernel := attributes.get(BY_NAME) or _unsavable.get(attributes["token"])):
                raise InvalidProgramError("The program calls a kernel that existed only in the process that traced it")
            return KernelCall(kernel, *_tuples(json.loads(attributes["launch"])))
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidProgramError("The call of a kernel has the wrong attributes") from error


def _tuples(nested: Any) -> Any:
    return tuple(map(_tuples, nested)) if isinstance(nested, list) else nested


def spelled(number: object) -> tuple[str, str]:
    """A number's type and its value, as text. NumPy's types, in capitals, stay apart from Python's."""
    if isinstance(number, np.generic | np.ndarray) and not number.shape and number.itemsize <= WORD_BYTES:
        if number.dtype.kind in "biufcV":
            return number.dtype.name.upper(), number.tobytes().hex()
    elif isinstance(number, int | float):
        return ("int", str(int(number))) if isinstance(number, int) else ("float", number.hex())
    advice = "pass an array, or anything that is traced, as an operand"
    raise InvalidProgramError(f"A kernel's scalar is a Python or NumPy number, not a {type(number).__name__}: {advice}")


def unspelled(type: str, text: str) -> Number:
    if type in ("int", "float"):
        return int(text) if type == "int" else float.fromhex(text)
    return np.frombuffer(bytes.fromhex(text), dtype_named(type.lower()))[0]


def buffers_of(reads: Sequence[Slice], writes: Sequence[Slice]) -> tuple[Slice, ...]:
    for buffer in (buffers := (*reads, *writes)):
        if not isinstance(buffer, Slice):
            raise InvalidProgramError(f"A kernel's buffer is a Slice, such as an operand's .slice, not {buffer}")
    return buffers


def launch_spec(
    loader: LoaderSpec,
    work: WorkDimensions,
    reads: Sequence[Slice],
    writes: Sequence[Slice],
    scalars: Sequence[Number] = (),
    *,
    scratch_bytes: int = 0,
    cooperative: bool = False,
) -> KernelSpec:
    """Its buffers are `reads`, which are invariant, and then `writes`, which the kernel may read too."""
    buffers, work = buffers_of(reads, writes), WorkDimensions.of(work.groups, work.items, work.cluster)
    name, words = loader.entry.rpartition(".")[2], _scalar_words(loader, len(buffers), scalars)  # "kernel.x" on a CPU
    return KernelSpec(name, work, buffers, frozenset(range(len(reads))), words, scratch_bytes, cooperative)


def _scalar_words(loader: LoaderSpec, buffers: int, numbers: Sequence[Number]) -> tuple[int, ...]:
    """The bits of each scalar, in the type of its parameter where that is known."""
    contract = loader.contract
    parameters: dict[int, tuple[int | None, int]] = {}
    """For a scalar, the parameter that it fills, and its size."""
    if isinstance(loader.packing, tuple):
        for index, parts in enumerate(loader.packing):
            whole = index if len(parts) == 1 else None
            parameters |= {part.index: (whole, part.size) for part in parts if isinstance(part, Scalar)}
    elif loader.packing is None and contract and contract.parameter_sizes:
        parameters = {index - buffers: (index, size) for index, size in enumerate(contract.parameter_sizes)}

    def word(index: int, number: Number) -> int:
        parameter, size = parameters.get(index, (None, 0))
        subject = f"Scalar {index} of {loader.entry}"
        if contract and parameter in contract.floats and not np.iscomplexobj(number):
            number = np.dtype(f"f{size}").type(number)
        if type(number) is float:
            raise InvalidProgramError(f"{subject} is not known to be a float: pass np.float32 or np.float64, or an int")
        if isinstance(number, np.generic) and kind(number.dtype) in ("float", "complex"):
            if size not in (0, number.itemsize):
                raise InvalidProgramError(f"{subject} has {size} bytes, but is given a {number.dtype}")
            number = int.from_bytes(number.tobytes(), "little")
        bits = 8 * min(size or WORD_BYTES, WORD_BYTES)
        if not -(2 ** (bits - 1)) <= int(number) < 2**bits:
            raise InvalidProgramError(f"{subject} has {bits} bits, which cannot hold {number}")
        return (int(number) + 2**63) % 2**64 - 2**63

    return tuple(word(index, unspelled(*spelled(number))) for index, number in enumerate(numbers))
