"""Single factorisations, solves, transforms and filters, at sizes where Braze might generate code or call a library.

compare.py --suite routines. A name gives the routine, the type, and the shapes of the operands. Singular vectors and
eigenvectors are compared by their magnitudes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads.base import REGISTRY, Inputs, workload

__all__ = ["REGISTRY", "Inputs"]
REGISTRY.clear()
TYPES = {"f32": np.float32, "f64": np.float64, "c64": np.complex64}


def magnitudes(routine):
    return lambda *operands: [abs(result) for result in routine(*operands)]


def dominant(routine):
    """Gives it a first operand that is well conditioned and positive definite."""
    return lambda a, *rest: routine(a / a.shape[-1] + 2 * jnp.eye(a.shape[-1], dtype=a.dtype), *rest)


def depthwise(x, kernel):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, x.shape[-1])


def soft_nearest(x, y):
    return jax.nn.logsumexp(-((x[:, None] - y) ** 2).sum(-1), 1)


def cholesky_gradient(a):
    return jax.grad(lambda a: jnp.sin(jnp.linalg.cholesky(a)).sum())(a)


ROUTINES = {
    "cholesky": (dominant(jnp.linalg.cholesky), "f32", "4096x16x16 1024x32x32 32x64x64 1024x64x64 16x16 128x128"),
    "cholesky_gradient": (dominant(cholesky_gradient), "f32 f64", "4096x4096"),
    "triangular": (
        dominant(partial(jax.scipy.linalg.solve_triangular, lower=True)),
        "f32",
        "1024x64x64,1024x64x256 1024x64x64,1024x64x1 1024x32x32,1024x32x32 32x64x64,32x64x64 256x48x48,256x48x100 "
        "64x64,64x64 256x256,256x256 256x256,256x100000 64x256x256,64x256x256 2048x128x128,2048x128x128 "
        "128x128,128x1 128x128,128x12 1024x128x128,1024x128x1",
    ),
    "solve": (
        dominant(jnp.linalg.solve),
        "f32",
        "4096x16x16,4096x16x1 1024x64x64,1024x64x1 64x128x128,64x128x1 "
        "16x256x256,16x256x1 32x512x512,32x512x1 4x64x64,4x64x1 256x256,256x1 512x512,512x1",
    ),
    "qr": (jnp.linalg.qr, "f32", "256x256x5 1024x32x32 64x128x128 16x256x256 32x512x512 100000x16 4x4096x64 512x512"),
    "eigh": (
        magnitudes(jnp.linalg.eigh),
        "f32",
        "100000x3x3 4096x8x8 4096x16x16 16x16 24x24 1024x32x32 64x64 1024x64x64 128x128 256x256 64x256x256 512x512",
    ),
    "eigh_wide": (magnitudes(jnp.linalg.eigh), "f64 c64", "4096x11x11 1024x32x32 128x32x32 2x32x32"),
    "svd": (
        magnitudes(partial(jnp.linalg.svd, full_matrices=False)),
        "f32",
        "4096x8x8 1024x32x32 2x32x32 16x16 64x64x64 8x128x128 16x256x256 64x500x10",
    ),
    "fft": (jnp.fft.fft, "c64", "16384x1024 65536x64 1024x8192 8192x1000 4096"),
    "rfft": (jnp.fft.rfft, "f32 f64", "16384x1024"),
    "irfft": (
        lambda z: jnp.fft.irfft(jnp.where(np.arange(z.shape[-1]) % (z.shape[-1] - 1), z, z.real)),
        "c64",
        "16384x513",
    ),
    "fft2": (jnp.fft.fft2, "c64", "2048x2048 256x128x128"),
    "rfftn": (jnp.fft.rfftn, "f32", "1024x1024 256x256x256"),
    "tridiagonal": (
        lambda a, b: lax.linalg.tridiagonal_solve(a[0], a[1] + 9, a[2], b),
        "f32",
        "3x1000000,1000000x1 3x2048,2048x1",
    ),
    "depthwise": (depthwise, "f32", "64x56x56x144,3x3x1x144 64x28x28x384,7x7x1x384"),
    "soft_nearest": (soft_nearest, "f32", "32768x3,32768x3 16384x16,16384x16"),
}


def register(name, routine, precision, shapes):
    def build(inputs):
        jax.config.update("jax_enable_x64", precision == "f64")
        extents = [[inputs.size(int(n), min(int(n), 6)) for n in shape.split("x")] for shape in shapes.split(",")]
        parts = [(inputs.normal(*shape), inputs.normal(*shape)) for shape in extents]
        return routine, tuple((x + 1j * y if precision == "c64" else x).astype(TYPES[precision]) for x, y in parts)

    build.__name__ = f"{name}_{precision}_{shapes.replace(',', '_')}"
    workload(name, 2e-2 if name.startswith(("eigh", "svd")) else 2e-3)(build)


for name, (routine, precisions, cases) in ROUTINES.items():
    for precision in precisions.split():
        for shapes in cases.split():
            register(name, routine, precision, shapes)
