"""What a device needs to know of a call whose descriptor is a `Linalg` or an `Fft`."""

from braze.errors import InvalidProgramError
from braze.ir.linalg import Routine
from braze.runtime.executable.kernel import ALIGNMENT, Slice
from braze.runtime.executable.thunks import LibraryThunk


def check_buffers(call: Routine, thunk: LibraryThunk) -> None:
    for given, wanted in (thunk.operands, call.operands), (thunk.results, call.results):
        sizes = [type.nbytes for type in wanted.values()]
        if [part.size for part in given] != sizes or any(part.offset % ALIGNMENT for part in given):
            raise InvalidProgramError(f"{call} needs aligned slices of {sizes} bytes, but is given {given}")


def initial_copies(thunk: LibraryThunk) -> list[tuple[Slice, Slice]]:
    """Each operand that a result must hold before the library is called, and that result."""
    if not isinstance(thunk.call, Routine):
        return []
    operands = dict(zip(thunk.call.operands, thunk.operands))
    return [(operands[name], result) for name, result in zip(thunk.call.results, thunk.results) if name in operands]
