"""CPU kernels for maps and reductions."""
