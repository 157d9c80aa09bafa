"""Fallback mode: batches on the model's own forward pass and cache."""

from regraft.adapter.fallback.model import FallbackModel

__all__ = ["FallbackModel"]
