"""numpy's `.npy` and `.npz` files. numpy itself is not imported."""
