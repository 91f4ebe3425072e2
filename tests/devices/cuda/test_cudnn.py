"""Loading cuDNN, and keeping its plans."""

import pytest
from pjrt_support import output_of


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
        from braze.devices.cuda.libraries.cudnn.plans import GraphPlan
        built, build = [], GraphPlan._built
        GraphPlan._built = lambda *arguments: (build(*arguments), built.append(1))[0]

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
