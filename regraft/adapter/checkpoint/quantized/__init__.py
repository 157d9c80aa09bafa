"""The layouts of quantised checkpoints: which tensors make a matrix, and how they become `Codes`."""
