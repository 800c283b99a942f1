"""One `torch.save` for each rank, of DTensors or ShardedTensors, as one tree of whole tensors."""
