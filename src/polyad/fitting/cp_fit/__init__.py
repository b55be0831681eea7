"""`cp` and its result, which combine the search in `fitting.cp` with a loss."""
