"""Torch7: the tagged objects that Lua's `torch.save` wrote."""
