"""Rewrites from graph to graph. `braze.compiler.graph_passes` lists them in order."""

from braze.passes.expansion.expand import expand
from braze.passes.precision import precision
from braze.passes.simplification.simplify import simplify

__all__ = ["expand", "precision", "simplify"]
