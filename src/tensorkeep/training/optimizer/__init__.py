"""Saves and restores an optimizer's state, matched to its parameters by name."""
