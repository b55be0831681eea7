"""Tests of polyad, laid out as the package is."""
