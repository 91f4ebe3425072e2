"""Algorithm rewrites that take two dependent reductions in one pass over their data."""
