"""CPU kernels for dense and block-sparse contractions."""
