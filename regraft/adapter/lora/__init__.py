"""LoRA adapters, from their files to the modules that apply them."""
