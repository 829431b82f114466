"""The public names for special storage and for work on tiles, which ``tilewise`` loads lazily."""

from tilewise.array.builder import Builder
from tilewise.array.diagonal import diagonal_array
from tilewise.array.foreach import foreach, foreach_inplace, map_indexed
from tilewise.array.generated import generated
from tilewise.array.nested import inner_shapes, nested

__all__ = [
    "Builder",
    "diagonal_array",
    "foreach",
    "foreach_inplace",
    "generated",
    "inner_shapes",
    "map_indexed",
    "nested",
]
