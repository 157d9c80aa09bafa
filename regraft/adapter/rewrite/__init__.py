"""Copies a model without its tensors, and puts the copy's modules on the kernels."""
