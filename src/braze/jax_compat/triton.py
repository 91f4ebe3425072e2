"""Triton's IR, which JAX writes as bytecode of its own version of MLIR."""

from braze.jax_compat import private_names


def triton_text(bytecode: bytes) -> str:
    with private_names():
        from jax._src.pallas.triton.lowering import _new_ir_context
        from jaxlib.mlir import ir

    with _new_ir_context():
        return str(ir.Module.parse(bytecode).operation.get_asm())
