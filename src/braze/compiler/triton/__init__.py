"""Kernels in Triton. Each becomes a cubin as the program is compiled, and joins the executable like any other."""
