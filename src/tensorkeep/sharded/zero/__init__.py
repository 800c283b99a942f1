"""The checkpoints of DeepSpeed ZeRO, as the float32 state dict that they add up to."""
