"""Files that neither `torch.save` nor safetensors wrote: Torch7, numpy, exports, zips and tars."""
