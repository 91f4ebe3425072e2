"""Turns matrix products into operations that generated kernels run on tensor cores."""
