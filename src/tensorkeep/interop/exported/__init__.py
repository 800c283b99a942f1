"""The weights in the archives of `torch.export` and `torch.package`, without their code."""
