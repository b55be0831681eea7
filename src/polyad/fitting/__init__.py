"""`cp`, `tucker`, `parafac2` and their results: choose a plan, run its starts, refine the best."""
