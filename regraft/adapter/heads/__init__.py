"""Runs the pooler and the head of a model, in its own code, on hidden states from the engine."""
