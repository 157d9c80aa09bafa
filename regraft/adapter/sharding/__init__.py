"""Splits a transformers model over ranks: into stages, and each stage's tensors into slices."""
