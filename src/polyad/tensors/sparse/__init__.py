"""The `Tensor` implementation for sparse arrays: SciPy, pydata `sparse` and pyttb."""
