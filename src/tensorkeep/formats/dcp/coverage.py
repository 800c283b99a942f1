"""The old place of `coverage_fault`."""

from tensorkeep.formats.pieces.chunks import coverage_fault

__all__ = ["coverage_fault"]
