"""Reads a checkpoint's files into a transformers model and a tokenizer."""
