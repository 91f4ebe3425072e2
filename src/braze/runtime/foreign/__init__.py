"""Braze's side of XLA's foreign function interface (FFI), through which libraries call their own C++ and CUDA."""
