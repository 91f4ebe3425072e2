"""`braze demo`."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from braze.cli import model
from braze.cli.backend import describe, jax_on_braze

_SECONDS = 3.0


def run_demo(steps: int | None) -> None:
    console = Console(highlight=False, markup=False)
    with jax_on_braze() as device:
        console.print(f"Training a small language model through JAX on Braze, on {describe(device)}.", soft_wrap=True)
        with console.status("Compiling"):
            state, loss = model.train_step(model.initial_state())
        state = _train(console, state, float(loss), steps)
        console.print(f'Given "{model.PROMPT}", the model now writes:')
        console.print(model.PROMPT + model.recite(state.weights), style="italic")


def _train(console: Console, state: model.State, first_loss: float, steps: int | None) -> model.State:
    """Go on from the first step, which gave `state` and `first_loss`."""
    step, loss, start = 1, first_loss, time.perf_counter()
    with Progress(BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), console=console) as progress:
        task = progress.add_task("", total=1)
        while True:
            seconds = time.perf_counter() - start
            done = step / steps if steps else seconds / _SECONDS
            progress.update(task, completed=done, description=f"step {step}, loss {loss:.4f}")
            if done >= 1:
                break
            state, result = model.train_step(state)
            step, loss = step + 1, float(result)
    console.print(f"The loss went from {first_loss:.4f} to {loss:.4f} in {step} steps and {seconds:.1f} s.")
    return state
