"""GGUF, llama.cpp's format: one file with a model's settings, vocabulary and tensors."""
