"""One checkpoint as its difference from another. docs/delta-format.md defines the file."""
