"""Resuming a run: models, optimizers, random state and the Checkpointer."""

OWN_KEY = "tensorkeep"  # in saved state: what is ours, beside what is the user's
