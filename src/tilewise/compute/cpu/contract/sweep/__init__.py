"""Contractions bound by memory: one pass over the largest tensor, where it lies."""
