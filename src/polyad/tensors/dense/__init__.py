"""The `Tensor` implementation for dense NumPy arrays."""
