"""Convolutions: as matrix products, as library calls, or as sums that kernels compute."""
