"""What each tensor is for: a weight, optimizer state, scratch or a duplicate."""
