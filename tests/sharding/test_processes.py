"""Several processes. On a GPU they share it, over NCCL."""

import importlib.util

import pytest
from pjrt_support import output_of, run_script
from sharding.jobs import free_address, run_job, run_together
from test_examples import losses, train_gpt2

everywhere = pytest.mark.parametrize("kind", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])


@everywhere
def test_every_collective_and_the_multihost_utilities(kind):
    script = """
        from jax.experimental import multihost_utils as utils
        mesh = jax.make_mesh((2,), ("x",))
        rows = np.arange(8.0, dtype="f").reshape(2, 4)
        x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("x")), rows[me : me + 1])

        def each(v):
            swapped = jax.lax.all_to_all(v, "x", 1, 1, tiled=True), jax.lax.ppermute(v, "x", [(0, 1)])
            narrow = v.astype(jnp.bfloat16)
            summed = jax.lax.psum(v, "x"), jax.lax.psum_scatter(narrow, "x", scatter_dimension=1, tiled=True)
            looped = jax.lax.while_loop(lambda w: jax.lax.pmax(w.max(), "x") < 20, lambda w: 2 * w, v)
            return *swapped, *summed, looped, jax.lax.all_gather(v[0, 0], "x")[None]

        for result in jax.jit(jax.shard_map(each, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(x):
            print(utils.process_allgather(result, tiled=True).astype(int).tolist())
        print(jax.process_index() == me, jax.device_count(), utils.broadcast_one_to_all(np.int32(7 + me)))
        utils.sync_global_devices("end")
    """
    for process in run_job(script, BRAZE_DEVICE=kind):
        assert process.returncode == 0, process.stderr
        assert process.stdout.splitlines() == [
            "[[0, 1, 4, 5], [2, 3, 6, 7]]",
            "[[0, 0, 0, 0], [0, 1, 2, 3]]",
            "[[4, 6, 8, 10], [4, 6, 8, 10]]",
            "[[4, 6], [8, 10]]",
            "[[0, 4, 8, 12], [16, 20, 24, 28]]",
            "[[0, 4], [0, 4]]",
            "True 2 7",
        ]


@pytest.mark.parametrize(
    ("kind", "count", "mesh"), [("host", "2", "2x2"), pytest.param("cuda", "1", "2x1", marks=pytest.mark.gpu)]
)
def test_two_processes_train_gpt2_as_one_device_does(kind, count, mesh):
    common = "--small", "--steps", "20"
    job = *common, "--mesh", mesh, "--coordinator", free_address(), "--processes", "2", "--process"
    processes = run_together([train_gpt2(*job, me) for me in "01"], BRAZE_DEVICE=kind, BRAZE_DEVICE_COUNT=count)
    alone = losses(output_of(train_gpt2(*common), BRAZE_DEVICE=kind))
    for process in processes:
        assert process.returncode == 0, process.stderr
        assert losses(process.stdout.splitlines()) == pytest.approx(alone, abs=0.01)


@everywhere
@pytest.mark.parametrize("moment", ["between runs", "in a run"])
def test_a_process_that_dies_is_named(kind, moment):
    script = f"""
        mesh = jax.make_mesh((2,), ("x",))
        x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("x")), np.ones(1, "f"))

        def leave(number):
            if number and me:
                os._exit(0)

        def each(v, number):
            jax.debug.callback(leave, number)
            return jax.lax.psum(v, "x")

        total = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=(P("x"), P()), out_specs=P()))
        print(total(x, 0), flush=True)
        leave({moment == "between runs"})
        try:
            print(total(x, 1))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error, flush=True)
        os._exit(0)
    """
    survivor, _ = run_job(script, BRAZE_DEVICE=kind)
    assert survivor.stdout.startswith("[2.]\n"), survivor.stderr
    assert "process 1" in survivor.stdout and "has ended" in survivor.stdout


def test_a_process_that_never_starts_braze_is_named():
    script = """
        import braze.runtime.distributed.network as network
        network.START_SECONDS = 1
        try:
            me or jax.devices()
        except RuntimeError as error:
            print(error)
    """
    assert "Process 1 has not started Braze" in run_job(script, BRAZE_DEVICE="host")[0].stdout


@pytest.mark.skipif(not importlib.util.find_spec("orbax"), reason="needs orbax-checkpoint")
def test_a_checkpoint_of_two_processes_resumes_on_another_mesh_of_one(tmp_path):
    save = f"""
        import orbax.checkpoint as ocp
        jax.set_mesh(jax.make_mesh((2, 2), ("x", "y")))
        weights = jax.jit(lambda: jnp.arange(64.0).reshape(8, 8), out_shardings=P("x", "y"))()
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save({str(tmp_path / "step")!r}, {{"weights": weights}})
    """
    for process in run_job(save, BRAZE_DEVICE="host", BRAZE_DEVICE_COUNT="2"):
        assert process.returncode == 0, process.stderr
    resume = f"""
        import jax, numpy as np, orbax.checkpoint as ocp
        by_columns = jax.NamedSharding(jax.make_mesh((8,), ("z",)), jax.P(None, "z"))
        wanted = {{"weights": jax.ShapeDtypeStruct((8, 8), np.float32, sharding=by_columns)}}
        weights = ocp.StandardCheckpointer().restore({str(tmp_path / "step")!r}, wanted)["weights"]
        print(weights.addressable_data(3).ravel().tolist(), jax.jit(lambda w: w.sum())(weights))
    """
    resumed = run_script(resume, BRAZE_DEVICE="host", BRAZE_DEVICE_COUNT="8")
    assert resumed.stdout == f"{[3.0 + 8 * row for row in range(8)]} 2016.0\n", resumed.stderr
