"""Makes an update of a large array cost what it changes, where the program as written passes over the whole array."""

from braze.passes.updates.localise import localise_updates

__all__ = ["localise_updates"]
