"""The object tree: its nodes, their paths, and the ways to copy, select and rename them."""
