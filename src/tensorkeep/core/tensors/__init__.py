"""Tensors without a framework: dtypes, lazy storages, and the views onto them."""
