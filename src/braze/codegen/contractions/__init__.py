"""Emits the kernels that run on Hopper's tensor cores."""
