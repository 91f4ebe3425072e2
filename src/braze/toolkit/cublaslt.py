"""Matrix products through cuBLASLt, on the arrays of any library. See docs/toolkit/cublaslt.md.

The compiler's own products go through the same checks, descriptors and autotuner. The GPU is opened, and the library
loaded, only when the first `Plan` is made.
"""

from braze.devices.cuda.libraries.cublaslt.arguments import Buffer
from braze.devices.cuda.libraries.cublaslt.autotuner import Trial, Tuning
from braze.devices.cuda.libraries.cublaslt.library import NotSupportedError, library_version
from braze.devices.cuda.libraries.cublaslt.operation import Algorithm
from braze.devices.cuda.libraries.cublaslt.plan import Plan, Result
from braze.devices.cuda.libraries.cublaslt.problem import TYPES, Descriptor, InvalidMatmulError, Layout, Problem

__all__ = [
    "TYPES",
    "Algorithm",
    "Buffer",
    "Descriptor",
    "InvalidMatmulError",
    "Layout",
    "NotSupportedError",
    "Plan",
    "Problem",
    "Result",
    "Trial",
    "Tuning",
    "library_version",
]
