"""jaxlib's MLIR bindings: contexts, parsing, and StableHLO's own passes."""

import io
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from braze.errors import InvalidProgramError
from braze.jax_compat import private_names

# As JAX, which is slow to import, quiets jaxlib's logging. That only works before jaxlib is loaded.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")

with private_names():
    from jaxlib.mlir import ir as _ir
    from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo
    from jaxlib.mlir.passmanager import PassManager

# The stubs type every attribute as the base class, although the bindings return the concrete one.
ir: Any = _ir
sdy: Any = _sdy
stablehlo: Any = _stablehlo
Operation = Any
Block = Any

BYTECODE_MAGIC = b"ML\xefR"
_CONTEXT_BUDGET = 1 << 20  # bytes of source; a context never frees the constants and locations it has seen
_READ_AS_WRITTEN = ("builtin.module", "func.", "stablehlo.", "chlo.square", "sdy.mesh")


class _BareContext(_ir.Context):
    def __init__(self) -> None:
        super(_ir.Context, self).__init__()  # Context's own constructor loads every dialect, which is slow


@cache
def _upstream_dialects() -> Any:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    return registry


@dataclass
class _Parser:
    """A context, which one thread uses at a time."""

    context: Any = field(default_factory=_BareContext)
    bytes_read: int = 0

    def __post_init__(self) -> None:
        self.context.enable_multithreading(False)
        self.context.append_dialect_registry(_upstream_dialects())
        for register in (stablehlo.register_dialect, _chlo.register_dialect, _sdy.register_dialect):
            register(self.context)
        _mlirHlo.register_mhlo_dialect(self.context, load=False)
        # Nothing registers the dialect of quantised types, but reading any portable program loads it.
        stablehlo.deserialize_portable_artifact(self.context, "module {}")
        _register_passes()
        # As `deserialize_portable_artifact` would, but that spends most of a small job on setting up its passes.
        version = stablehlo.get_current_version()
        upgrade, legalise = f"vhlo-to-version{{target={version}}}", "vhlo-legalize-to-stablehlo"
        self._from_other = PassManager.parse(f"builtin.module({upgrade},{legalise})", self.context)
        self._from_current = PassManager.parse(f"builtin.module({legalise})", self.context)
        self._current_producer = f"StableHLO_v{version}\0".encode()
        self.nowhere = ir.Location.unknown(self.context)

    def parse(self, source: bytes | str) -> Any:
        self.bytes_read += len(source)
        header = source[:32] if isinstance(source, bytes) and source.startswith(BYTECODE_MAGIC) else b""
        messages: list[str] = []

        def record(diagnostic: Any) -> bool:
            with suppress(RuntimeError):  # the message may quote bytes that are not text
                messages.append(diagnostic.message)
            return True

        try:
            with self.context.attach_diagnostic_handler(record):
                module = ir.Module.parse(source)
                if b"StableHLO_v" in header:
                    passes = self._from_current if self._current_producer in header else self._from_other
                    passes.run(module.operation)
                return module
        except (ir.MLIRError, RuntimeError, ValueError) as error:
            detail = "; ".join(messages) or str(error)
            raise InvalidProgramError(f"the program is not valid StableHLO: {detail}") from None


_idle_parsers: list[_Parser] = []


def _was_only_serialised(original: Any, source: bytes | str) -> bool:
    """On the way, jaxlib also turns other dialects into StableHLO, and expands functions of complex numbers."""
    if not isinstance(original, ir.Module) or not isinstance(source, bytes) or b"complex_v" in source:
        return False
    names = set()

    def note(operation: Operation) -> Any:
        names.add(operation.name)
        return ir.WalkResult.ADVANCE

    original.operation.walk(note)
    return all(name.startswith(_READ_AS_WRITTEN) for name in names)


@contextmanager
def parsed(source: bytes | str, original: Any = None) -> Iterator[Operation]:
    """The verified module in portable bytecode, MLIR bytecode or text. Nothing of it may outlive the block.

    That may be the `original`, from which jaxlib made the source. It is JAX's, and must not be changed.
    """
    if _was_only_serialised(original, source):
        with original.context, ir.Location.unknown():
            yield original.operation
        return
    try:
        parser = _idle_parsers.pop()
    except IndexError:
        parser = _Parser()
    with parser.context, parser.nowhere:
        module = parser.parse(source)
        yield module.operation
    if parser.bytes_read < _CONTEXT_BUDGET:  # not after an exception, whose traceback keeps the module alive
        _idle_parsers.append(parser)


_register_passes = cache(stablehlo.register_stablehlo_passes)


def run_passes(module: Operation, pipeline: str) -> bool:
    """Whether the passes succeeded. If not, the module is no longer usable."""
    _register_passes()
    try:
        PassManager.parse(f"builtin.module({pipeline})").run(module)
    except ir.MLIRError:
        return False
    return True


def operations_in(root: Operation, names: Container[str]) -> list[Operation]:
    found: list[Operation] = []

    def note(operation: Operation) -> Any:
        if operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(note)
    return found


def inline_call(call: Operation, callee: Operation) -> None:
    with ir.InsertionPoint(call):
        results = _jax_mlir_ext.inlined_func_call(callee, list(call.operands), call.location)
    for old, new in zip(call.results, results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()


def module_of(operation: Operation) -> Any:
    """A new module, whose only function applies a copy of `operation` to its parameters."""
    parameters, results = ([value.type for value in values] for values in (operation.operands, operation.results))
    signature = ir.TypeAttr.get(ir.FunctionType.get(parameters, results))
    attributes = {"sym_name": ir.StringAttr.get("main"), "function_type": signature}
    module = ir.Module.create()
    function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
    block = function.regions[0].blocks.append(*parameters)
    copy = operation.clone(ip=ir.InsertionPoint(block))
    for index, parameter in enumerate(block.arguments):
        copy.operands[index] = parameter
    ir.Operation.create("func.return", operands=list(copy.results), ip=ir.InsertionPoint(block))
    return module


def bytecode_of(operation: Operation) -> memoryview:
    """Writes the format's first version, which keeps an operation's properties among the attributes."""
    file = io.BytesIO()
    operation.write_bytecode(file, 0)
    return file.getbuffer()


def bytecode_without_locations(module: Operation) -> bytes:
    """The same for programs that differ only in where they were written."""
    copy, file = module.clone(), io.BytesIO()
    stripping = PassManager.parse("builtin.module(strip-debuginfo)")
    stripping.enable_verifier(False)
    stripping.run(copy.operation)
    copy.write_bytecode(file)
    return file.getvalue()
