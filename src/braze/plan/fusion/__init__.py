"""Cuts a graph into stages, and merges the stages into regions."""
