"""Differentiation: a tape of the statements that a function runs, and the adjoint of each."""
