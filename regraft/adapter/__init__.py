"""All knowledge of transformers' internals: loading, probing, rewriting, verifying and falling back."""
