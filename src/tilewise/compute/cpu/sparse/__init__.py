"""Kernels for matrices that are sparse element by element."""
