"""Writes a model, as the engine holds it, as a checkpoint that transformers loads too."""
