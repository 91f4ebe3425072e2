"""An executable, described for people."""

from collections.abc import Iterable, Iterator, Sequence

from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import Slice
from braze.runtime.executable.thunks import (
    CaseThunk,
    CopyThunk,
    KernelThunk,
    LibraryThunk,
    RepeatThunk,
    Thunk,
    WhileThunk,
    accesses,
    sequences,
)


def named_costs(flops: int, transcendentals: int, accessed_bytes: int) -> dict[str, float]:
    """The costs under XLA's names. As there, a loop counts as one iteration, and a choice as its dearest branch."""
    return {"flops": float(flops), "transcendentals": float(transcendentals), "bytes accessed": float(accessed_bytes)}


def costs(executable: Executable) -> dict[str, float]:
    return named_costs(executable.flops, executable.transcendentals, _bytes(executable.thunks))


def _bytes(thunks: Sequence[Thunk]) -> int:
    total = 0
    for thunk in thunks:
        if inner := sequences(thunk):
            total += (max if isinstance(thunk, CaseThunk) else sum)(map(_bytes, inner))
        else:
            total += sum(part.size for parts in accesses(thunk) for part in parts)
    return total


def listing(executable: Executable) -> str:
    """Each thunk, with the ranges of bytes that it writes and reads."""
    arrays = {"parameter": executable.parameters, "result": executable.results}
    types = {f"{role}{index}": type for role, types in arrays.items() for index, type in enumerate(types)}
    lines = [f"{executable.name}, compiled by Braze for {executable.target.device} {executable.target.architecture}"]
    lines += [f"{name}: {type}" for name, type in types.items()]
    lines += [f"constants: {len(executable.constants)} bytes", f"arena: {executable.arena_bytes} bytes"]
    lines += [f"host_arena: {executable.host_arena_bytes} bytes"] * bool(executable.host_arena_bytes)
    return "\n".join([*lines, "", *_lines(executable.thunks, [*types, "constants", "arena", "host_arena"]), ""])


def _lines(thunks: Sequence[Thunk], names: Sequence[str]) -> Iterator[str]:
    def spell(parts: Iterable[Slice]) -> str:
        return ", ".join(f"{names[part.allocation]}[{part.offset}:{part.offset + part.size}]" for part in parts)

    def block(title: str, body: Sequence[Thunk]) -> list[str]:
        return [f"{title}:", *(f"  {line}" for line in _lines(body, names))]

    for thunk in thunks:
        match thunk:
            case KernelThunk(_, spec):
                shape = f"{spec.work.group_count} groups of {spec.work.item_count}"
                yield f"{spell(spec.results)} = {spec.name}({spell(spec.arguments)}), {shape}"
            case CopyThunk(source, destination):
                yield f"{spell([destination])} = copy({spell([source])})"
            case LibraryThunk(call, operands, results):
                yield f"{spell(results) or '()'} = {type(call).__name__.lower()}({spell(operands)}), {call}"
            case RepeatThunk(count, body):
                yield from block(f"repeat {count} times", body)
            case WhileThunk(condition, predicate, body):
                yield from block("test", condition) + block(f"and while {spell([predicate])}", body)
            case CaseThunk(index, branches):
                for number, branch in enumerate(branches):
                    yield from block(f"case {number} of {spell([index])}", branch)
