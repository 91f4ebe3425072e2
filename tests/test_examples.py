import ast
import re
import runpy
import sys
from pathlib import Path

import pytest
from pjrt_support import output_of, run_script

TRAIN_GPT2 = Path(__file__).parents[1] / "examples" / "train_gpt2.py"


def train_gpt2(*arguments):
    """A script that runs the example with a command line."""
    return f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_path({str(TRAIN_GPT2)!r}, run_name='__main__')"


def losses(lines):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss +(\S+)", "\n".join(lines))}


def test_gpt2_is_plain_jax():
    nodes = list(ast.walk(ast.parse(TRAIN_GPT2.read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"jax", "numpy"}


def test_gpt2_is_small_on_a_cpu_and_learns():
    lines = output_of(train_gpt2("--steps", "25"), BRAZE_DEVICE="host")
    assert lines[0].startswith("Training GPT-2 on BrazeDevice")
    assert lines[1].startswith("0.1M parameters")
    assert list(losses(lines)) == [1, 10, 20, 25]
    assert losses(lines)[25] < losses(lines)[1] - 1.5


@pytest.mark.parametrize(("gigabytes", "batch"), [(4, 1), (8.5, 2), (15.6, 4), (24, 8), (80, 8)])
def test_gpt2_sizes_its_batch_to_the_card(gigabytes, batch):
    example = runpy.run_path(str(TRAIN_GPT2))
    assert example["fitted"](example["FULL"], gigabytes * 1e9).batch == batch


@pytest.mark.gpu
def test_gpt2_has_its_full_size_on_a_gpu_and_learns():
    lines = output_of(train_gpt2("--steps", "40"), BRAZE_DEVICE="cuda")
    assert lines[1].startswith("124.5M parameters")
    assert losses(lines)[1] > 10 and losses(lines)[40] < 4


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), (b"brief", "the text has 5 bytes")])
def test_gpt2_refuses_a_text_that_it_cannot_use(tmp_path, text, message):
    file = tmp_path / "text"
    if text:
        file.write_bytes(text)
    process = run_script(train_gpt2("--text", str(file)), JAX_PLATFORMS="cpu")
    assert process.returncode == 2
    assert message in process.stderr.splitlines()[-1]
