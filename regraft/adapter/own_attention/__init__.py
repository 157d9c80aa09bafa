"""Attention that a model spells out as `softmax(queries @ keys ...) @ values`, in place of transformers' interface."""
