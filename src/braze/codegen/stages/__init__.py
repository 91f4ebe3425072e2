"""Emits the tile IR for the leaves of a kernel."""
