"""`archive` and `extract`: a folder in one file, at a fraction of its size, with nothing lost."""
