"""Rank selection for CP and PARAFAC2 models."""
