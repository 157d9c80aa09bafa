"""Follows a live model: its weights, code and hooks."""
