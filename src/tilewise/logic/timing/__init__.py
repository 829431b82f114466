"""Timing propagation over a levelised graph."""
