"""What restoring a model and restoring an optimizer share: live tensors and their names."""
