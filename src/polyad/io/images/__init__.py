"""Readers of images, which apply palettes and orientation as an image viewer does."""
