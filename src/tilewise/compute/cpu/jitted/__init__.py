"""Kernels written as Python loops, which Numba compiles and the native thread pool runs."""
