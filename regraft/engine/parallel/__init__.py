"""Keeps the engines of several ranks in step. Each runs the same scheduler on the same requests."""
