"""The search for a least-squares CP model: plans, starts, refinement and constraints."""
