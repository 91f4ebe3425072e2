"""Shrinks and reshapes matrix products, and lowers those that `contractions` has not put on tensor cores."""
