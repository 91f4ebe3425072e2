"""Spreads the axes of a region over blocks, threads, loops and vectors."""
