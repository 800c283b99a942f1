"""What all checkpoints in pieces share: tensors that are put together from shards."""
