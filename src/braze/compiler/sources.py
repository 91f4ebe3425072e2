"""Reads a program in any of the forms that a user may have it in."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from braze.errors import InvalidProgramError
from braze.frontend.module import input_names, read_parsed
from braze.ir import build
from braze.ir.graph import Module, Value, inline, trace
from braze.ir.types import TensorType, dtype_named, interleaved_type
from braze.jax_compat import mlir
from braze.jax_compat.conversion import convention_of
from braze.runtime.executable.file_format import MAGIC

_HLO_START = re.compile(r"(\s|//.*\n|/\*.*?\*/)*+(HloModule|ENTRY)\b")
_RAW_BYTE = re.compile(r"\\[89a-fA-F][0-9a-fA-F]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<>}])"))
_SAFE_BRACKETS = 400
_SECONDS, _BYTES_PER_SECOND = 60, 1 << 20
_LONGEST_CAUSE = 240


def read_program(source: Any) -> tuple[Module, tuple[str, ...]]:
    """Text, the bytes of a file, or a `jax.export.Exported`. Gives the program and a distinct name for each input."""
    code, convention = _as_mlir(source)
    try:
        with mlir.parsed(code) as parsed:
            module, names = read_parsed(parsed, row_major=True), input_names(parsed)
    except InvalidProgramError as error:
        raise InvalidProgramError(_brief(str(error))) from None
    if module.partitioning:
        names.append("rank")
    elif convention:
        module, names = _with_exported_inputs(module, names, **convention)
    names = [re.sub(r"\.\d+$", "", name) or f"arg{index}" for index, name in enumerate(names)]  # HLO numbers them
    return module, tuple(names if len(set(names)) == len(names) else (f"arg{index}" for index in range(len(names))))


def _as_mlir(source: Any) -> tuple[bytes | str, dict[str, Any] | None]:
    if hasattr(source, "mlir_module_serialized"):
        return bytes(source.mlir_module_serialized), convention_of(source)
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        if data.startswith(MAGIC):
            raise InvalidProgramError(
                "it is a saved executable, which keeps no source: give the program that it came from"
            )
        with suppress(UnicodeDecodeError):
            source = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        if not isinstance(source, str) or "\0" in source:
            return _converted(data, "binary")
    if not isinstance(source, str):
        raise InvalidProgramError(f"a program is text, bytes, a Path or an export, and not a {type(source).__name__}")
    if not (text := source.removeprefix("\ufeff")).strip():
        raise InvalidProgramError("the program is empty")
    if len(text) < 4096 and "\n" not in text and os.path.isfile(text):
        raise InvalidProgramError(f"a str is the text of a program: to read the file, give Path({text!r})")
    if _HLO_START.match(text):
        return _converted(text.encode(), "HLO")
    return _converted(text.encode(), "StableHLO") if _is_hazardous(text) else (text, None)


def _is_hazardous(text: str) -> bool:
    """Whether a name in it may not be UTF-8, or its brackets may overflow the parser's stack."""
    brackets = np.frombuffer(text.encode().replace(b"->", b"").translate(None, _NOT_BRACKETS), np.uint8)
    depths = np.where(np.isin(brackets, list(b"([{<")), 1, -1).cumsum()
    return bool(_RAW_BYTE.search(text) or depths.max(initial=0) > _SAFE_BRACKETS)


def _converted(data: bytes, form: str) -> tuple[bytes, dict[str, Any] | None]:
    command = [sys.executable, "-P", "-m", "braze.frontend.trial", form]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "JAX_PLATFORMS": "cpu"}
    seconds = _SECONDS + len(data) / _BYTES_PER_SECOND
    try:
        done = subprocess.run(command, input=data, capture_output=True, env=variables, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise _unreadable(data, form, f"the reader did not end in {seconds:.0f} s") from None
    if done.returncode < 0:
        raise _unreadable(data, form, f"the reader crashed with {signal.Signals(-done.returncode).name}")
    if done.returncode:
        raise _unreadable(data, form, done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    output, _, line = done.stdout.rpartition(b"\n")
    answer = json.loads(line)
    if "failure" in answer:
        raise _unreadable(data, form, answer["failure"])
    if "refusal" in answer:
        raise InvalidProgramError(_brief(answer["refusal"]))
    return output[-answer["size"] :], answer["convention"]


def _unreadable(data: bytes, form: str, cause: str) -> InvalidProgramError:
    if form != "binary":
        return InvalidProgramError(f"its {form} cannot be read: {_brief(cause)}")
    if data.startswith(mlir.BYTECODE_MAGIC):
        return InvalidProgramError(f"its MLIR bytecode is damaged: {_brief(cause)}")
    return InvalidProgramError(
        f"it is not plain UTF-8 text: if it is text, save it as that. Nor is it a whole HLO proto or jax.export "
        f"artifact ({_brief(cause)})"
    )


def _brief(message: str) -> str:
    """A parser may quote much of the program. The end of its message says where."""
    line = " ".join(message.replace("Unable to parse module assembly:", "").split())
    line = re.sub(r'error: "-":(\d+):\d+:', r"line \1:", line)
    return line if len(line) <= _LONGEST_CAUSE else f"{line[: _LONGEST_CAUSE - 40]} ... {line[-35:]}"


def _with_exported_inputs(
    module: Module, names: list[str], inputs: Sequence[Any], kept: Sequence[int], platform: int | None
) -> tuple[Module, list[str]]:
    """The program with the inputs of the function that was exported, even those that it does not use."""
    types = tuple(TensorType(tuple(shape), dtype_named(dtype)) for shape, dtype in inputs)
    hidden = len(module.parameters) - len(kept)
    if not all(0 <= index < len(types) for index in kept) or module.parameters[hidden:] != tuple(
        types[i] for i in kept
    ):
        raise InvalidProgramError("the inputs that the export lists are not those of its program")

    def body(*values: Value) -> list[Value]:
        leading = [np.full(type.shape, platform or 0, type.dtype) for type in module.parameters[:hidden]]  # or tokens
        return inline(module.graph, [*map(build.constant, leading), *(values[index] for index in kept)])

    graph = trace([interleaved_type(type) for type in types], body)
    named = dict(zip(kept, names[hidden:]))
    return Module(module.name, graph, types, module.results), [named.get(index, "") for index in range(len(types))]
