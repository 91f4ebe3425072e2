"""Turns matrix products into operations that generated kernels run on Hopper's tensor cores."""
