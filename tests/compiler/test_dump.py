"""`braze dump` shows what each pass does."""

from typer.testing import CliRunner

from braze.cli import app

PROGRAM = """
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.reverse %x, dims = [0] : tensor<8xf32>
  %1 = stablehlo.reverse %0, dims = [0] : tensor<8xf32>
  %2 = stablehlo.tanh %1 : tensor<8xf32>
  %3 = stablehlo.multiply %2, %2 : tensor<8xf32>
  %4 = stablehlo.add %3, %x : tensor<8xf32>
  return %4 : tensor<8xf32>
}
"""


def dumped(tmp_path, *options):
    (file := tmp_path / "program.mlir").write_text(PROGRAM)
    return CliRunner().invoke(app, ["dump", str(file), "--target", "host", *options])


def test_shows_the_passes_that_change_the_graph_and_then_the_kernels(tmp_path):
    output = dumped(tmp_path).output
    assert output.index("== as read") < output.index("== after precision") < output.index("== tree of")
    assert output.index("== tree of") < output.index("== tile IR of")
    assert "after expand" not in output


def test_runs_one_pass_alone(tmp_path):
    assert "fma" in dumped(tmp_path, "--pass", "precision").output
    assert "fma" not in dumped(tmp_path, "--pass", "simplify").output
    refused = dumped(tmp_path, "--pass", "nothing")
    assert refused.exit_code == 1 and "simplify" in refused.output
