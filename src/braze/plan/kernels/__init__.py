"""Puts scheduled regions together as kernels, and decides where their values live."""
