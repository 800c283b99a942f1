"""Keeps only the bytes that tensors reach, with the same values and the same aliasing."""
