"""Operands whose tiles are computed on demand and dropped."""

from tilewise.arrays.generated.source import generated

__all__ = ["generated"]
