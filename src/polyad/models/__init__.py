"""Immutable CP and Tucker models, and the labels and metadata of tensors."""
