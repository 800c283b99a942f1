"""Compares two trees, for `diff` and for checking a file that was just written."""
