"""Factorisations, solves and Fourier transforms: as ordinary operations, or as library calls."""
