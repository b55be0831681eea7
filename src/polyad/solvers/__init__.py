"""The iteration loop, its stopping criteria, and the solvers and initializations that it runs."""
