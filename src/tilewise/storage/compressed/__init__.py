"""Storage element by element, for ``tilewise.sparse``."""
