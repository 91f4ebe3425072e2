"""Braze's dealings with its process: environment variables, threads, forks and garbage collection."""
