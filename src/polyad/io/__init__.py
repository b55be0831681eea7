"""Readers of tensor files, and writers of results."""
