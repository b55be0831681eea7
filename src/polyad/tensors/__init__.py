"""The `Tensor` protocol, its storage formats, and the conversion of user input."""
