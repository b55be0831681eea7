"""Constraints on the factor of a mode."""
