"""A trace from `jax.profiler` has the device's timeline."""

import gzip
import json
import re
from collections import defaultdict

import pytest
from pjrt_support import output_of

PROGRAM = """
    import jax, jax.numpy as jnp, numpy as np

    @jax.jit
    def model(x, trips):
        with jax.named_scope('Encoder "é"'):
            with jax.named_scope("Dense"):
                x = jnp.tanh(x @ x)
            x = jax.lax.fori_loop(0, trips, jax.named_scope("Cell")(lambda _, x: jnp.sin(x @ x)), x)
        with jax.named_scope("Head"):
            jax.debug.callback(lambda _: None, x[0, 0])
            return jnp.exp(x)

    plain, x = jax.jit(lambda x: x * 3), jnp.eye(1024)
    untraced = model(x, 3), plain(x)
    for folder in "first", "second":
        with jax.profiler.trace(f"{ROOT}/{folder}", create_perfetto_trace=True):
            with jax.profiler.TraceAnnotation("all"):
                traced = jax.block_until_ready([(model(x, trips), plain(x)) for trips in (1, 3)])
        np.testing.assert_array_equal(traced[1], untraced)
        np.testing.assert_array_equal(model(x, 3), untraced[0])
"""


def lines_of(folder):
    """The events of each line of a Perfetto trace, by the line's name."""
    (path,) = folder.glob("**/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = {
        (event["pid"], event["tid"]): event["args"]["name"] for event in events if event.get("name") == "thread_name"
    }
    lines = defaultdict(list)
    for event in events:
        if event.get("ph") == "X":
            lines[names.get((event["pid"], event["tid"]))].append(event)
    return lines


@pytest.mark.parametrize("name", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_trace_has_every_run_and_trip_under_its_scopes(name, tmp_path):
    output_of(f"\n    ROOT = {str(tmp_path)!r}" + PROGRAM, BRAZE_DEVICE=name)
    for lines in map(lines_of, (tmp_path / "first", tmp_path / "second")):
        assert [event["name"] for event in lines["Programs"]] == ["jit_model", "jit__lambda"] * 2
        products = [event["args"]["scope"] for event in lines["Kernels"] if re.search("matmul|_dot_", event["name"])]
        dense, cell = 'Encoder "é"/Dense', 'Encoder "é"/Cell'
        assert products == [dense, cell, dense, cell, cell, cell]
        assert any(event["name"].startswith("braze_exp") for event in lines["Kernels"])
        assert {event["name"] for event in lines["Scopes"]} == {'Encoder "é"', "Dense", "Cell", "Head"}
        (whole,) = (event for line in lines.values() for event in line if event["name"] == "all")
        clock_error = 20_000  # microseconds, on a machine that is busy
        assert all(-clock_error < event["ts"] - whole["ts"] < whole["dur"] + clock_error for event in lines["Kernels"])
