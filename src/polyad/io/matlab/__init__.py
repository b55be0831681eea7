"""Readers and a writer of MATLAB files."""
