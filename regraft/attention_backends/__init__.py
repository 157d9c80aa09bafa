"""Attention functions: on the paged cache, on a latent, and on plain tensors."""
