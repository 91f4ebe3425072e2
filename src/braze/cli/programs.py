"""`braze compile`, `braze run` and `braze explain`. Running a saved file imports neither JAX nor the compiler."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import typer

import braze
from braze.cli import npz
from braze.devices import open_device
from braze.errors import BrazeError, printable
from braze.ir.types import TensorType
from braze.runtime.cache.store import Store, digest
from braze.runtime.executable.executable import Saved
from braze.runtime.executable.file_format import MAGIC, DamagedError, deserialise, serialise
from braze.standalone.compiled import Compiled, load_bytes
from braze.standalone.files import blaming, read_file
from braze.standalone.inputs import Signature


def _check_output(output: Path | None, *inputs: Path | None) -> None:
    """Refuses an output path that cannot be used, before any long work."""
    if output and not os.path.isdir(output.parent):
        raise BrazeError(f"{output} cannot be written: there is no directory {output.parent}")
    for given in filter(None, inputs):
        if output and os.path.isfile(output) and os.path.isfile(given) and os.path.samefile(output, given):
            raise BrazeError(f"{output} is also an input, which the output would replace")


def _report(output: Path, *lines: str) -> None:
    """If the output is a pipe, it may be the standard one, and must get nothing else."""
    typer.echo("\n".join(map(printable, lines)), err=not os.path.isfile(output))


def run_compile(file: Path, target: str | None, output: Path | None) -> None:
    output = output or Path(f"{file.stem}.braze")
    _check_output(output, file)
    compiled = braze.compile(file, target)
    compiled.save(output)
    _report(output, f"Wrote {output} for {compiled.target.architecture}: {compiled.signature}")


def _open(file: Path) -> Compiled:
    data = read_file(file)
    if data[:4] == MAGIC[:4]:  # enough to tell, even if the rest is damaged
        return load_bytes(data, file)
    from braze.compiler.keys import target_key
    from braze.compiler.options import Options

    store = Store.from_environment()
    key = digest("run", target_key(open_device().target), repr(Options.from_environment()), data)
    with suppress(DamagedError):
        return Compiled(deserialise(store.read(key, "program") or b"", Saved))
    with blaming(file):
        compiled = braze.compile(data)
    store.write(key, "program", serialise(compiled.saved))
    return compiled


def _read_inputs(file: Path, signature: Signature) -> list[np.ndarray]:
    bound = signature.bind((), npz.read_arrays(file))
    return [npz.as_type(array, signature.inputs[name].dtype) for name, array in bound.items()]


def run_program(file: Path, inputs: Path | None, output: Path | None, seed: int) -> None:
    _check_output(output, file, inputs)
    compiled = _open(file)
    arrays = _read_inputs(inputs, compiled.signature) if inputs else [*compiled.signature.random_inputs(seed)]
    results = {f"result{index}": result for index, result in enumerate(compiled(arrays))}
    if output:
        return npz.write_arrays(output, results)
    for name, result in results.items():
        values = np.array2string(result.astype(npz.stand_in(result.dtype), copy=False), threshold=200)
        typer.echo(f"{name}: {TensorType(result.shape, result.dtype)}\n{values}")


def run_explain(file: Path, target: str | None, inputs: Path | None, output: Path | None, seed: int) -> None:
    _check_output(output, file, inputs)
    from braze.explanation import explain_source
    from braze.explanation.table import summary

    explanation = explain_source(file, target, partial(_read_inputs, inputs) if inputs else None, seed)
    if not output:
        return typer.echo(explanation)
    explanation.save(output)
    _report(output, *summary(explanation), f"Wrote {output}")
