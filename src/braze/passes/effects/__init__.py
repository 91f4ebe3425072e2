"""Rewrites of the operations that have effects: calls of the host, collectives, and moves between memories."""
