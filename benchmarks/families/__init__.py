"""Seeded families of random problems with a known answer.

In `reliability` and `rank`, a family's name is part of its seed: renaming it changes its problems.
"""
