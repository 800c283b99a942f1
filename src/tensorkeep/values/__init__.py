"""Arithmetic on stored tensors, streamed through numpy. It knows no files and no torch."""
