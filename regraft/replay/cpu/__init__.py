"""Lowers a tape to one program for the native kernels."""
