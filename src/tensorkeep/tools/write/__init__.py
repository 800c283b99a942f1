"""Writes a tree as a new checkpoint: laid out, written, read back, and then committed."""
