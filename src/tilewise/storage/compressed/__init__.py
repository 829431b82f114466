"""Storage element by element, for :mod:`tilewise.sparse`."""
