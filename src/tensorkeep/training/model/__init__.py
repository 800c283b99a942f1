"""Loads a checkpoint into a live model."""
