"""The store for several ranks, on top of `torch.distributed.checkpoint`."""
