"""Lossless coding of chunks of values, which archives and deltas share."""
