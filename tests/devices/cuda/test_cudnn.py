"""Loading cuDNN, and keeping its plans."""

import os
from types import SimpleNamespace

import pytest
from mocks.library import write_library
from pjrt_support import output_of

from braze.devices.cuda import diagnosis
from braze.devices.cuda.libraries.cudnn import convolution, plans
from braze.errors import DeviceError
from braze.ir.types import F32
from braze.runtime.libraries.convolution import Conv


@pytest.mark.gpu
def test_loading_leaves_torch_alone():
    script = """
        import sys
        from braze.devices.cuda.libraries.cudnn.plans import frontend
        print(frontend().backend_version() >= 91900, "torch" in sys.modules)
    """
    assert output_of(script) == ["True False"]


@pytest.mark.gpu
def test_a_new_process_builds_no_plan_unless_it_is_damaged(tmp_path):
    script = """
        import hashlib, jax, jax.numpy as jnp, numpy as np
        from braze.devices.cuda.libraries.cudnn import plans
        built, build = [], plans.built
        plans.built = lambda *arguments: (build(*arguments), built.append(1))[0]

        def loss(x, w):
            y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            z = jax.nn.dot_product_attention(y, y, x, is_causal=True, implementation="cudnn")
            return jnp.sum(z.astype(jnp.float32) ** 2)

        random = np.random.default_rng(0)
        x, w = (random.normal(0, 0.1, shape).astype(jnp.bfloat16) for shape in [(8, 256, 8, 64), (3, 3, 64, 64)])
        gradients = jax.jit(jax.grad(loss, (0, 1)))(*jax.device_put((x, w)))
        print(hashlib.sha256(b"".join(each.tobytes() for each in gradients)).hexdigest())
        print(len(built))
    """
    digest, built = output_of(script, BRAZE_CACHE_DIR=str(tmp_path))
    assert int(built) >= 4
    min(tmp_path.glob("*.cudnn.braze"), key=lambda path: path.stat().st_size).write_bytes(b"damaged")
    assert output_of(script, BRAZE_CACHE_DIR=str(tmp_path)) == [digest, "1"]


@pytest.mark.gpu
def test_libraries_for_cuda_12_on_the_loader_s_path_are_left_alone(tmp_path):
    """These two have no functions, so any use of them fails."""
    for name in "libcudart.so.12", "libcudnn.so.9":
        write_library(tmp_path / name, {})
    script = """
        import jax, jax.numpy as jnp
        x, w = jnp.ones((8, 256, 8, 64), jnp.bfloat16), jnp.ones((1, 3, 64, 64), jnp.bfloat16)
        y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        print(jax.nn.dot_product_attention(x, x, y, implementation="cudnn").min() >= 128)
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])
    assert output_of(script, LD_LIBRARY_PATH=path, BRAZE_CACHE_MB="0") == ["True"]


def test_doctor_reports_a_cudnn_that_loads_but_cannot_plan(monkeypatch):
    def refuse(*_):
        raise DeviceError("Multiple libcudart libraries found")

    for owner, name in (plans, "frontend"), (plans, "Handle"), (diagnosis, "Gpu"), (diagnosis, "Context"):
        monkeypatch.setattr(owner, name, lambda *_: None)
    monkeypatch.setattr(plans, "built", refuse)
    monkeypatch.setattr(diagnosis, "_CHECKS", [("cuDNN", diagnosis._cudnn, None)])
    assert diagnosis.diagnose() == [diagnosis.Finding("cuDNN", False, "Multiple libcudart libraries found")]


@pytest.mark.parametrize(("needed", "notes"), [(1 << 20, ["TENSOR_CORE"]), (205 << 20, ["TENSOR_CORE"]), (1 << 40, ())])
def test_tensor_cores_get_more_workspace_than_the_plan_offers(monkeypatch, needed, notes):
    """205 MB is what cuDNN asks for this layer of a ResNet on sm_80."""

    def plan(handle, call, describe, limit, required=(), barred=()):
        if required and limit < needed:
            raise DeviceError("No execution plans support the graph")
        return required

    monkeypatch.setattr(convolution, "GraphPlan", plan)
    call = Conv("filter", F32, (128, 56, 56, 64), (64, 3, 3, 64), *[(1, 1)] * 4, tf32=True)
    assert convolution.CudnnConvolution(SimpleNamespace()).build(call, 32 << 20) == notes
