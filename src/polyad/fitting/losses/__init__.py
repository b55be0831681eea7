"""The losses that a CP fit can minimise: least squares, Poisson and Huber."""
