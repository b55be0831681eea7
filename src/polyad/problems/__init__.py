"""Least-squares objectives on validated data, and their compressed surrogates."""
