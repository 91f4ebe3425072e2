"""Turns the tree of slices and pads that `jax.lax.associative_scan` traces back into one Scan.

The combiner and the operands are guessed from the graph. The proof is to build the tree that they would give:
equal nodes are one node, so the guess is right exactly if that arrives at the very value in question.

    pairs = add x[::2], x[1::2]
    odd = (the same tree, on pairs)             =>      y = scan add, x
    even = concatenate x[:1], (add odd, x[2::2])
    y = add (pad even), (pad odd)

A tree rounds each element only a logarithmic number of times, and no quicker grouping is as accurate. So the Scan
combines in a wider type, and rounds once. Float64 has no wider type, and its trees stay unless they are exact.
"""

from braze.passes.scan_trees.recognition import recognise_scans

__all__ = ["recognise_scans"]
