"""Features of JAX that depend on the platform: export, reports, meshes, and choices by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse.linalg import spsolve
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pjrt_support import braze_device, jax_device, output_of, put

import braze
from braze.errors import UnsupportedError

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def squares(x):
    return jnp.sum(x * x, axis=1) / x.shape[0]


@pytest.mark.parametrize("platforms", [("braze",), ("cuda",), ("cpu", "cuda")])
def test_an_export_with_symbolic_shapes_is_called_and_differentiated(platforms):
    x = put(X)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    exported = jax.export.export(jax.jit(squares), platforms=platforms)(rows)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    for count in (2, 3):
        np.testing.assert_allclose(restored.call(x[:count]), (X[:count] ** 2).sum(1) / count, rtol=1e-6)
    slope = jax.jit(jax.grad(lambda x: restored.call(x).sum()))(x)
    assert slope.device == braze_device()
    np.testing.assert_allclose(slope, 2 * X / 3, rtol=1e-6)


def test_an_export_from_a_gpu_is_for_cuda_unless_only_braze_can_run_it():
    script = """
        import jax, jax.numpy as jnp, numpy as np
        from jax.export import deserialize, export
        x = 4 * np.eye(2, dtype=np.float32)
        for function in jnp.linalg.cholesky, jnp.linalg.eigvalsh:
            exported = deserialize(export(jax.jit(function))(x).serialize(vjp_order=1))
            slope = jax.grad(lambda x: exported.call(x).sum())(x)
            print(*exported.platforms, *exported.vjp().platforms, exported.call(x).sum(), slope.trace())
        print(*export(jax.jit(jnp.sin), platforms=["braze"])(x).platforms, *export(jax.jit(jnp.sin))(x).platforms)
    """
    assert output_of(script, BRAZE_DEVICE="sim") == ["cuda cuda 4.0 0.5", "braze braze 8.0 2.0", "braze cuda"]


def test_compiler_options_are_checked_and_ignored(tmp_path):
    options = {"xla_gpu_enable_triton_gemm": False, "xla_dump_to": str(tmp_path)}
    assert jax.jit(jnp.negative, compiler_options=options)(put(X))[0, 1] == -1
    assert not list(tmp_path.iterdir())
    for options, message in (
        ({"typo": 1}, "No such compile option"),
        ({"xla_embed_ir_in_executable": "x"}, "valid bool"),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.jit(jnp.negative, compiler_options=options)(put(X))


def test_an_export_for_another_platform_is_refused():
    with pytest.raises(ValueError, match="exported for platforms"):
        jax.export.export(jax.jit(squares), platforms=["tpu"])(X).call(put(X))


def test_reports_on_a_compiled_function():
    def program(x):
        return lax.while_loop(lambda y: y[0, 0] < 9, lambda y: jnp.exp(y @ y), x)

    compiled = jax.jit(program).lower(put(np.ones((4, 4), np.float32))).compile()
    text, costs, memory = compiled.as_text(), compiled.cost_analysis(), compiled.memory_analysis()
    assert "jit_program" in text and "parameter0: float32[4,4]" in text and "braze_" in text
    assert (costs["flops"], costs["transcendentals"]) == (2 * 4**3 + 1, 16) and costs["bytes accessed"] >= 128
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (64, 64)
    assert "HloModule" in jax.jit(jnp.negative).lower(X).compile().as_text()


def test_code_for_a_mesh_of_one_device():
    mesh = Mesh(np.array([[braze_device()]]), ("rows", "columns"))

    @jax.shard_map(mesh=mesh, in_specs=P("rows", "columns"), out_specs=P("rows", "columns"), check_vma=False)
    def local(x):
        gathered = lax.all_gather(lax.pbroadcast(x, ("rows",), 0), "columns", axis=1, tiled=True)
        doubled = jax.pure_callback(lambda x: 2 * np.asarray(x), x, lax.ppermute(gathered, "rows", [(0, 0)]))
        return lax.psum(doubled, "rows") + lax.axis_index("columns")

    by_rows = NamedSharding(mesh, P("rows"))
    program = jax.jit(lambda x: local(lax.with_sharding_constraint(x + 1, by_rows)), out_shardings=by_rows)
    result = program(jax.device_put(X, by_rows))
    assert result.sharding == by_rows
    np.testing.assert_array_equal(result, 2 * X + 2)


@pytest.mark.parametrize(
    ("names", "on_host", "on_gpu"),
    [
        ("cpu cuda default", "cpu", "cuda"),
        ("cuda tpu", "cuda", "cuda"),
        ("cpu cuda braze", "braze", "braze"),
        ("cpu default", "cpu", "default"),
        ("cuda default", "default", "cuda"),
    ],
)
def test_the_branch_that_a_platform_takes(device, names, on_host, on_gpu):
    taken, x = on_gpu if device.target.is_gpu else on_host, jax.device_put(X, jax_device(device))
    branches = {name: lambda x, number=number: x + number for number, name in enumerate(names.split())}
    result = jax.jit(jax.vmap(lambda x: lax.platform_dependent(x, **branches)))(x)
    np.testing.assert_array_equal(result, X + names.split().index(taken))


@pytest.mark.parametrize("platforms", [("cpu", "cuda"), ("cpu", "cuda", None)])
def test_a_library_s_rule_for_the_platform_is_taken(device, platforms):
    primitive = Primitive("vendor")
    primitive.def_abstract_eval(lambda x: x)
    for number, platform in enumerate(platforms):
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x, number=number: x + number, False), platform)
    result = jax.jit(primitive.bind)(jax.device_put(X, jax_device(device)))
    np.testing.assert_array_equal(result, X + device.target.is_gpu)


def test_a_script_that_asks_for_a_gpu_gets_braze():
    script = """
        import jax, jax.extend.backend, jax.numpy as jnp
        jax.config.update("jax_platforms", "cuda")
        (device,) = jax.devices()
        assert jax.devices("gpu") == jax.devices("cuda") == jax.devices("braze") == [device]
        assert "cuda" in jax.extend.backend.backends()
        print(jax.default_backend(), device.platform, device, device.compute_capability, device.core_count)
        print(*device.client.platform_version.splitlines()[-2:], jax.export.default_export_platform())
        with jax.default_device("gpu"):
            print(repr(jnp.linalg.cholesky(4 * jnp.eye(1)).device))
    """
    assert output_of(script, BRAZE_DEVICE="sim") == [
        "gpu gpu cuda:0 9.0 132",
        f"Braze {braze.__version__} on sim cuda 13000 cuda",
        "BrazeDevice(id=0)",
    ]


def test_host_is_shown_as_a_cpu():
    script = """
        import jax
        (device,) = jax.devices()
        print(jax.default_backend(), device.platform, device, hasattr(device, "compute_capability"), repr(device))
        print(jax.export.export(jax.jit(jax.numpy.negative))(1).platforms)
    """
    assert output_of(script, BRAZE_DEVICE="host") == ["cpu cpu cpu:0 False BrazeDevice(id=0)", "('braze',)"]


def test_a_library_s_rule_is_told_its_platform_but_what_it_calls_is_lowered_for_braze(device):
    def rule(context, x):
        scale = {"cpu": 2, "cuda": 3}[context.module_context.platforms[0]]
        (root,) = mlir.lower_fun(lambda x: scale * jnp.linalg.cholesky(x), False)(context, x)
        return mlir.emit_python_callback(
            context, lambda x: [x + 1], None, [root], context.avals_in, context.avals_out, has_side_effect=False
        )[0]

    primitive = Primitive("asks_for_its_platform")
    primitive.def_abstract_eval(lambda x: x)
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, rule, platform)
    lowered = jax.jit(primitive.bind).lower(x := jax.device_put(np.float32([[16]]), jax_device(device)))
    assert "potrf" not in lowered.as_text()
    assert lowered.compile()(x) == (13 if device.target.is_gpu else 9)


def test_a_missing_branch_is_the_error_that_it_is_on_any_platform():
    with pytest.raises(NotImplementedError, match="not found for platform"):
        jax.jit(lambda x: lax.platform_dependent(x, tpu=lambda x: x + 1))(put(X))


def test_a_sparse_solve_and_its_gradient():
    matrix = put((np.float32([2, 1, 4]), np.int32([0, 1, 1]), np.int32([0, 2, 3])))
    np.testing.assert_allclose(spsolve(*matrix, put(np.float32([4, 8]))), [1, 2])
    np.testing.assert_allclose(jax.grad(lambda b: spsolve(*matrix, b).sum())(put(np.float32([4, 8]))), [0.5, 0.125])
    assert np.isnan(spsolve(0 * matrix[0], *matrix[1:], put(np.float32([4, 8])))).all()


def test_a_primitive_without_a_rule_is_refused_by_name():
    primitive = Primitive("vendor_only")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(UnsupportedError, match=r"primitive 'vendor_only' not found.*test_platform.py:\d+"):
        jax.jit(lambda x: primitive.bind(x))(put(X))
