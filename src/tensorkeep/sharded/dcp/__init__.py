"""The folders of `torch.distributed.checkpoint`: a `.metadata` file, and files of shards."""
