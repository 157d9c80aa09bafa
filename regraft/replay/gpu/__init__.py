"""Lowers a tape to fused Triton kernels and CUDA graphs."""
