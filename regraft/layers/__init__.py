"""Experts, recurrent mixers and rotary embeddings for a packed row of requests."""
