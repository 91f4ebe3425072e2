"""The public name of the descriptor of a matrix product, which users' emitters put in library calls."""

from braze.runtime.libraries.matmul import Matmul, MatrixLayout

__all__ = ["Matmul", "MatrixLayout"]
