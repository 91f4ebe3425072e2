"""Local rules that make a graph smaller or cheaper without changing any result."""
