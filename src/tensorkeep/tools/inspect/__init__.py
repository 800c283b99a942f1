"""`inspect`: what a checkpoint holds."""
