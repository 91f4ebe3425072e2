"""The command line. Each command imports what it needs when it runs, so that `--help` starts at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from braze import __version__
from braze.errors import BrazeError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _short_errors() -> Iterator[None]:
    """A failure that the user can mend gets a message. Any other is a bug, and keeps its traceback."""
    try:
        yield
    except BrokenPipeError:  # a reader that has seen enough, which Typer takes quietly
        raise
    except (BrazeError, ImportError, MemoryError, OSError) as error:
        advice = ". Run `braze doctor` to check the installation." if isinstance(error, ImportError) else ""
        message = f"braze: {str(error) or 'Out of memory'}{advice}"
        typer.echo("\n".join(map(printable, message.split("\n"))), err=True)
        raise typer.Exit(1) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"braze {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A StableHLO compiler and runtime for NVIDIA GPUs. Run a JAX program on it with JAX_PLATFORMS=braze."""


@app.command()
def demo(
    steps: Annotated[int | None, typer.Option(min=1, help="Train for this many steps, not for a few seconds.")] = None,
) -> None:
    """Train a small language model through JAX on Braze."""
    with _short_errors():
        from braze.cli.demo_command import run_demo

        run_demo(steps)


@app.command()
def doctor() -> None:
    """Show the device, driver, tools and libraries found, and how to fix what is missing."""
    with _short_errors():
        from braze.cli.doctor_command import run_doctor

        if not run_doctor():
            raise typer.Exit(1)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False) -> None:
    """Show where compiled programs are kept, and how much is there."""
    with _short_errors():
        from braze.cli.cache_command import run_cache

        run_cache(clear)


_Program = Annotated[
    Path, typer.Argument(metavar="FILE", help="StableHLO or HLO, as text or in binary, or a jax.export artifact.")
]
_Target = Annotated[
    str | None, typer.Option(help="sm_90 or another GPU, host, or x86-64. The default is this machine's device.")
]
_Inputs = Annotated[Path | None, typer.Option(help="A .npz file. Without one, the inputs are random.")]
_Seed = Annotated[int, typer.Option(min=0, help="Of the random inputs.")]


@app.command()
def compile(
    file: _Program,
    target: _Target = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The default is NAME.braze.")] = None,
) -> None:
    """Compile a program to a file that runs without JAX or the compiler. A GPU target needs no GPU."""
    with _short_errors():
        from braze.cli.programs import run_compile

        run_compile(file, target, output)


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved executable, or any program that compiles.")],
    inputs: _Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz file for the results.")] = None,
    seed: _Seed = 0,
) -> None:
    """Run a saved executable or a program, and print or write its results."""
    with _short_errors():
        from braze.cli.programs import run_program

        run_program(file, inputs, output, seed)


@app.command()
def explain(
    file: _Program,
    target: _Target = None,
    inputs: _Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a web page, not a table.")] = None,
    seed: _Seed = 0,
) -> None:
    """Show a program's kernels, their times, and why each fusion stopped."""
    with _short_errors():
        from braze.cli.programs import run_explain

        run_explain(file, target, inputs, output, seed)


@app.command()
def dump(
    file: _Program,
    target: _Target = None,
    only: Annotated[
        list[str] | None, typer.Option("--pass", help="Run this pass alone. Repeat it to run several, in that order.")
    ] = None,
) -> None:
    """Print a program's graph after each pass that changes it, and then its kernels."""
    with _short_errors():
        from braze.compiler.dump import dump_sections

        for title, text in dump_sections(file, target, only or ()):
            typer.echo("\n".join(map(printable, [f"== {title}", *text.split("\n")])))
