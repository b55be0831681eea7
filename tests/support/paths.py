"""Paths of test data in the repository."""

from pathlib import Path

SAVED_FITS_DIRECTORY = Path(__file__).parents[1] / "saved"
