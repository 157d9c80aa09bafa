"""Attention for which the model itself computes a mask or a bias, on a packed row."""
