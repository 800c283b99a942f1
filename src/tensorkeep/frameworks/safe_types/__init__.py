"""Ordinary values that load as themselves, through constructors that check what a file gives."""
