"""Functions from a tree to a tree, which the rewriting commands apply."""
