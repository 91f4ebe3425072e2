"""Takes out of counted loops the work that does not depend on their carries, and the copies that they would pay."""

from braze.passes.counted_loops.lighten import lighten_loops

__all__ = ["lighten_loops"]
