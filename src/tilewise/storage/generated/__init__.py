"""Operands whose tiles are computed on demand and dropped."""
