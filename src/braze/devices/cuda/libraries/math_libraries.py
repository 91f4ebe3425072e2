"""cuBLAS, cuFFT, cuSOLVER and cuSPARSE through nvmath's bindings, with their failures as `DeviceError`."""

import importlib
from dataclasses import dataclass
from typing import Any

from braze.devices.cuda import INSTALL_HINT
from braze.errors import DeviceError


@dataclass(frozen=True)
class MathLibrary:
    title: str
    module: str

    def __call__(self, function: str, *arguments: Any) -> Any:
        """The first call loads the library."""
        try:
            return getattr(importlib.import_module(f"nvmath.bindings.{self.module}"), function)(*arguments)
        except Exception as error:  # the bindings and the loader each have exceptions of their own
            if hasattr(error, "status"):
                raise DeviceError(f"{self.title}'s {function}{arguments} failed with {error}") from None
            raise DeviceError(f"{self.title}'s {function} cannot be called ({error}). {INSTALL_HINT}") from error


cublas = MathLibrary("cuBLAS", "cublas")
cufft = MathLibrary("cuFFT", "cufft")
cusolver = MathLibrary("cuSOLVER", "cusolverDn")
cusolver_sparse = MathLibrary("cuSOLVER", "cusolverSp")
cusparse = MathLibrary("cuSPARSE", "cusparse")
