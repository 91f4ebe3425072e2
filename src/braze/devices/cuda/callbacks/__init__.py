"""Calls from a running CUDA graph to Python functions."""
