"""Turns an executable's thunks into CUDA graphs, and launches them."""
