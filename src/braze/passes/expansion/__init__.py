"""Rewrites a graph into the few operations that kernels can run."""
