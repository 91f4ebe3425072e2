"""What can be told of a user's PTX, cubin or fatbin without a GPU."""

import re
import struct

from braze.errors import InvalidProgramError
from braze.runtime.executable.kernel import Contract, Extent3, extent3
from braze.runtime.executable.parameters import WORD_BYTES

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_PARAMETER = re.compile(r"\.([bsuf])(\d+)\b[^\[]*(?:\[\s*(\d+)\s*\])?")
_ELF_MAGIC, _CUDA_MACHINE, _FATBIN_MAGIC = b"\x7fELF", 190, 0xBA55ED50
_ELF_HEADER = struct.Struct("<4s14xH12xQQ6xHHHH2x")
"""The magic and the machine; where the program and the section headers start; the size and the count of each."""
_FATBIN_HEADER = struct.Struct("<I2xHQ")
"""The magic, the size of this header, and the size of the rest."""


def ptx_entries(ptx: str) -> dict[str, Contract]:
    """Each kernel, with what its declaration says of its launch."""
    return {name: _contract(*declared) for name, *declared in _ENTRY.findall(_COMMENT.sub(" ", ptx))}


def _contract(parameters: str, directives: str) -> Contract:
    def extents(directive: str) -> Extent3 | None:
        found = re.search(rf"\.{directive}\s+(\d+(?:\s*,\s*\d+)*)", directives)
        return extent3([int(number) for number in found[1].split(",")]) if found else None

    types = [_PARAMETER.search(parameter) for parameter in parameters.split(",") if parameter.strip()]
    return Contract(
        "cuda",
        parameter_sizes=tuple(int(type[2]) // 8 * int(type[3] or 1) if type else WORD_BYTES for type in types),
        floats=frozenset(index for index, type in enumerate(types) if type and type[1] == "f" and not type[3]),
        items=extents("reqntid"),
        cluster=extents("reqnctapercluster"),
    )


def check_cubin(image: bytes) -> None:
    """The driver is given no size with an image, so it would read past the end of one that is cut short."""
    magic, machine, programs, sections, *tables = _ELF_HEADER.unpack_from(image.ljust(_ELF_HEADER.size, b"\0"))
    if (magic, machine) != (_ELF_MAGIC, _CUDA_MACHINE):
        raise InvalidProgramError("A cubin is an ELF file for NVIDIA GPUs, and these bytes are not one")
    _check_size("cubin", image, max(programs + tables[0] * tables[1], sections + tables[2] * tables[3]))


def check_fatbin(image: bytes) -> None:
    magic, header, rest = _FATBIN_HEADER.unpack_from(image.ljust(_FATBIN_HEADER.size, b"\0"))
    if magic != _FATBIN_MAGIC:
        raise InvalidProgramError("These bytes do not start as a fatbin does")
    _check_size("fatbin", image, max(header + rest, _FATBIN_HEADER.size))


def _check_size(kind: str, image: bytes, size: int) -> None:
    if len(image) < size:
        raise InvalidProgramError(f"The {kind} is cut short, at {len(image):,} of {size:,} bytes")
