"""Permutational symmetry: arrays that store about their independent elements."""
