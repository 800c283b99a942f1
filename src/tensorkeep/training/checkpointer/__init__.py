"""`Checkpointer`: when to save, which checkpoint to resume from, and which to keep."""
