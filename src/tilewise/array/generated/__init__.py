"""Operands whose tiles are computed on demand and dropped."""

from tilewise.array.generated.source import generated

__all__ = ["generated"]
